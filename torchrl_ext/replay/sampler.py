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
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.store.directory import locked
from torchrl_ext.replay.store.priorities import check_priorities, level_sizes, mix, to_weights
from torchrl_ext.replay.transfer import Transfer, hand_over, transfer_to
from torchrl_ext.replay.windows import gather, locate


class SequenceSampler(Sampler):
    """Draws windows of `burn_in + length + bootstrap` steps from a `SequenceStorage`.

    A window is drawn in proportion to `priority ** alpha`. Its importance weight is its probability to
    the power `-beta`, divided by the largest in the batch. `beta` belongs to this handle and may be
    annealed. The arguments are those of `SequenceReplayBuffer`.
    """

    requires_shared_state = False  # the priorities are in the storage's files

    def __init__(
        self,
        length: int,
        *,
        burn_in: int = 0,
        bootstrap: int = 0,
        stride: int = 1,
        alpha: float = 0.0,
        beta: float = 0.6,
        eta: float = 0.9,
    ) -> None:
        self.window = Window.checked(length, burn_in, bootstrap, stride, alpha, eta)
        self.beta = beta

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
        return storage.has_windows()

    def sample(self, storage: SequenceStorage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        if not isinstance(storage, SequenceStorage):
            raise TypeError(f"A SequenceSampler needs a SequenceStorage, got {type(storage).__name__}")
        windows = hand_over(self.order(storage, batch_size)())
        index = windows.get(INDEX)[:, 0]
        storage.local.drawn[index] = windows
        return index, {WEIGHT[0]: windows.get(WEIGHT)[:, 0]}

    def order(self, storage: SequenceStorage, batch_size: int) -> Callable[[], TensorDictBase]:
        """A job that makes one sample, on any thread.

        Its randomness comes from torch's generator, so that seeding works, and from a ticket of this
        handle's own, so that processes which were seeded alike still draw different windows.
        """
        batch_size, local = whole("batch_size", batch_size, 1), storage.local
        if vars(self.window) != storage.directory.manifest.get("window"):
            storage.bind(self.window)
        if local.ticket is None:
            local.ticket = _take_ticket(storage)
        generator = generator_of(self)
        shape = (len(level_sizes(storage.max_size)), batch_size, 1)
        source = generator.device if generator else "cpu"
        uniforms = torch.rand(shape, dtype=torch.float64, generator=generator, device=source).numpy(force=True)
        uniforms = uniforms * (1 + local.ticket % 2**16) % 1  # still uniform
        if local.batch_size != batch_size:
            local.batch_size, local.spare = batch_size, {}
        return partial(_draw, storage, uniforms, self.beta, transfer_to(storage.device, local.spare))

    def update_priority(self, index: Any, priority: Any, *, storage: SequenceStorage) -> None:
        """Set one priority a window. An update for a window that has been evicted is dropped."""
        if index is None:  # a stock buffer, passing on errors that the writer has already used
            return
        ids, priorities = _as_array(index), _as_array(priority).astype(np.float64)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f'index must hold the integers of a sample\'s "index", got {ids.dtype}')
        if ids.ndim > 1:
            ids = _window_ids(ids)
        if priorities.size not in (1, ids.size):
            raise ValueError(
                f"Expected one priority for each of {ids.size} windows, got shape {list(priorities.shape)}. "
                "For errors per step, use update_tensordict_priority."
            )
        check_priorities(priorities, self.alpha, "A priority")
        if self.alpha:
            weights = np.full(ids.size, to_weights(priorities.reshape(-1), self.alpha))
            _reweigh(storage, ids.reshape(-1).astype(np.int64), weights)

    def update_from_errors(self, sample: TensorDictBase, key: Any, storage: SequenceStorage) -> None:
        """Prioritize each window by `eta * max + (1 - eta) * mean` of `key` over its real learning steps."""
        if not self.alpha:
            return
        for needed in (key, INDEX, MASK):
            if sample.get(needed, None) is None:
                raise KeyError(f"Priorities need {needed!r}, which the sample lacks")
        ids = _as_array(sample.get(INDEX))
        ids = ids.reshape(-1, ids.shape[-1])
        errors = _as_array(sample.get(key)).reshape(*ids.shape, -1)
        mask = _as_array(sample.get(MASK)).reshape(ids.shape)
        errors = np.where(mask[..., None], errors, 0)
        check_priorities(errors, self.alpha, repr(key))
        errors = errors.mean(2, np.float64) if errors.shape[2] > 1 else errors[..., 0].astype(np.float64)
        judged = mask.any(1)
        self.update_priority(_window_ids(ids)[judged], mix(errors, mask, self.window.eta)[judged], storage=storage)

    def state_dict(self) -> dict[str, Any]:
        return {"beta": self.beta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.beta = state_dict["beta"]

    def dumps(self, path: str | Path) -> None:
        Path(path).write_text(json.dumps(self.state_dict()))

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(json.loads(Path(path).read_text()))

    def _empty(self) -> None:
        """The priorities go with the storage's steps."""


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _window_ids(index: np.ndarray) -> np.ndarray:
    if (index != index[..., :1]).any():
        raise ValueError('"index" must be the same along the last dimension: keep a sample as [batch, time]')
    return index[..., 0]


@locked
def _take_ticket(storage: SequenceStorage) -> int:
    storage.directory.counters.tickets += 1
    return storage.directory.counters.tickets - 1


@locked
def _reweigh(storage: SequenceStorage, ids: np.ndarray, weights: np.ndarray) -> None:
    if log := storage.sound_log():
        log.reweigh(ids, weights)


def _draw(storage: SequenceStorage, uniforms: np.ndarray, beta: float, transfer: Transfer) -> TensorDictBase:
    """Copy without the lock, unless writers are about to overtake the copy, or turn out to have done so."""
    local, counters = storage.local, storage.directory.counters

    @locked
    def choose(storage: SequenceStorage, margin: float) -> tuple[int, int, Any]:
        """The tail, the oldest id used, and the sample if that is within `margin` of the tail, else a job for it."""
        if (log := storage.sound_log()) is None or log.tree.is_empty():
            raise RuntimeError("Cannot sample from an empty replay: extend it first, or pass wait=True")
        anchors = log.tree.draw(uniforms)
        ids, weights, windows = log.ids_of(anchors), log.tree.leaves[anchors], locate(log, anchors)

        def copy() -> TensorDictBase:
            shape = windows.slots.shape
            importance = ((weights.min() / weights) ** beta).astype(np.float32)
            with transfer.underway():
                leaves = gather(log, windows, transfer, storage.share_frames)
                leaves[INDEX] = transfer.send(ids.repeat(shape[1]).reshape(shape), torch.int64)
                leaves[WEIGHT] = transfer.send(importance.repeat(shape[1]).reshape(shape), torch.float32)
            return nest(leaves, shape, log.groups, device=transfer.device)

        return counters.tail, windows.oldest, copy() if windows.oldest < counters.tail + margin else copy

    local.evicted = local.evicted * 9 // 10
    tail, oldest, chosen = choose(storage, local.evicted)
    if isinstance(chosen, TensorDictBase):
        return chosen
    sample = chosen()
    fence()  # the copy is over before the tail is read; writers move that before they overwrite
    local.evicted = max(local.evicted, counters.tail - tail)
    return sample if counters.tail <= oldest else choose(storage, math.inf)[2]
