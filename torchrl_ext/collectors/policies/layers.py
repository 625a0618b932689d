"""Take the per-layer call overhead out of a worker's copy of the policy.

In a small network, `Module.__call__` and attribute lookups cost a third of the time, and a recurrent module spends
nine tenths on making one step look like a sequence. Feed-forward results do not change, and recurrent ones only
by rounding. Weights are looked up at each call, so they can be updated or swapped.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import MLP, GRUModule, LSTMModule

from torchrl_ext._private import has_hooks, own_parameters, set_unchecked
from torchrl_ext.batch import as_key

_SMALL = 1 << 18  # weights in a layer whose time is mostly overhead


def streamline(policy: nn.Module) -> None:
    """Give each plain `Sequential`, `MLP`, `LSTMModule` and `GRUModule` a `forward` that does only the maths."""
    for module in policy.modules():
        plain = type(module) is nn.Sequential or (type(module) is MLP and isinstance(module.out_features, int))
        if plain and "forward" not in vars(module):
            module.forward = partial(_in_turn, [direct_call(layer) for layer in module])  # type: ignore[attr-defined]
        elif type(module) in (LSTMModule, GRUModule) and "forward" not in vars(module):
            _step_with_cells(module)


def direct_call(layer: Any) -> Callable[..., Any]:
    """What calling `layer` comes down to."""
    if not isinstance(layer, nn.Module) or has_hooks(layer) or type(layer).__call__ is not nn.Module.__call__:
        return layer
    if "forward" in vars(layer):
        return layer.forward
    if type(layer) is nn.Linear:
        by_vector = _vector_product_is_exact(layer.in_features, layer.out_features)
        return partial(_linear, layer, own_parameters(layer), by_vector)
    return torch.tanh if type(layer) is nn.Tanh else layer.forward


def _linear(layer: nn.Linear, parameters: dict[str, Any], by_vector: bool, x: Any) -> Any:
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if type(weight) is not nn.Parameter or bias is None or type(x) is not torch.Tensor:
        return layer.forward(x)
    if by_vector and x.ndim == 1 and x.dtype is torch.float32 and x.is_cpu and not torch.is_autocast_enabled("cpu"):
        return torch.addmv(bias, weight, x)  # `linear` makes three views to treat one vector as a matrix
    return nn.functional.linear(x, weight, bias)


@cache
def _vector_product_is_exact(inputs: int, outputs: int) -> bool:
    """Whether `addmv` rounds as `linear` does, which depends on the shape, the processor and torch's build."""
    if not 0 < inputs * outputs <= _SMALL:
        return False
    draw = partial(torch.randn, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(0))
    weight, bias = draw(outputs, inputs), draw(outputs)
    vectors = (draw(inputs) for _ in range(32))
    return all(torch.equal(torch.addmv(bias, weight, x), nn.functional.linear(x, weight, bias)) for x in vectors)


def _step_with_cells(module: Any) -> None:
    rnn = module.lstm if type(module) is LSTMModule else module.gru
    if type(rnn) not in (nn.LSTM, nn.GRU) or rnn.bidirectional or rnn.proj_size or rnn.dropout or has_hooks(rnn):
        return
    whole, layers, lstm = module.forward, rnn.num_layers, type(rnn) is nn.LSTM
    in_keys, out_keys = module.in_keys[: 2 + lstm], list(map(as_key, module.out_keys))

    def forward(*args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 1 and not kwargs and type(args[0]) is TensorDict
        if not plain or module.recurrent_mode or torch.is_grad_enabled():
            return whole(*args, **kwargs)
        (data,), shape = args, args[0].batch_size
        x, *states, fresh = (data.get(key, None) for key in (*in_keys, "is_init"))
        if any(value is None for value in (x, *states, fresh)) or x.ndim != len(shape) + 1:
            return whole(data)
        x, fresh = x.reshape(-1, x.shape[-1]), fresh.reshape(-1, 1, 1)
        states = [state.reshape(len(x), layers, -1).masked_fill(fresh, 0) for state in states]
        for i, weights in enumerate(rnn.all_weights):
            own = [state[:, i] for state in states]
            new = torch.lstm_cell(x, own, *weights) if lstm else (torch.gru_cell(x, own[0], *weights),)
            x = new[0]
            for state, value in zip(own, new):
                state.copy_(value)
        outputs = [x.reshape(*shape, -1), *(state.reshape(*shape, layers, -1) for state in states)]
        for key, value in zip(out_keys, outputs):
            set_unchecked(data, key, value)
        return data

    module.forward = forward


def _in_turn(calls: list[Callable[..., Any]], x: Any, *more: torch.Tensor) -> Any:
    if more:  # `MLP` joins its inputs
        x = torch.cat([x, *more], -1)
    for call in calls:
        x = call(x)
    return x
