"""Take the per-layer call overhead out of a worker's copy of the policy.

In a small network, `Module.__call__` and attribute lookups cost a third of the time. The same kernels run on
the same tensors afterwards, so results do not change, and weight updates, being in place, still apply.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torchrl.modules import MLP

from torchrl_ext._private import has_hooks


def streamline(policy: nn.Module) -> None:
    """Give each plain `Sequential` or `MLP` a `forward` that calls its layers' functions directly."""
    for module in policy.modules():
        plain = type(module) is nn.Sequential or (type(module) is MLP and isinstance(module.out_features, int))
        if plain and "forward" not in vars(module):
            module.forward = partial(_in_turn, [direct_call(layer) for layer in module])  # type: ignore[attr-defined]


def direct_call(layer: Any) -> Callable[..., Any]:
    """What calling `layer` comes down to."""
    if not isinstance(layer, nn.Module) or has_hooks(layer) or type(layer).__call__ is not nn.Module.__call__:
        return layer
    if "forward" in vars(layer):
        return layer.forward
    if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.bias is not None:
        weight, bias, transposed = layer.weight.detach(), layer.bias.detach(), layer.weight.detach().t()
        return lambda x: torch.addmm(bias, x, transposed) if x.ndim == 2 else F.linear(x, weight, bias)
    return torch.tanh if type(layer) is nn.Tanh else layer.forward


def _in_turn(calls: list[Callable[..., Any]], x: Any, *more: torch.Tensor) -> Any:
    if more:  # `MLP` joins its inputs
        x = torch.cat([x, *more], -1)
    for call in calls:
        x = call(x)
    return x
