"""What has changed in the caller's policy besides its weights: modes, attributes, hooks and layers."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from torchrl_ext._private import settings_of
from torchrl_ext.collectors.protocol.pickling import Changes, PolicyCopy, dumps
from torchrl_ext.collectors.protocol.weights import named_tensors
from torchrl_ext.collectors.watch import LEARNERS, Watch


class _Part:
    """One module's attributes, as they were last sent."""

    def __init__(self, owner: Any, without: set[int]) -> None:
        self.owner = owner
        self.sent: dict[str, Hashable] = {}
        self.watch = Watch([owner], without - {id(owner)})
        held = [own for own in self.watch.tensors if not is_lazy(own) and not own.is_meta and own.grad_fn is None]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in held]
        self._arrays = [(array, array.tobytes()) for array in self.watch.arrays]

    def changed(self) -> bool:
        return (
            self.watch.changed()
            or not all(now.device == then.device and torch.equal(now, then) for now, then in self._tensors)
            or not all(now.tobytes() == then for now, then in self._arrays)
        )


class PolicyChanges:
    """Only the attributes that changed are sent, so a worker keeps whatever else it has come to hold."""

    def __init__(self, own: PolicyCopy, shared: Sequence[Any]) -> None:
        self._own, self._shared = own, shared
        self._changes: Changes = {}
        self._count = 0
        self.packed: torch.Tensor | None = None  # all the changes so far, for a snapshot of weights
        references = self._references()
        self._parts = [_Part(owner, set(references)) for owner in own.parts]
        for part in self._parts:
            part.sent = self._pickled(part.owner, references)

    def poll(self) -> bool:
        """Whether there are new changes. Raises TypeError for one that cannot be sent."""
        changed = [i for i, part in enumerate(self._parts) if part.changed()]
        references, before = self._references() if changed else {}, self._count
        for i in changed:
            old, new = self._parts[i], _Part(self._parts[i].owner, set(references))
            new.sent = {**old.sent, **self._pickled(old.owner, references)}
            new.sent = {name: value for name, value in new.sent.items() if name in vars(old.owner)}
            for name in old.sent.keys() | new.sent.keys():
                if old.sent.get(name) != new.sent.get(name):
                    self._count += 1
                    self._changes[i, name] = self._count, new.sent.get(name)  # type: ignore[assignment]
            self._parts[i] = new
        if self._count > before:
            self.packed = torch.from_numpy(np.frombuffer(bytearray(pickle.dumps(self._changes)), np.uint8))
        return self._count > before

    def _references(self) -> dict[int, Hashable]:
        """The objects that a worker has its own of."""
        tables = {"part": enumerate(self._own.parts), "shared": enumerate(self._shared)}
        tables["weight"] = named_tensors(self._own.module).items()  # type: ignore[assignment]
        return {id(value): (kind, name) for kind, table in tables.items() for name, value in table}

    def _pickled(self, owner: Any, references: dict[int, Hashable]) -> dict[str, Hashable]:
        pickled: dict[str, Hashable] = {}
        attributes = {"policy": owner.policy} if owner is self._own else settings_of(owner)
        for name, value in attributes.items():
            if isinstance(value, LEARNERS) or any(tensor.grad_fn for tensor in Watch([value], references).tensors):
                continue  # the learner's own, or left there by its forward pass
            try:
                pickled[name] = dumps(value, lambda own: references.get(id(own)))
            except Exception as error:
                raise TypeError(
                    f"the policy's {type(owner).__name__}.{name} has changed, and cannot be sent to the workers "
                    f"({error}); undo that change, or make it on a copy of the policy"
                ) from error
        return pickled
