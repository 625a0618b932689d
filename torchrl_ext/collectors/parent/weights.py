"""Which weights each worker should have, and sending them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_ext.batch import to_numpy
from torchrl_ext.collectors.changes import PolicyChanges
from torchrl_ext.collectors.parent.pool import WorkerPool
from torchrl_ext.collectors.protocol.control import Offer
from torchrl_ext.collectors.protocol.pickling import CHANGES
from torchrl_ext.collectors.protocol.weights import Weights, named_tensors

_COMPILED = "_orig_mod."


@dataclass(eq=False)
class Source:
    """The caller's policy."""

    module: torch.nn.Module
    changes: PolicyChanges | None = None  # None if the workers' policies are not copies of it
    live: bool = False  # the worker runs this very module, so weights are written into it and not sent
    seen: Weights = field(default_factory=dict)  # its tensors at the latest look

    def look(self) -> None:
        """Find the weights, and take note of the policy's other changes."""
        if not self.live:
            self.seen = named_tensors(self.module) if self.changes is None else self.changes.poll()


@dataclass
class _Holding:
    source: Source | None
    region: int | None = None
    version: int = 0
    pinned: bool = False  # it has weights that were sent to it, and does not follow `source`


class Publisher:
    """Workers with the same weights share one snapshot. A worker's version counts its changes.

    Call its methods with the pool's lock, and with signals held.
    """

    def __init__(self, pool: WorkerPool, sources: Sequence[Source | None], own_exploration: bool) -> None:
        self.pool = pool
        self.delegated = False  # a `WeightSender` has taken the policy's place
        self._common = sources[0] if len(set(sources)) == 1 else None  # the one policy that all follow
        self.actors_own = _exploration_buffers(pool, self._common) if own_exploration else frozenset()
        self._held_back: set[int] | None = None  # during an overlapped batch: the workers whose offers wait
        self.holdings = [_Holding(source) for source in sources]
        self._stored: dict[int | None, Weights] = {None: {}}
        self._changes_sent: dict[int | None, torch.Tensor | None] = {None: None}  # by region
        self._promised = False
        self.follow([i for i, source in enumerate(sources) if source is not None], step=0)

    def refresh(self, look: bool = True) -> None:
        """Send the policy to the workers that follow it, if it has changed. Without `look`, its known tensors."""
        if self.catch_up():
            return
        following = [i for i, own in enumerate(self.holdings) if own.source and not (own.pinned or own.source.live)]
        for workers in self._groups(following, lambda holding: (holding.source, holding.region)):
            holding = self.holdings[workers[0]]
            assert holding.source
            current, stored = self._weights_of(holding.source, look), self._stored[holding.region]
            same = _changes_of(holding.source) is self._changes_sent[holding.region]
            if not same or not all(torch.equal(tensor.cpu(), stored[name]) for name, tensor in current.items()):
                self._put(workers, self._checked(workers, current), 1)

    def _weights_of(self, source: Source, look: bool = True) -> Weights:
        if look:
            source.look()
        return self._shared_part(source.seen) if self._common else source.seen

    def _shared_part(self, weights: Weights) -> Weights:
        """Actors keep their own exploration, unless nothing else is sent."""
        if not self.actors_own or weights.keys() <= self.actors_own:
            return weights
        return {name: tensor for name, tensor in weights.items() if name not in self.actors_own}

    def delegate(self) -> None:
        self.delegated, self._promised = True, False

    def hold_offers_back(self) -> None:
        """Updates are stored and counted as usual, but reach no worker until `make_offers`."""
        self._held_back = set()

    def make_offers(self) -> None:
        workers, self._held_back = self._held_back, None
        for worker in workers or ():
            self._offer(worker)

    def _offer(self, worker: int) -> None:
        if self._held_back is not None:
            self._held_back.add(worker)
            return
        holding, handles = self.holdings[worker], self.pool.slots[worker].handles
        assert holding.region is not None
        for handle in handles:
            handle.control.offer_weights(Offer(holding.region, holding.version))
        self.pool.backend.announce_weights(handles)

    def promise(self) -> None:
        """An update from the policy to all, whose copy is left to `catch_up`: the next batch would repeat it."""
        self._promised = True
        for holding in self.holdings:
            holding.version, holding.pinned = holding.version + 1, False

    def catch_up(self) -> bool:
        promised, self._promised = self._promised, False
        if promised:
            self.follow(range(len(self.holdings)), step=0)
        return promised

    def is_policy(self, weights: Any) -> bool:
        """Whether `weights` is None, or the tensors of the one policy that all workers have."""
        source = self.holdings[0].source
        if source is None or any(holding.source is not source for holding in self.holdings):
            return False
        if weights is None or weights is source.module:
            return True
        own, given = named_tensors(source.module), flatten_weights(weights, "")
        return all(name in own and own[name].data_ptr() == tensor.data_ptr() for name, tensor in given.items())

    def follow(self, workers: Iterable[int], step: int = 1) -> None:
        """Send the policy's weights, and go on following it."""
        for group in self._groups(workers, lambda holding: holding.source):
            source = self.holdings[group[0]].source
            if source is None and self.pool.slots[group[0]].hello.weight_shapes:
                raise ValueError("the policy comes from policy_factory, so pass the weights to send")
            self._put(group, self._checked(group, self._weights_of(source)) if source else {}, step)
            for worker in group:
                self.holdings[worker].pinned = False

    def send(self, updates: Sequence[tuple[Sequence[int], Any]], prefix: str, to_all: bool = False) -> None:
        """Send each set of weights to its workers, where they stay. If any set is wrong, none is sent."""
        checked = [(workers, self._checked(workers, flatten_weights(given, prefix))) for workers, given in updates]
        for source in {self.holdings[worker].source for workers, _ in checked for worker in workers}:
            if source and source.changes:
                source.changes.poll()
        for workers, weights in checked:
            self._put(workers, self._shared_part(weights) if to_all else weights, 1)
            for worker in workers:
                self.holdings[worker].pinned |= not (weights and weights.keys() <= self.actors_own)

    def count_update(self) -> None:
        for workers in self._groups(range(len(self.holdings)), lambda holding: holding.source):
            self._put(workers, {}, 1)

    def _checked(self, workers: Sequence[int], weights: Weights) -> Weights:
        """Under the workers' names for them, whichever side has been through `torch.compile`."""
        for worker in workers:
            shapes = self.pool.slots[worker].hello.weight_shapes
            if not weights.keys() <= shapes.keys():
                names = {name.replace(_COMPILED, ""): name for name in shapes}
                weights = {names.get(name.replace(_COMPILED, ""), name): tensor for name, tensor in weights.items()}
            for name, tensor in weights.items():
                if name not in shapes:
                    raise KeyError(f"worker {worker}'s policy has no weight {name!r}; it has {list(shapes)}")
                if shapes[name] not in (None, tensor.shape) or tensor.is_meta:
                    raise ValueError(
                        f"the policy's weight {name!r}: worker {worker} expects values of shape {shapes[name]}, "
                        f"got {tuple(tensor.shape)} on {tensor.device}"
                    )
        return weights

    def _groups(self, workers: Iterable[int], key: Callable[[_Holding], Hashable]) -> list[list[int]]:
        groups = defaultdict(list)
        for worker in workers:
            groups[key(self.holdings[worker])].append(worker)
        return list(groups.values())

    def _put(self, workers: Sequence[int], weights: Weights, step: int) -> None:
        """A snapshot keeps what a partial update leaves out, because a worker may have skipped the one before."""
        source = self.holdings[workers[0]].source if workers else None
        if source and source.live:
            _copy_into(source.module, weights)
            weights = {}

        def kept(holding: _Holding) -> int | None:
            return None if self._stored[holding.region].keys() <= weights.keys() else holding.region

        for group in self._groups(workers, lambda holding: (kept(holding), id(_changes_of(holding.source)))):
            changes = _changes_of(self.holdings[group[0]].source)
            region = self.holdings[group[0]].region
            if weights or region is None or changes is not self._changes_sent[region]:
                region = self._store({**self._stored[kept(self.holdings[group[0]])], **weights}, changes)
            for worker in group:
                holding = self.holdings[worker]
                holding.region, holding.version = region, holding.version + step
                self._offer(worker)

    def _store(self, weights: Weights, changes: torch.Tensor | None) -> int:
        held = {holding.region for holding in self.holdings if holding.region is not None}
        held.update(*(handle.control.regions_held() for handle in self.pool.handles))
        snapshot = weights if changes is None else {**weights, CHANGES: changes}
        region, stored = self.pool.backend.store_weights(snapshot, held)
        self._stored[region], self._changes_sent[region] = {name: stored[name] for name in weights}, changes
        return region

    def release(self) -> None:
        self._stored.clear()

    def state_dict(self, own: Mapping[int, Weights]) -> list[dict[str, Any]]:
        """`own` has the weights of the workers whose policy came from a factory. Equal weights are held once."""
        copies: dict[Hashable, Weights] = {}

        def copy(key: Hashable, weights: Weights) -> Weights:
            if key not in copies:
                copies[key] = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
            return copies[key]

        for i in own.keys() & (self._held_back or ()):
            own = {**own, i: {**own[i], **copy(self.holdings[i].region, self._stored[self.holdings[i].region])}}
        return [
            {
                "policy": copy(id(h.source), named_tensors(h.source.module)) if h.source is not None else {},
                "weights": own[i] if i in own else copy(h.region, self._stored[h.region]),
                "version": h.version,
                "pinned": h.pinned,
            }
            for i, h in enumerate(self.holdings)
        ]

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        for worker, state in enumerate(states):
            self._checked([worker], {**state["policy"], **state["weights"]})
        for holding, state in zip(self.holdings, states):
            holding.version, holding.pinned = state["version"], state["pinned"] or self.delegated
            if holding.source:
                _copy_into(holding.source.module, state["policy"])
        equal = {id(holding): id(state["weights"]) for holding, state in zip(self.holdings, states)}
        for workers in self._groups(range(len(states)), lambda holding: (holding.source, equal[id(holding)])):
            self._put(workers, states[workers[0]]["weights"], 0)


def _exploration_buffers(pool: WorkerPool, source: Source | None) -> frozenset[str]:
    """The buffers in which the factories' policies differ, and that updates therefore leave alone.

    Those of TorchRL's exploration modules also count if they differ from `policy`. Other small ones count only if
    there is a `policy`, whose updates go out unasked.
    """
    hellos = [handle.hello for handle in pool.handles if handle.hello]
    given = named_tensors(source.module) if source else {}
    known, names = {name for own in hellos for name in own.exploration}, set()
    for name in {name for own in hellos for name in own.small_buffers} if source else known:
        values = {own.small_buffers.get(name) for own in hellos}
        if name in known and name in given:
            values.add(to_numpy(given[name]).tobytes())
        if len(values) > 1:
            names.add(name)
    modules = {name.rpartition(".")[0] for name in names & known}
    return frozenset(names | {name for name in known if name.rpartition(".")[0] in modules})


def _changes_of(source: Source | None) -> torch.Tensor | None:
    return source.changes.packed if source and source.changes else None


def _copy_into(module: torch.nn.Module, weights: Weights) -> None:
    for name, tensor in named_tensors(module).items() if weights else ():
        if name in weights and weights[name].data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(weights[name].detach())


def flatten_weights(weights: Any, prefix: str) -> dict[str, torch.Tensor]:
    """A module, a tensordict or a state dict, as tensors by dotted name."""
    if isinstance(weights, torch.nn.parallel.DistributedDataParallel):
        weights = weights.module
    if isinstance(weights, torch.nn.Module) and not isinstance(weights, TensorDictBase):
        weights = named_tensors(weights)
    if not isinstance(weights, (Mapping, TensorDictBase)):
        raise TypeError(f"weights must be a module, a tensordict or a state dict, not {type(weights).__name__}")
    flat = {}
    for name, value in weights.items():
        if isinstance(value, (torch.Tensor, np.ndarray)):
            flat[prefix + name] = torch.as_tensor(value)
        elif isinstance(value, (Mapping, TensorDictBase)):
            flat.update(flatten_weights(value, f"{prefix}{name}."))
    return flat
