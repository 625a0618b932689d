"""What has changed in a policy besides its weights: modes, attributes, hooks and layers."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from torchrl_ext._private import WEIGHT_TABLES, is_setting
from torchrl_ext.collectors.protocol.pickling import PolicyCopy, dumps, loads
from torchrl_ext.collectors.protocol.weights import Weights, named_tensors
from torchrl_ext.collectors.usage import ANY_ATTRIBUTE, is_users_module, names_used
from torchrl_ext.collectors.watch import LEARNERS, Watch

Attribute = tuple[int, str]  # a part of the policy, and a name
Pickled = bytes | Exception  # a value, or why it cannot be sent


class _Part:
    """One module's settings, as they were last seen."""

    def __init__(self, owner: Any, matters: Callable[[str], bool], references: dict[int, Hashable]) -> None:
        self.owner = owner
        self.watch = Watch([owner], references, lambda held: matters if held is owner else None)
        held = [own for own in self.watch.tensors if not is_lazy(own) and not own.is_meta and own.grad_fn is None]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in held]
        self._arrays = [(array, array.tobytes()) for array in self.watch.arrays]
        self.values: dict[str, Pickled] = {}
        for name, value in list(vars(owner).items()):
            if not matters(name) or name in WEIGHT_TABLES or isinstance(value, LEARNERS):
                continue
            if not any(tensor.grad_fn for tensor in Watch([(value,)], references).tensors):
                try:
                    self.values[name] = dumps(value, lambda own: references.get(id(own)))
                except Exception as error:
                    self.values[name] = error

    def changed(self) -> bool:
        for tensor, before in self._tensors:
            if tensor.device != before.device or not torch.equal(tensor, before):
                return True
        for array, contents in self._arrays:
            if array.tobytes() != contents:
                return True
        return self.watch.changed()

    def differences(self, old: _Part) -> dict[str, Pickled | None]:
        """None for an attribute that was deleted. What a learner's forward pass has left behind is no setting."""
        deleted: dict[str, Pickled | None] = {name: None for name in old.values if name not in vars(self.owner)}
        unsendable = {name for name, value in old.values.items() if isinstance(value, Exception)}
        return deleted | {
            name: value
            for name, value in self.values.items()
            if value != old.values.get(name) and not (name in unsendable and isinstance(value, Exception))
        }


class _Settings:
    """The attributes that a policy acts with. Its logs, its data and its optimizer are not among them."""

    def __init__(self, own: PolicyCopy) -> None:
        self.own = own
        self.weights: Weights = named_tensors(own.module)
        self._first = [set(vars(owner)) for owner in own.parts]
        self._used = names_used(own.policy, own.parts[1:])
        references = self._references(self.weights)
        self._parts = [self._part(i, references) for i in range(len(own.parts))]

    def _part(self, i: int, references: dict[int, Hashable]) -> _Part:
        owner, used = self.own.parts[i], self._used
        if owner is self.own:
            return _Part(owner, "policy".__eq__, references)
        libraries = {base for base in type(owner).__mro__ if not is_users_module(base.__module__)}
        fixed: Collection[str] = self._first[i] if libraries - {torch.nn.Module, object} else _OF_EVERY_MODULE
        every = not used.isdisjoint(ANY_ATTRIBUTE)
        return _Part(
            owner, lambda name: (every or name in used or name in fixed) and is_setting(owner, name), references
        )

    def _references(self, weights: Weights) -> dict[int, Hashable]:
        """The objects that each copy of the policy has its own of."""
        references: dict[int, Hashable] = {id(part): ("part", i) for i, part in enumerate(self.own.parts)}
        references |= {id(value): ("shared", i) for i, value in enumerate(self.own.shared)}
        return references | {id(tensor): ("weight", name) for name, tensor in weights.items()}

    def look(self, check: Callable[[Weights, dict[Attribute, Any]], None] | None = None) -> dict[Attribute, Any]:
        """What has changed since the last look. If `check` raises, this one does not count."""
        changed = [i for i, part in enumerate(self._parts) if part.changed()]
        if not changed:
            return {}
        weights, used = named_tensors(self.own.module), names_used(self.own.policy, self.own.parts[1:])
        if not used <= self._used:  # a new hook or layer reads more
            self._used, changed = self._used | used, list(range(len(self._parts)))
        references = self._references(weights)
        parts = {i: self._part(i, references) for i in changed}
        found = {(i, name): own for i, part in parts.items() for name, own in part.differences(self._parts[i]).items()}
        if check:
            check(weights, found)
        self.weights, self._parts = weights, [parts.get(i, part) for i, part in enumerate(self._parts)]
        return found


_OF_EVERY_MODULE = {*vars(torch.nn.Module()), "forward"}


class PolicyChanges:
    """The caller's side. Only attributes that changed are sent, so a worker keeps whatever else it has come to hold."""

    def __init__(self, own: PolicyCopy) -> None:
        self._settings = _Settings(own)
        self._changes: dict[Attribute, tuple[int, bytes | None]] = {}  # each with the number of its update
        self._updates = 0
        self.packed: torch.Tensor | None = None  # all the changes so far, for a snapshot of weights

    def poll(self) -> Weights:
        """Bring `packed` up to date, and return the weights. A change that cannot be sent is refused."""
        if found := self._settings.look(self._check):
            self._updates += 1
            self._changes |= {attribute: (self._updates, value) for attribute, value in found.items()}
            self.packed = torch.from_numpy(np.frombuffer(bytearray(pickle.dumps(self._changes)), np.uint8))
        return self._settings.weights

    def _check(self, weights: Weights, found: dict[Attribute, Any]) -> None:
        for name in sorted(weights.keys() ^ self._settings.weights.keys()):
            how = "gained" if name in weights else "lost"
            raise ValueError(f"the policy has {how} the weight {name!r}; make a new collector for it")
        for (part, name), value in found.items():
            if isinstance(value, Exception):
                raise TypeError(
                    f"the policy's {type(self._settings.own.parts[part]).__name__}.{name} has changed, and cannot be "
                    f"sent to the workers ({value}); undo that change, or make it on a copy of the policy"
                ) from value


class ChangeReceiver:
    """A worker's side. What its own calls change, such as a counter or a noise process, is its state and stays so."""

    def __init__(self, own: PolicyCopy) -> None:
        self._settings = _Settings(own)
        self._state: set[Attribute] = set()
        self._kept: set[Attribute] = set()  # state that the caller's policy has changed too
        self._updates = 0

    def copy_for(self, own: PolicyCopy) -> ChangeReceiver:
        """One for a copy of the policy as it is now."""
        self.note_state()
        other = ChangeReceiver(own)
        other._state, other._kept, other._updates = set(self._state), set(self._kept), self._updates
        return other

    def note_state(self) -> None:
        """Call this before anything but the policy's own calls changes it."""
        self._state.update(self._settings.look())

    def accept(self) -> None:
        """And this afterwards."""
        self._settings.look()

    def apply(self, packed: torch.Tensor) -> None:
        changes = pickle.loads(packed.numpy().data)
        new = {attribute: value for attribute, (update, value) in changes.items() if update > self._updates}
        if not new:
            return
        self._updates = max(update for update, _ in changes.values())
        self.note_state()
        own = self._settings.own
        tables: dict[str, Any] = {"part": own.parts, "shared": own.shared, "weight": named_tensors(own.module)}
        for (part, name), value in new.items():
            if (part, name) in self._state:
                self._keep(part, name)
            elif value is None:
                vars(own.parts[part]).pop(name, None)
            else:
                vars(own.parts[part])[name] = loads(value, lambda found: tables[found[0]][found[1]], own.device)
        own.to(own.device)
        self.accept()

    def _keep(self, part: int, name: str) -> None:
        if (part, name) not in self._kept:
            self._kept.add((part, name))
            logging.getLogger("torchrl_ext").warning(
                "%s.%s changes as the policy acts, so each worker keeps its own; use map_fn to set it there",
                type(self._settings.own.parts[part]).__name__,
                name,
            )
