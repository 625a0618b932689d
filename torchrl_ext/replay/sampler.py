"""`SequenceSampler`: draws windows, and keeps their priorities."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Sampler

from torchrl_ext._os import fence
from torchrl_ext._private import generator_of
from torchrl_ext.batch import MASK, nest
from torchrl_ext.checks import real, whole
from torchrl_ext.replay.ingest import INDEX, WEIGHT
from torchrl_ext.replay.settings import Window
from torchrl_ext.replay.signature import ConstructorSignature
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.store.directory import locked
from torchrl_ext.replay.store.priorities import check_priorities, level_sizes, mix, to_weights
from torchrl_ext.replay.throttle import Throttle
from torchrl_ext.replay.transfer import Transfer, hand_over, transfer_to
from torchrl_ext.replay.transitions import gather_transitions, locate_transitions
from torchrl_ext.replay.windows import gather, locate

Drawn = tuple[TensorDictBase, int]  # a sample, and the real learning steps in it


class SequenceSampler(Sampler):
    """Draws windows of `burn_in + length + bootstrap` steps from a `SequenceStorage`.

    A window is drawn in proportion to `priority ** alpha`. Its importance weight is its probability to
    the power `-beta`, divided by the largest in the batch.

    Args:
        length: the steps to learn from in a window.
        burn_in, bootstrap: the steps of a window before and after the learning part.
        stride: the steps between the starts of learning parts, at most `length`. By default half of `length`,
            or 1 with `cross_episodes`.
        cross_episodes: draw only full windows, which run on through one env's successive episodes.
        alpha: the exponent of the priorities; 0 is uniform.
        beta: the exponent of the importance weights. It belongs to this handle, and may be annealed.
        eta: a window's priority is `eta * max + (1 - eta) * mean` of its errors.
    """

    __signature__ = ConstructorSignature()
    requires_shared_state = False  # the priorities are in the storage's files
    throttle: Throttle | None = None  # of this package's buffer, which leaves `sample` to ensembles
    dense = False  # whether samples may not hold overlapping views, which cannot be pinned

    def __init__(
        self,
        length: int,
        *,
        burn_in: int = 0,
        bootstrap: int = 0,
        stride: int | None = None,
        cross_episodes: bool = False,
        alpha: float = 0.0,
        beta: float = 0.6,
        eta: float = 0.9,
    ) -> None:
        self.window = Window.checked(length, burn_in, bootstrap, stride, alpha, eta, cross_episodes)
        self.beta = beta

    @classmethod
    def of(cls, window: Window, beta: float) -> SequenceSampler:
        """A sampler for a `window` that has been checked; `beta` is as in the constructor."""
        sampler = cls(1, beta=beta)
        sampler.window = window
        return sampler

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.window}, beta={self.beta})"

    @property
    def alpha(self) -> float:
        return self.window.alpha

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = real("beta", value, 0)

    def can_sample(self, storage: SequenceStorage, batch_size: int) -> bool:
        """Whether `storage` has a window to draw. One is enough for any `batch_size`."""
        return locked(SequenceStorage.has_windows)(storage)

    def sample(self, storage: SequenceStorage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        """Draw `batch_size` windows, for `storage` to hand out. Returns their index and their weights."""
        if not isinstance(storage, SequenceStorage):
            raise TypeError(f"A SequenceSampler needs a SequenceStorage, got {type(storage).__name__}")
        sample, steps = self.order(storage, whole("batch_size", batch_size, 1))()
        sample = hand_over(sample).apply(torch.Tensor.contiguous) if self.dense else hand_over(sample)
        storage.local.drawn.append(sample)
        if self.throttle and self.throttle.ratio is not None:
            self.throttle.charge(steps)
        # An ensemble can stack only equal infos, and those of a uniform stock member are empty.
        return sample.get(INDEX), {} if self.throttle else {WEIGHT[0]: sample.get(WEIGHT)}

    def order(self, storage: SequenceStorage, batch_size: int) -> Callable[[], Drawn]:
        """A job that makes one sample of `batch_size` windows from `storage`, on any thread.

        Its randomness comes from torch's generator, so that seeding works, and from a ticket of this
        handle's own, so that processes which were seeded alike still draw different windows.
        """
        local = storage.local
        if local.window is not self.window:
            storage.bind(self.window)
            local.window = self.window
        if local.ticket is None:
            local.ticket = _take_ticket(storage)
        generator = generator_of(self)
        shape = (len(level_sizes(storage.max_size)), batch_size, 1)
        source = generator.device if generator else "cpu"
        uniforms = torch.rand(shape, dtype=torch.float64, generator=generator, device=source).numpy(force=True)
        if local.ticket:
            uniforms = np.modf(uniforms * (1 + local.ticket % 2**16))[0]  # still uniform
        if local.batch_size != batch_size:
            local.batch_size, local.spare = batch_size, {}
        return partial(_draw, storage, uniforms, self.beta, transfer_to(storage.device, local.spare))

    def update_priority(self, index: Any, priority: Any, *, storage: SequenceStorage) -> None:
        """Set one `priority` for each window of `storage` in a sample's `index`, unless it has been evicted."""
        if index is None:  # a stock buffer, passing on errors that the writer has already used
            return
        ids, priorities = self._ids(index), _as_array(priority).astype(np.float64)
        if priorities.size not in (1, ids.size):
            raise ValueError(
                f"Expected one priority for each of {ids.size} windows, got shape {list(priorities.shape)}. "
                "For errors per step, use update_tensordict_priority."
            )
        check_priorities(priorities, self.alpha, "A priority")
        if self.alpha:
            weights = to_weights(priorities.reshape(-1), self.alpha)
            _reweigh(storage, ids, weights if len(weights) == len(ids) else weights.repeat(len(ids)))

    def mark_update(self, index: Any, *, storage: SequenceStorage) -> None:
        """Give the windows of `storage` in a sample's `index` the highest priority seen so far."""
        ids = self._ids(index)
        _reweigh(storage, ids, np.full(len(ids), storage.directory.counters.top_weight))

    def _ids(self, index: Any) -> np.ndarray:
        """One id for each window or transition, from a sample's "index"."""
        ids = _as_array(_own_index(index))
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f'index must hold the integers of a sample\'s "index", got {ids.dtype}')
        if ids.ndim > 1 and self.window.gamma is None:
            if (ids != ids[..., :1]).any():
                raise ValueError('"index" must be the same along the last dimension: keep a sample as [batch, time]')
            ids = ids[..., 0]
        return ids.reshape(-1).astype(np.int64, copy=False)

    def update_from_errors(self, sample: TensorDictBase, key: Any, storage: SequenceStorage) -> None:
        """Prioritize the windows of `storage` in `sample`, by the errors in `key` of their real learning steps."""
        if not self.alpha:
            return
        index, errors = _own_index(_needed(sample, INDEX[0])), _as_array(_needed(sample, key))
        flat = self.window.gamma is not None
        ids = self._ids(index if flat else index.reshape(-1, index.shape[-1]))
        errors = errors.reshape(len(ids), 1 if flat else index.shape[-1], -1)
        if not flat:
            mask = _as_array(_needed(sample, MASK)).reshape(errors.shape[:2])
            errors = np.where(mask[..., None], errors, 0)
        check_priorities(errors, self.alpha, repr(key))
        errors = errors.mean(2, np.float64) if errors.shape[2] > 1 else errors[..., 0].astype(np.float64)
        if not flat:
            judged = mask.any(1)
            ids, errors = ids[judged], mix(errors, mask, self.window.eta)[judged]
        _reweigh(storage, ids, to_weights(errors.reshape(-1), self.alpha))

    def state_dict(self) -> dict[str, Any]:
        """Only `beta`. The priorities are part of the storage."""
        return {"beta": self.beta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take `beta` from `state_dict`."""
        self.beta = state_dict["beta"]

    def dumps(self, path: str | Path) -> None:
        """Write `beta` to the file `path`."""
        Path(path).write_text(json.dumps(self.state_dict()))

    def loads(self, path: str | Path) -> None:
        """Read `beta` from the file `path`."""
        self.load_state_dict(json.loads(Path(path).read_text()))

    def _empty(self) -> None:
        """The priorities go with the storage's steps."""


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _needed(sample: TensorDictBase, key: Any) -> Any:
    if (value := sample.get(key, None)) is None:
        raise KeyError(f"Priorities need {key!r}, which the sample lacks")
    return value


def _own_index(index: Any) -> Any:
    """In an ensemble's sample, "index" holds the member's own beside the member's number."""
    if not isinstance(index, TensorDictBase):
        return index
    if len(index["buffer_ids"].unique()) > 1:
        raise ValueError(
            "These windows are from several members of an ensemble. Update each with its own: "
            'for part in sample: ensemble[int(part["index", "buffer_ids"].max())].update_tensordict_priority(part)'
        )
    return index["index"]


@locked
def _take_ticket(storage: SequenceStorage) -> int:
    storage.directory.counters.tickets += 1
    return storage.directory.counters.tickets - 1


@locked
def _reweigh(storage: SequenceStorage, ids: np.ndarray, weights: np.ndarray) -> None:
    if log := storage.sound_log():
        log.reweigh(ids, weights)


def _draw(storage: SequenceStorage, uniforms: np.ndarray, beta: float, transfer: Transfer) -> Drawn:
    """Copy without the lock, unless writers are about to overtake the copy, or turn out to have done so."""
    local, counters = storage.local, storage.directory.counters
    local.evicted = local.evicted * 9 // 10
    tail, oldest, chosen = _choose(storage, uniforms, beta, transfer, local.evicted)
    if not callable(chosen):
        return chosen
    drawn = chosen()
    fence()  # the copy is over before the tail is read; writers move that before they overwrite
    local.evicted = max(local.evicted, counters.tail - tail)
    return drawn if counters.tail <= oldest else _choose(storage, uniforms, beta, transfer, math.inf)[2]


@locked
def _choose(
    storage: SequenceStorage, uniforms: np.ndarray, beta: float, transfer: Transfer, margin: float
) -> tuple[int, int, Any]:
    """The tail, the oldest id used, and the sample if that is within `margin` of the tail, else a job for it."""
    if (log := storage.sound_log()) is None or log.tree.is_empty():
        if log and log.window.cross_episodes and len(storage):
            raise RuntimeError(
                f"Cannot sample yet: the replay is empty of full windows, which need {log.window.columns} consecutive "
                f"steps of one env, with the ends of its episodes marked. It holds {len(storage)} steps."
            )
        raise RuntimeError("Cannot sample from an empty replay: extend it first, or pass wait=True")
    anchors = log.draw(uniforms)
    ids, weights, flat = log.ids[anchors], log.tree.leaves[anchors], log.window.gamma is not None
    found: Any = locate_transitions(log, anchors, ids) if flat else locate(log, anchors)

    def copy() -> Drawn:
        shape, columns = (ids.shape, 1) if flat else (found.slots.shape, log.window.columns)
        importance = (weights[weights.argmin()] / weights) ** beta
        with transfer.underway():
            leaves = (
                gather_transitions(log, found, transfer) if flat else gather(log, found, transfer, storage.share_frames)
            )
            leaves[INDEX] = transfer.send(ids.repeat(columns).reshape(shape), None)
            leaves[WEIGHT] = transfer.send(importance.astype(np.float32).repeat(columns).reshape(shape), None)
        return nest(leaves, shape, log.groups, timed=not flat, device=transfer.device), found.learnt

    tail = log.counters.tail
    return tail, found.oldest, copy() if found.oldest < tail + margin else copy
