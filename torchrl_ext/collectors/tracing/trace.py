"""A program in the place of the function that it was recorded from: on its noise, its state and its locks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchrl_ext.batch import Arrays, Key
from torchrl_ext.collectors.tracing.graph import Function, Graph, Untraceable, agree
from torchrl_ext.collectors.tracing.program import Program
from torchrl_ext.collectors.tracing.purity import Reads

_FREEZE_AFTER = 48  # calls with the same weights, which gain from freezing about what it costs

_generator = torch.default_generator


class Trace:
    def __init__(self, graph: Graph, reads: Reads, may_freeze: bool = True) -> None:
        if reads.ran_users_code and any(old.state is not None and old.state.is_shared() for old in graph.updates):
            raise Untraceable("it changes a tensor in shared memory")
        self.reads, self._program = reads, Program(graph, may_freeze)
        self.changes_state = bool(graph.updates)
        self._state = [value.state for value in self._program.state if value.state is not None]
        self._addresses, self._forms = self._find_state()
        # Users' code may swap the memory of its own tensors at any time, by assigning to `data`.
        exposed = [own for own in self._state if reads.ran_users_code and not isinstance(own, torch.nn.Parameter)]
        self._exposed, self._exposed_at = exposed, [own.data_ptr() for own in exposed]
        locks: list[Any] = [getattr(module, "lock", None) for module in reads.modules]  # as `VecNorm` has
        self._locks = list({id(lock): lock for lock in locks if hasattr(lock, "acquire")}.values())
        self._same_weights, self._freeze_at = 0, _FREEZE_AFTER  # in calls

    def run(self, arrays: Mapping[Key, np.ndarray], at: Any) -> Arrays | None:
        """None, with nothing changed, if the function would take another path or raise."""
        program = self._program
        if self._exposed and [own.data_ptr() for own in self._exposed] != self._exposed_at and not self.follow_state():
            return None
        if self._same_weights == self._freeze_at and program.can_freeze and not program.frozen:
            program.bind(frozen=True)
        noise = _generator.get_state() if program.guards_noise else None
        if not program.compute(arrays, at):
            if noise is not None:  # drawing anew would favour the noise that passes the guards
                _generator.set_state(noise)
            return None
        self._same_weights += 1
        if program.graph.updates:
            self._commit()
        return program.outputs

    def _commit(self) -> None:
        for lock in self._locks:
            lock.acquire()
        try:
            self._program.commit()
        finally:
            for lock in self._locks:
                lock.release()

    def compare(self, function: Function, tensors: Mapping[Key, Any]) -> tuple[Mapping[Key, Any], bool | None]:
        """The function's result, and whether the program gives it too; None if it is not on the program's path."""
        program = self._program
        if self.state_moved() and not self.follow_state():
            return function(tensors), None
        with self._private_state():
            before = _generator.get_state()
            on_path = program.compute({key: own.numpy() for key, own in tensors.items() if torch.is_tensor(own)})
            after = _generator.get_state()
            _generator.set_state(before)
            outputs = function(tensors)
            if not on_path:
                return outputs, None
            if outputs.keys() != program.outputs.keys() or not all(map(torch.is_tensor, outputs.values())):
                return outputs, False
            pairs = [(program.outputs[key], tensor.numpy(force=True)) for key, tensor in outputs.items()]
            same_draws = torch.equal(after, _generator.get_state())
            return outputs, same_draws and all(agree(*pair) for pair in (*pairs, *program.updated_state()))

    @contextmanager
    def _private_state(self) -> Iterator[None]:
        """Hide what other processes do to shared tensors. What is done to them in the block is added afterwards."""
        changing = {id(old.state) for old in self._program.graph.updates}
        shared = [(own, own.data, own.data.clone()) for own in self._state if own.is_shared() and own.is_contiguous()]
        for tensor, _, before in shared:
            tensor.data = before.clone()
        if shared:
            self._program.bind(self._program.frozen)
        try:
            yield
        finally:
            for tensor, memory, before in shared:
                if id(tensor) in changing and tensor.dtype is not torch.bool:
                    memory.add_(tensor - before)
                elif not torch.equal(tensor, before):
                    memory.copy_(tensor)
                tensor.data = memory
            if shared:
                self._program.bind(self._program.frozen)

    def _find_state(self) -> tuple[list[int], list[Any]]:
        forms = [(own.shape, own.stride(), own.dtype, own.is_cpu) for own in self._state]
        return [own.data_ptr() for own in self._state], forms

    def state_moved(self) -> bool:
        return [own.data_ptr() for own in self._state] != self._addresses

    def follow_state(self) -> bool:
        """Take the state as it is now, wherever it lies. False if it is of another form."""
        moved = self.state_moved()
        if moved:
            addresses, forms = self._find_state()
            if forms != self._forms:
                return False
            self._addresses, self._exposed_at = addresses, [own.data_ptr() for own in self._exposed]
        if moved or self._program.frozen:
            self._program.bind()
        else:
            self._program.derive()
        # Weights that lasted are likely to be followed by others that last.
        self._freeze_at = 0 if self._same_weights >= _FREEZE_AFTER else _FREEZE_AFTER
        self._same_weights = 0
        return True
