"""A policy in the inference process. There are several only while workers' policies differ."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torch.nn.parameter import is_lazy
from torchrl.envs import exploration_type

from torchrl_ext._private import has_hooks
from torchrl_ext.batch import to_numpy
from torchrl_ext.collectors.changes import ChangeReceiver
from torchrl_ext.collectors.inference.noise import GENERATORS
from torchrl_ext.collectors.policies.base import Policy, device_of, load_into
from torchrl_ext.collectors.protocol.messages import PolicySource
from torchrl_ext.collectors.protocol.pickling import CHANGES, PolicyCopy, dumps, dumps_except, is_shared, loads
from torchrl_ext.collectors.protocol.weights import Weights, named_tensors
from torchrl_ext.collectors.tracing import Family
from torchrl_ext.collectors.watch import Watch

_ages = itertools.count()


class Sharing(IntEnum):
    """How much of a call workers can share."""

    WHOLE = 0
    HEAD = 1  # the stages of a sequence, up to the last that has parameters. The others run for each worker
    NOTHING = 2


@dataclass(eq=False)
class Origin:
    """What is known of the policy from one source, for all its replicas."""

    rebuild: PolicySource | None  # if it comes from a factory
    sharing: Sharing = Sharing.WHOLE
    reason: str = ""  # why not more
    remembers: bool = False  # it keeps tensors from call to call, so each worker needs a replica
    calls: int = 0  # since it was last in a new mode
    shared_calls: Counter[Sharing] = field(default_factory=Counter)  # those of them that have worked, of each kind
    modes: set[Hashable] = field(default_factory=set)  # the exploration types and `training` flags that it has had


class Replica:
    def __init__(self, own: PolicyCopy, origin: Origin, changes: ChangeReceiver | None) -> None:
        self.own, self.origin, self.changes, self.age = own, origin, changes, next(_ages)
        self.device = device_of(own.module, own.device)
        self.engines: dict[Hashable, Policy] = {}  # for each kind of step and number of rows
        self.family: Family | None = None
        self.called = False  # by `map_fn`, whose effect a factory would not repeat
        self.set_by_calls: set[str] = set()  # the weights that `map_fn` has changed since an update last did
        self.refresh()

    @classmethod
    def of(cls, source: PolicySource) -> Replica:
        own = source.make()
        return cls(own, Origin(None if source.packed else source), ChangeReceiver(own) if source.packed else None)

    def freeze(self) -> Callable[[], Replica]:
        """A function that makes copies of the policy as it is now. They share its large parameters' memory."""
        own = self.own
        large = {tensor.data_ptr() for tensor in own.module.parameters() if _is_large(tensor)}

        def stays(value: Any) -> bool:
            if type(value) is torch.Tensor and value.data_ptr() in large:
                return True
            return isinstance(value, (type, torch.Generator, *GENERATORS)) or is_shared(value)

        try:
            data, kept = dumps_except(own, stays)
        except Exception as error:
            buffers = {name: tensor.clone() for name, tensor in own.module.named_buffers() if not is_lazy(tensor)}
            return partial(self._rebuilt, buffers, error)

        def thaw() -> Replica:
            copied = loads(data, kept.__getitem__)
            other = Replica(copied, self.origin, self.changes and self.changes.copy_for(copied))
            other.set_by_calls = set(self.set_by_calls)
            return other

        return thaw

    def _rebuilt(self, buffers: Weights, error: Exception) -> Replica:
        """A policy from a factory need not be picklable."""
        if self.origin.rebuild is None or self.called:
            raise TypeError(
                f"with batched_inference, workers whose policies differ need copies, and it cannot be pickled ({error})"
            ) from error
        own = self.origin.rebuild.make()
        load_into(own.module, {name: t for name, t in {**self.weights, **buffers}.items() if not is_lazy(t)})
        return Replica(own, self.origin, None)

    @property
    def weights(self) -> Weights:
        return named_tensors(self.own.module)

    def call(self, apply: Callable[[Replica, bytes], Any], pickled: bytes) -> Any:
        """Make a call that may change the policy."""
        if self.changes:
            self.changes.note_state()
        before = {
            name: own.clone()
            for name, own in self.weights.items()
            if not is_lazy(own) and own.layout is torch.strided and not _is_large(own)
        }
        result = apply(self, pickled)
        now = self.weights
        self.set_by_calls |= {name for name, own in before.items() if not _equal(own, now.get(name))}
        if self.changes:
            self.changes.accept()
        self.refresh()
        return result

    def load(self, weights: Weights, uploaded: dict[Hashable, torch.Tensor] | None, again: bool) -> None:
        """With `uploaded`, other replicas may share large parameters on a GPU, so those get new memory.

        Weights that come `again`, after a restart, do not undo what calls have done since they first came.
        """
        if self.changes and CHANGES in weights:
            self.changes.apply(weights[CHANGES])
        rest = {name: own for name, own in weights.items() if not (again and name in self.set_by_calls)}
        self.set_by_calls -= rest.keys()
        for name, tensor in self.weights.items():
            if uploaded is not None and name in rest and _is_large(tensor) and not tensor.is_cpu:
                new = rest.pop(name)
                key = new.data_ptr(), tensor.device, tensor.dtype
                tensor.data = uploaded[key] = uploaded[key] if key in uploaded else new.to(tensor)
        load_into(self.own.module, rest)
        self.refresh()

    def refresh(self) -> None:
        modes = exploration_type(), *(own.training for own in self.own.module.modules())
        if modes not in self.origin.modes:  # it may remember or draw now, as a batch norm does after `train()`
            self.origin.modes.add(modes)
            self.origin.calls, self.origin.shared_calls = 0, Counter()
        for engine in self.engines.values():
            engine.refresh()

    def describe(self) -> str:
        engine = min((own.describe() for own in self.engines.values()), default="torch")  # a traced one comes first
        how = ("batched", "batched up to its last parameters", "not batched")[self.origin.sharing]
        return f"{engine}, {how}" + (f" ({self.origin.reason})" if self.origin.reason else "")

    def stages(self) -> tuple[list[Any], list[Any]]:
        """The head and the tail. Both are empty unless the policy is a plain sequence that has a tail."""
        policy = self.own.policy
        plain = getattr(type(policy), "forward", None) is TensorDictSequential.forward
        if not plain or has_hooks(policy) or policy.partial_tolerant:
            return [], []
        stages = [policy[i] for i in range(len(policy))]
        learnt = [i for i, own in enumerate(stages) if isinstance(own, torch.nn.Module) and list(own.parameters())]
        cut = learnt[-1] + 1 if learnt else len(stages)
        return (stages[:cut], stages[cut:]) if cut < len(stages) else ([], [])


def first_alike(parts: Mapping[Replica, Any]) -> dict[Replica, Replica]:
    """For each of these replicas, the first whose part is the same in every attribute and weight."""
    firsts: dict[Replica, tuple[Any, list[Any]]] = {}
    found = {}
    for replica, part in parts.items() if len(parts) > 1 else ():
        with suppress(Exception):  # what cannot be pickled cannot be compared
            form, held = _form_of(part)
            like = (own for own, (other, kept) in firsts.items() if form == other and all(map(_equal, held, kept)))
            found[replica] = next(like, replica)
            if found[replica] is replica:
                firsts[replica] = form, held
    return found


def _form_of(part: Any) -> tuple[Any, list[Any]]:
    """A pickle without the tensors and shared objects, and those. Equal strings count as one object."""
    strings: dict[str, int] = {}
    held: list[Any] = []

    def reference(value: Any) -> int | None:
        if type(value) is str:
            return strings.setdefault(value, len(strings))
        if isinstance(value, (torch.Tensor, type)) or is_shared(value):
            held.append(value)
            return -1
        return None

    return (dumps(part, reference), list(strings)), held


def _equal(a: Any, b: Any) -> bool:
    if not (torch.is_tensor(a) and torch.is_tensor(b)) or is_lazy(a) or is_lazy(b):
        return a is b
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return a.is_meta or a.data_ptr() == b.data_ptr() or (not (is_shared(a) or is_shared(b)) and torch.equal(a, b))


def _is_large(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter and not tensor.is_meta and tensor.nbytes >= 1 << 20


class Memory:
    """The tensors and arrays that modules hold besides their parameters. Any of them can have a row for each env."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules
        self._held, self._checksums = self._look()  # holding them keeps their ids theirs

    def _look(self) -> tuple[list[Any], list[tuple[int, int]]]:
        watch = Watch(self._modules)
        tensors = [own for own in watch.tensors if not (isinstance(own, torch.nn.Parameter) or is_lazy(own))]
        tensors = [own for own in tensors if own.layout is torch.strided and not own.is_meta and not is_shared(own)]
        every: list[Any] = [*tensors, *watch.arrays]
        held = [own for own in every if own.ndim]
        arrays = (to_numpy(own) if torch.is_tensor(own) else own for own in held)
        return held, [(id(own), crc32(np.ascontiguousarray(array).data)) for own, array in zip(held, arrays)]

    def changed(self) -> bool:
        return self._look()[1] != self._checksums
