"""What lives on an accelerator, and how it gets to the device of the process that uses it."""

from __future__ import annotations

import re
from typing import Any

import torch
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy
from torchrl.data import TensorSpec

CPU = torch.device("cpu")
_DEEPEST = 4  # containers in one another, which may also hold themselves
_ACCELERATOR_NAME = re.compile(r"(cuda|mps|xpu)(:\d+)?")


def is_accelerated(value: Any) -> bool:
    """Whether this is a device other than the CPU, or a tensor or a generator on one."""
    device = value.device if isinstance(value, (torch.Tensor, torch.Generator)) else value
    return type(device) is torch.device and device.type not in ("cpu", "meta")


def reduced(value: Any, to: torch.device | None) -> Any:
    """How to pickle an accelerated value so that it comes back on `to`, or where it was, and touches no other."""
    if isinstance(value, torch.device):
        return arrive, (None, str(to or value))
    if isinstance(value, torch.Generator):
        return arrive, (value.initial_seed(), str(to or value.device))
    if isinstance(value, torch.nn.Parameter) or is_lazy(value):  # these are pickled as their data, or their device
        return NotImplemented
    return arrive, (value.detach().cpu(), str(to or value.device))


def arrive(value: torch.Tensor | int | None, device: str, to: torch.device | None = None) -> Any:
    to = to or torch.device(device)
    if isinstance(value, int):  # generators of unlike devices have unlike states
        return torch.Generator(to).manual_seed(value)
    return to if value is None else value.to(to)


def move_attributes(module: torch.nn.Module, device: torch.device) -> None:
    """Move what `Module.to` leaves on an accelerator: plain tensors, specs, devices, and names such as "cuda"."""
    for part in module.modules():
        for name, value in vars(part).items() if not isinstance(part, TensorDictBase) else ():
            if "device" in name and isinstance(value, str) and _ACCELERATOR_NAME.fullmatch(value):
                vars(part)[name] = str(device)
            elif (moved := _moved(value, device)) is not value:
                vars(part)[name] = moved


def _moved(value: Any, device: torch.device, depth: int = 0) -> Any:
    """The value itself if nothing in it moves."""
    if isinstance(value, torch.device):
        return device if is_accelerated(value) and value != device else value
    if isinstance(value, (torch.Tensor, TensorSpec, TensorDictBase)) and not isinstance(value, torch.nn.Module):
        return value.to(device) if is_accelerated(value.device) and not is_lazy(value) else value
    if type(value) not in (list, tuple, dict) or depth > _DEEPEST:
        return value
    old = list(value.values() if type(value) is dict else value)
    new = [_moved(item, device, depth + 1) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    return dict(zip(value, new)) if type(value) is dict else type(value)(new)
