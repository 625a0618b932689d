"""What has changed in the caller's policy besides its weights: modes, attributes, hooks and layers."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from torchrl_ext._private import settings_of
from torchrl_ext.collectors.protocol.pickling import Changes, PolicyCopy, dumps
from torchrl_ext.collectors.protocol.weights import Weights, named_tensors
from torchrl_ext.collectors.watch import LEARNERS, Watch


class _Part:
    """One module's attributes, as they were last sent."""

    def __init__(self, owner: Any, sent: dict[str, bytes], others: Collection[int]) -> None:
        self.owner, self.sent = owner, sent
        self.watch = Watch([owner], others)
        held = [own for own in self.watch.tensors if not is_lazy(own) and not own.is_meta and own.grad_fn is None]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in held]
        self._arrays = [(array, array.tobytes()) for array in self.watch.arrays]

    def changed(self) -> bool:
        for tensor, before in self._tensors:
            if tensor.device != before.device or not torch.equal(tensor, before):
                return True
        for array, contents in self._arrays:
            if array.tobytes() != contents:
                return True
        return self.watch.changed()


class PolicyChanges:
    """Only the attributes that changed are sent, so a worker keeps whatever else it has come to hold."""

    def __init__(self, own: PolicyCopy, shared: Sequence[Any]) -> None:
        self._own, self._shared = own, shared
        self._changes: Changes = {}
        self._count = 0
        self.packed: torch.Tensor | None = None  # all the changes so far, for a snapshot of weights
        self.weights: Weights = named_tensors(own.module)
        references = self._references(self.weights)
        self._parts = [_Part(owner, self._pickled(owner, references), references) for owner in own.parts]

    def poll(self) -> None:
        """Bring `weights` and `packed` up to date. A change that cannot be sent is refused, and leaves them alone."""
        changed = [i for i, part in enumerate(self._parts) if part.changed()]
        if not changed:
            return
        weights = named_tensors(self._own.module)
        for name in sorted(weights.keys() ^ self.weights.keys()):
            how = "gained" if name in weights else "lost"
            raise ValueError(f"the policy has {how} the weight {name!r}; make a new collector for it")
        references, before = self._references(weights), self._count
        pickled = {i: self._pickled(self._parts[i].owner, references) for i in changed}
        for i, attributes in pickled.items():
            owner, old = self._parts[i].owner, self._parts[i].sent
            new = {name: value for name, value in {**old, **attributes}.items() if name in vars(owner)}
            for name in old.keys() | new.keys():
                if old.get(name) != new.get(name):
                    self._count += 1
                    self._changes[i, name] = self._count, new.get(name)
            self._parts[i] = _Part(owner, new, references)
        self.weights = weights
        if self._count > before:
            self.packed = torch.from_numpy(np.frombuffer(bytearray(pickle.dumps(self._changes)), np.uint8))

    def _references(self, weights: Weights) -> dict[int, Hashable]:
        """The objects that a worker has its own of."""
        references: dict[int, Hashable] = {id(part): ("part", i) for i, part in enumerate(self._own.parts)}
        references |= {id(value): ("shared", i) for i, value in enumerate(self._shared)}
        return references | {id(tensor): ("weight", name) for name, tensor in weights.items()}

    def _pickled(self, owner: Any, references: dict[int, Hashable]) -> dict[str, bytes]:
        pickled: dict[str, bytes] = {}
        attributes = {"policy": owner.policy} if owner is self._own else settings_of(owner)
        for name, value in attributes.items():
            if isinstance(value, LEARNERS) or any(tensor.grad_fn for tensor in Watch([(value,)], references).tensors):
                continue  # the learner's own, or left there by its forward pass
            try:
                pickled[name] = dumps(value, lambda own: references.get(id(own)))
            except Exception as error:
                raise TypeError(
                    f"the policy's {type(owner).__name__}.{name} has changed, and cannot be sent to the workers "
                    f"({error}); undo that change, or make it on a copy of the policy"
                ) from error
        return pickled
