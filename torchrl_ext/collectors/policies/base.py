"""What the worker loop asks of a policy, whichever engine runs it."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torchrl.envs import set_exploration_type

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

    def restart(self, seed: int) -> None:
        """Called on seeding: forget whatever would make this run differ from the first."""
        return

    def load_weights(self, weights: Weights) -> None:
        load_into(self.own.module, weights)
        self.refresh()

    def inspect(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(module, *args)`, in the process that has the policy."""
        return function(self.own.module, *args)

    def set_exploration_type(self, mode: Any) -> None:
        """The worker's own block puts the earlier mode back."""
        set_exploration_type(mode).__enter__()


class NoPolicy(Policy):
    """The worker draws the actions from the env's spec."""

    def act(self, at: Any) -> None:
        return

    def describe(self) -> str:
        return "random actions"


def load_into(module: torch.nn.Module, weights: Weights) -> None:
    tensors = named_tensors(module)
    for name, new in weights.items():
        if name == CHANGES:
            continue
        if is_lazy(tensors[name]):
            tensors[name].materialize(new.shape)  # type: ignore[attr-defined]
        if is_borrowed(tensors[name]):
            tensors[name].data = new.to(tensors[name].dtype)
        else:
            tensors[name].copy_(new)


def seed_generators(seed: int | None, own_process: bool) -> None:
    """In the caller's process, a GPU that is not in use yet is left alone: its seed would be set for the caller."""
    python_seed, numpy_seed, torch_seed = np.random.SeedSequence(seed).generate_state(3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    (torch if own_process else torch.default_generator).manual_seed(torch_seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(torch_seed)


def device_of(module: torch.nn.Module, chosen: torch.device | None) -> torch.device | None:
    """Where the policy's inputs have to go; None for the CPU."""
    device = chosen or next((tensor.device for tensor in named_tensors(module).values()), None)
    return None if device is None or device.type == "cpu" else device
