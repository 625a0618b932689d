"""What the worker loop asks of a policy, whichever engine runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from torchrl_ext.collectors.protocol.pickling import CHANGES, PolicyCopy
from torchrl_ext.collectors.protocol.weights import Weights, is_borrowed, named_tensors
from torchrl_ext.collectors.step import Step


class Policy(ABC):
    """Reads the current keys of `step`, and writes the actions and its other outputs there."""

    def __init__(self, own: PolicyCopy, step: Step) -> None:
        self.own, self.step = own, step

    @abstractmethod
    def act(self, at: Any) -> None:
        """Act for all envs (`...`), or for those in a mask."""

    @abstractmethod
    def describe(self) -> str:
        """The engine and, if it is the slow one, why."""

    def refresh(self) -> None:
        """Called between steps when someone else may have changed the policy."""
        return

    def restart(self) -> None:
        """Called on seeding: forget whatever would make this run differ from the first."""
        return

    def load_weights(self, weights: Weights) -> None:
        tensors = named_tensors(self.own.module)
        for name, new in weights.items():
            if name == CHANGES:
                continue
            if is_lazy(tensors[name]):
                tensors[name].materialize(new.shape)  # type: ignore[attr-defined]
            if is_borrowed(tensors[name]):
                tensors[name].data = new.to(tensors[name].dtype)
            else:
                tensors[name].copy_(new)
        self.refresh()


class NoPolicy(Policy):
    """The worker draws the actions from the env's spec."""

    def act(self, at: Any) -> None:
        return

    def describe(self) -> str:
        return "random actions"


def device_of(module: torch.nn.Module, chosen: torch.device | None) -> torch.device | None:
    """Where the policy's inputs have to go; None for the CPU."""
    device = chosen or next((tensor.device for tensor in named_tensors(module).values()), None)
    return None if device is None or device.type == "cpu" else device
