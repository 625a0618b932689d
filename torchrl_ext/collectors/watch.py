"""Notice changes to the Python state of modules: attributes, modes, hooks, layers, and what those hold."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer, TensorSpec
from torchrl.envs import EnvBase

from torchrl_ext._private import RNN_CACHES, tensordict_contents

Choice = Callable[[Any], Callable[[str], bool] | None]

LEARNERS = (Optimizer, LRScheduler, ReplayBuffer, BaseCollector)  # a policy may hold these for its training
_NOT_ENTERED = (type, ModuleType, EnvBase, weakref.ref, *LEARNERS)  # a transform refers to its ever-changing env
_IN_CELL = attrgetter("cell_contents")


def _is_no_cache(name: str) -> bool:
    return name not in RNN_CACHES


def same_value(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)


class Watch:
    """A snapshot of which object is where, in all that `roots` hold. The objects in `without` are not entered.

    It does not look at the values in tensors and arrays, but lists them in `tensors` and `arrays`.
    `matters` can give, for an object, a test of which of its attributes to watch.
    """

    def __init__(self, roots: Iterable[Any], without: Collection[int] = (), matters: Choice = lambda _: None) -> None:
        self._matters = matters
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.specs: list[TensorSpec] = []
        self._empty: list[Any] = []  # most of a module's containers, and the quickest to check
        self._filled: list[Iterable[Any]] = []
        self._cells: list[Any] = []
        seen, waiting = {}, list(roots)
        while waiting:
            value = waiting.pop()
            if id(value) not in seen and not isinstance(value, _NOT_ENTERED):
                seen[id(value)] = value
                waiting.extend(held for held in self._enter(value) if id(held) not in without)
        self._before = self._contents()

    def _enter(self, value: Any) -> Iterable[Any]:
        if isinstance(value, TensorSpec):
            self.specs.append(value)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif isinstance(value, (dict, list, set, deque)):
            items = value.values() if isinstance(value, dict) else value
            if items:
                self._filled.append(items)
            else:
                self._empty.append(value)
            return items
        elif isinstance(value, (tuple, frozenset)):
            return value
        elif isinstance(value, TensorDictBase):
            return tensordict_contents(value)
        elif isinstance(value, MethodType):
            return [value.__self__]
        elif isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, FunctionType):
            cells = [cell for cell in value.__closure__ or () if cell != CellType()]
            self._cells += cells
            return [cell.cell_contents for cell in cells]
        elif type(value).__dictoffset__:
            matters = _is_no_cache if isinstance(value, torch.nn.RNNBase) else self._matters(value)
            if matters is None:
                return [vars(value)]
            self._filled.append(_Chosen(vars(value), matters))
            return self._filled[-1]
        return ()

    def _contents(self) -> list[Any]:
        return [*chain.from_iterable(self._filled), *map(_IN_CELL, self._cells)]

    def changed(self) -> bool:
        now, before = self._contents(), self._before
        if any(self._empty) or len(now) != len(before):
            return True
        return not (all(map(is_, now, before)) or all(map(same_value, now, before)))


class _Chosen:
    """A live view of the values of some of a dict's keys."""

    def __init__(self, table: dict[str, Any], is_chosen: Callable[[str], bool]) -> None:
        self.table, self.is_chosen = table, is_chosen

    def __iter__(self) -> Iterator[Any]:
        return (value for key, value in self.table.items() if self.is_chosen(key))
