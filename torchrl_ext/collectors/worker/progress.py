"""How far a worker's envs have come, and which of them can go on: with one count for all, or one each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from torchrl_ext.collectors.envs.base import Mask
from torchrl_ext.collectors.protocol.ring import Ring
from torchrl_ext.collectors.step import Step


class Progress(ABC):
    counters: int
    count: Any  # steps stored, in the form that `ControlBlock.publish` takes

    @property
    def counts(self) -> np.ndarray:
        return np.array(self.count, np.int64, ndmin=1)

    @abstractmethod
    def plan(self, limit: np.ndarray, ended: Mask | None) -> tuple[Mask | None, int]:
        """The envs that step next (None for all), and how many steps they can take before that may change."""

    @abstractmethod
    def store(self, ring: Ring, step: Step, active: Mask | None) -> None: ...

    @abstractmethod
    def left(self, limit: np.ndarray) -> int:
        """Steps until the row needs nothing more."""

    @abstractmethod
    def ahead_of(self, counts: np.ndarray) -> int:
        """The most steps that any env has taken beyond these counts."""


class Together(Progress):
    """No env steps while one waits for its reset."""

    counters, count = 1, 0

    def plan(self, limit: np.ndarray, ended: Mask | None) -> tuple[Mask | None, int]:
        return None, self.left(limit) if ended is None else 0

    def store(self, ring: Ring, step: Step, active: Mask | None) -> None:
        ring.store(step.records, step.arrays, self.count)
        self.count += 1

    def left(self, limit: np.ndarray) -> int:
        return max(limit.item() - self.count, 0)

    def ahead_of(self, counts: np.ndarray) -> int:
        return self.count - counts.item()


class Apart(Progress):
    """An env idles while it waits for its reset, or once its row is full."""

    def __init__(self, envs: int) -> None:
        self.counters, self.count = envs, np.zeros(envs, np.int64)
        self._every, self._one = np.arange(envs), np.ones(envs, np.int64)
        self._level = True  # all counts are equal, so one slice of the ring takes a step

    def plan(self, limit: np.ndarray, ended: Mask | None) -> tuple[Mask | None, int]:
        room = limit - self.count
        active = room > 0 if ended is None else (room > 0) & ~ended
        if active.all():
            return None, int(room.min())
        return active, int(room[active].min()) if active.any() else 0

    def store(self, ring: Ring, step: Step, active: Mask | None) -> None:
        if active is None and self._level:
            ring.store(step.records, step.arrays, self.count.item(0))
        else:
            envs = self._every if active is None else active.nonzero()[0]
            ring.store(step.records, step.arrays, self.count[envs], envs)
        self.count += self._one if active is None else active
        if active is not None:
            self._level = bool((self.count == self.count[0]).all())

    def left(self, limit: np.ndarray) -> int:
        return max(int((limit - self.count).max()), 0)

    def ahead_of(self, counts: np.ndarray) -> int:
        return int((self.count - counts).max())


class ResetByStep(Apart):
    """All envs always step. For one that has ended, that step is its reset and is not stored."""

    def plan(self, limit: np.ndarray, ended: Mask | None) -> tuple[Mask | None, int]:
        steps = self.left(limit)
        return (None, steps) if ended is None else (~ended, min(steps, 1))

    def left(self, limit: np.ndarray) -> int:
        return max(int((limit - self.count).min()), 0)
