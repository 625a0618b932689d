"""Notice changes to the Python state of modules: attributes, modes, hooks, layers, and what those hold."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Iterable
from functools import partial
from itertools import chain
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_ext._private import tensordict_contents

_NOT_ENTERED = (type, ModuleType, EnvBase, weakref.ref)  # a transform refers to its env, which is always changing


def same_value(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)


class Watch:
    """A snapshot of which object is where, in all that `roots` hold. The objects in `without` are not entered.

    It does not look at the values in tensors and arrays, but lists them in `tensors` and `arrays`.
    """

    def __init__(self, roots: Iterable[Any], without: Collection[int] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[np.ndarray] = []
        self._empty: list[Any] = []  # most of a module's containers, and the quickest to check
        self._filled: list[Iterable[Any]] = []
        self._cells: list[Any] = []
        seen, waiting = {}, list(roots)
        while waiting:
            value = waiting.pop()
            if id(value) not in seen and id(value) not in without and not isinstance(value, _NOT_ENTERED):
                seen[id(value)] = value
                waiting.extend(self._enter(value))
        self._before = self._contents()

    def _enter(self, value: Any) -> Iterable[Any]:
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
            return [vars(value)]
        return ()

    def _contents(self) -> list[Any]:
        return [*chain.from_iterable(self._filled), *(cell.cell_contents for cell in self._cells)]

    def changed(self) -> bool:
        now, before = self._contents(), self._before
        if any(self._empty) or len(now) != len(before):
            return True
        return not (all(map(is_, now, before)) or all(map(same_value, now, before)))
