"""A policy in the inference process. There are several only while workers' policies differ."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torch.nn.parameter import is_lazy

from torchrl_ext._private import has_hooks
from torchrl_ext.collectors.changes import ChangeReceiver
from torchrl_ext.collectors.policies.base import Policy, device_of, load_into
from torchrl_ext.collectors.protocol.messages import PolicySource
from torchrl_ext.collectors.protocol.pickling import CHANGES, PolicyCopy, dumps_except, is_shared, loads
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
    calls: int = 0
    proven: set[Sharing] = field(default_factory=set)  # the ways in which a shared call has worked


class Replica:
    def __init__(self, own: PolicyCopy, origin: Origin, changes: ChangeReceiver | None) -> None:
        self.own, self.origin, self.changes, self.age = own, origin, changes, next(_ages)
        self.device = device_of(own.module, own.device)
        self.engines: dict[Hashable, Policy] = {}  # for each kind of step and number of rows
        self.family: Family | None = None
        self.called = False  # by `map_fn`, whose effect a factory would not repeat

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
            return isinstance(value, (type, torch.Generator, np.random.Generator)) or is_shared(value)

        try:
            data, kept = dumps_except(own, stays)
        except Exception as error:
            return partial(self._rebuilt, error)

        def thaw() -> Replica:
            other = loads(data, kept.__getitem__)
            return Replica(other, self.origin, self.changes and self.changes.copy_for(other))

        return thaw

    def _rebuilt(self, error: Exception) -> Replica:
        """A policy from a factory need not be picklable."""
        if self.origin.rebuild is None or self.called:
            raise TypeError(
                f"with batched_inference, workers whose policies differ need copies, and it cannot be pickled ({error})"
            ) from error
        own = self.origin.rebuild.make()
        load_into(own.module, dict(self.own.module.named_parameters()) if self.origin.remembers else self.weights)
        return Replica(own, self.origin, None)

    @property
    def weights(self) -> Weights:
        return named_tensors(self.own.module)

    def load(self, weights: Weights, uploaded: dict[Hashable, torch.Tensor] | None) -> None:
        """With `uploaded`, other replicas may share large parameters on a GPU, so those get new memory."""
        if self.changes and CHANGES in weights:
            self.changes.apply(weights[CHANGES])
        rest = dict(weights)
        for name, tensor in self.weights.items():
            if uploaded is not None and name in rest and _is_large(tensor) and not tensor.is_cpu:
                new = rest.pop(name)
                key = new.data_ptr(), tensor.device, tensor.dtype
                tensor.data = uploaded[key] = uploaded[key] if key in uploaded else new.to(tensor)
        load_into(self.own.module, rest)
        self.refresh()

    def refresh(self) -> None:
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
        learnt = [
            i
            for i, own in enumerate(stages)
            if isinstance(own, torch.nn.Module) and any(True for _ in own.parameters())
        ]
        cut = learnt[-1] + 1 if learnt else len(stages)
        return (stages[:cut], stages[cut:]) if cut < len(stages) else ([], [])


def with_like_heads(replicas: Sequence[Replica]) -> dict[Replica, Replica]:
    """For each replica, the first whose head is the same and can act for it."""
    firsts: dict[Replica, tuple[bytes, list[Any]]] = {}
    found = {replica: replica for replica in replicas}
    for replica in replicas if len(replicas) > 1 else ():
        if replica.origin.sharing is Sharing.NOTHING or not (head := replica.stages()[0]):
            continue
        try:
            data, kept = dumps_except(head, lambda own: isinstance(own, (torch.Tensor, type)) or is_shared(own))
        except Exception:  # then it cannot be compared
            continue
        like = (first for first, (other, held) in firsts.items() if data == other and all(map(_equal, kept, held)))
        found[replica] = next(like, replica)
        if found[replica] is replica:
            firsts[replica] = data, kept
    return found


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
        self._before = [(own, own.clone() if torch.is_tensor(own) else own.tobytes()) for own in self._held()]

    def _held(self) -> list[Any]:
        watch = Watch(self._modules)
        tensors = [own for own in watch.tensors if not (isinstance(own, torch.nn.Parameter) or is_lazy(own))]
        held: list[Any] = [*(own for own in tensors if not own.is_meta and not is_shared(own)), *watch.arrays]
        return [own for own in held if own.ndim]

    def changed(self) -> bool:
        now = self._held()
        return len(now) != len(self._before) or not all(
            new is old and (_same_values(new, copy) if torch.is_tensor(new) else new.tobytes() == copy)
            for new, (old, copy) in zip(now, self._before)
        )


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
