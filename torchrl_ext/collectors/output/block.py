"""Rows of steps as arrays, and the padding that the batch convention asks for."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from tensordict import TensorDict

from torchrl_ext.batch import (
    CUT,
    DONE,
    ENV_ROW,
    MASK,
    SHIFTED_VALID,
    TRAJ_IDS,
    TRUNCATED,
    WORKER_ID,
    Arrays,
    Key,
    allow_cuts,
    cut_rows,
    is_done,
    make_bubbles,
    nest,
    valid_for_estimators,
)
from torchrl_ext.collectors.output.recycler import Recycler
from torchrl_ext.collectors.protocol.record import Layout, to_leaf, with_classes
from torchrl_ext.collectors.protocol.ring import Span


@dataclass
class Row:
    """What one worker gives to a batch. `filler` is the step that its envs repeat if they have none."""

    worker: int
    layout: Layout
    shape: tuple[int, ...]
    spans: list[Span] = field(default_factory=list)
    filler: Span | Arrays | None = None


@dataclass(frozen=True)
class Block:
    """Arrays of shape `[rows, time, ...]`, of which each row's first `counts` steps are real."""

    layout: Layout
    shape: tuple[int, ...]  # the batch dimensions that the rows stand for
    arrays: Arrays
    counts: np.ndarray

    @property
    def length(self) -> int:
        return self.arrays[MASK].shape[1]

    @property
    def envs_per_worker(self) -> int:
        workers = self.arrays[WORKER_ID][:, 0]
        return int(np.count_nonzero(workers == workers[0]))

    def name_envs(self) -> Block:
        """Number each worker's rows, before they are joined or split."""
        if ENV_ROW not in self.arrays:
            rows = np.arange(len(self.counts)) % self.envs_per_worker
            self.arrays[ENV_ROW] = rows[:, None].repeat(self.length, 1)
        return self

    def _ready_to_cut(self) -> Arrays:
        if TRUNCATED not in self.arrays:
            self.arrays[TRUNCATED] = np.zeros_like(self.arrays[DONE])
        return self.arrays

    def cut(self, rows: np.ndarray, columns: np.ndarray, lives: bool = True) -> None:
        cut_rows(self._ready_to_cut(), (rows, columns), lives)

    def cut_ends(self, lives: bool = True) -> Block:
        """Cut every row at its last real step."""
        rows = self.counts.nonzero()[0]
        self.cut(rows, self.counts[rows] - 1, lives)
        return self

    def pad(self) -> Block:
        """Turn what follows each row's real steps into a bubble, and mark the batch as one that can have them."""
        arrays, real = self._ready_to_cut(), self.arrays[MASK].copy()
        rows, columns = np.nonzero(~real)
        if len(rows):
            last = np.maximum(self.counts[rows] - 1, 0)
            for array in arrays.values():
                array[rows, columns] = array[rows, last]
            make_bubbles(arrays, real, self.layout.rewards)
        arrays[SHIFTED_VALID] = valid_for_estimators(arrays, real)
        return self

    def real(self, chosen: np.ndarray | None = None) -> Block:
        """The real steps, or the `chosen` ones, as one row."""
        mask = self.arrays[MASK] if chosen is None else chosen
        if mask.all():
            arrays = {key: a.reshape(1, mask.size, *a.shape[2:]) for key, a in self.arrays.items()}
        else:
            arrays = {key: array[mask][None] for key, array in self.arrays.items()}
        return Block(self.layout, (), arrays, np.array([np.count_nonzero(mask)]))

    def regroup(self, counts: np.ndarray, order: np.ndarray | None = None) -> Block:
        """Deal the steps of a single row, taken in `order`, to rows of `counts` steps. Still to be padded."""
        columns = np.arange(counts.max())
        index = np.minimum((counts.cumsum() - counts)[:, None] + columns, self.length - 1)
        arrays = {key: a[0][index if order is None else order[index]] for key, a in self.arrays.items()}
        arrays[MASK] = columns < counts[:, None]
        return replace(self, shape=(len(counts),), arrays=arrays, counts=counts)

    def tensordict(self) -> TensorDict:
        shape, unusual = (*self.shape, self.length), self.layout.unusual_dtypes
        leaves = {}
        for key, array in self.arrays.items():
            array = array.reshape(shape + array.shape[2:]) if self.shape else array[0]
            leaves[key] = to_leaf(array, unusual[key]) if key in unusual else torch.from_numpy(array)
        return with_classes(nest(leaves, shape, dict(self.layout.groups)), self.layout.classes)


def gather(
    rows: Sequence[Row],
    length: int,
    stacked: bool,
    memory: Recycler,
    end_flags: Collection[Key] = (),
    compact: bool = False,
) -> Block:
    """Copy rows of one layout out of their rings. The result has a leading worker dimension if `stacked`.

    Cuts will set the `end_flags` too. With `compact`, the next observations are left out.
    """
    layout, sizes = rows[0].layout, [math.prod(row.shape) for row in rows]
    total = sum(sizes)
    arrays = {
        f.key: memory.empty(f.key, (total, length, *f.shape), f.numpy_dtype)
        for f in layout.delivered
        if not (compact and f.key in layout.repeated)
    }
    counts, workers, first = np.zeros(total, np.int64), np.empty((total, length), np.int64), 0
    for row, size in zip(rows, sizes):
        own, workers[first : first + size] = counts[first : first + size], row.worker
        if isinstance(row.filler, Span):
            row.filler.copy_to(arrays, first, own)
        elif row.filler:
            for key, array in arrays.items():
                array[first : first + size, 0] = row.filler[key]
        for span in row.spans:
            span.copy_to(arrays, first, own)
            own += span.stop - span.start
        first += size
    arrays[MASK] = mask = np.arange(length) < counts[:, None]
    arrays[CUT] = np.zeros((total, length), bool)
    arrays[WORKER_ID] = workers
    allow_cuts(arrays, end_flags)
    block = Block(layout, (len(rows), *rows[0].shape) if stacked else rows[0].shape, arrays, counts)
    if length > 1:  # An episode that was abandoned (a restart, new envs) must not seem to run on into the next one.
        ids = arrays[TRAJ_IDS]
        abandoned = (ids[:, 1:] != ids[:, :-1]) & mask[:, 1:] & ~is_done(arrays[DONE], 2)[:, :-1]
        if abandoned.any():
            block.cut(*abandoned.nonzero())
    return block


def join(blocks: Sequence[Block]) -> Block:
    """Single rows, end to end."""
    if len(blocks) == 1:
        return blocks[0]
    if any(block.layout != blocks[0].layout for block in blocks):
        raise ValueError("cat_results, split_trajs and trajs_per_batch need workers with the same keys and shapes")
    arrays = {key: np.concatenate([block.arrays[key] for block in blocks], 1) for key in blocks[0].arrays}
    return replace(blocks[0], arrays=arrays, counts=np.array([sum(block.length for block in blocks)]))
