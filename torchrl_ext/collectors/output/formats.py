"""From the workers' rows to what the caller asked for: a stack, a join, or whole trajectories."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from torchrl_ext.batch import CUT, DONE, EPISODE_STEP, MASK, TRAJ_IDS, Key, is_done
from torchrl_ext.collectors.output.block import Block, Row, gather, join
from torchrl_ext.collectors.output.feed import Extend, Feed, extend_now
from torchrl_ext.collectors.output.recycler import Recycler


@dataclass(frozen=True)
class Format:
    worker_dim: bool = True
    cat_results: int | None = None
    split_trajs: bool = False
    set_truncated: bool = False
    compact_obs: bool = False
    trajs_per_batch: int | None = None
    traj_format: str = "padded"
    whole_episodes: bool = False  # only finished episodes are delivered
    postproc: Callable[[TensorDictBase], TensorDictBase] | None = None
    post_collect_hook: Callable[[TensorDictBase], Any] | None = None
    device: torch.device | None = None

    @property
    def stacked(self) -> bool:
        return self.cat_results is None and not self.split_trajs and not self.trajs_per_batch


class Formatter:
    """Makes batches. It holds unfinished episodes if only whole ones are wanted."""

    def __init__(self, format: Format, length: int, bubbles: bool, end_flags: Collection[Key]) -> None:
        self.format, self.length, self.bubbles, self.end_flags = format, length, bubbles, end_flags
        self._open: dict[tuple[int, int], list[Block]] = {}
        self._whole: list[Block] = []
        self.memory = Recycler()
        self.policy_device: torch.device | None = None  # where its outputs go, if the batch has no device
        self._outputs: tuple[Key, ...] = ()

    def release(self) -> None:
        self.memory = Recycler()
        self.drop_episodes()

    def drop_episodes(self, workers: Collection[int] | None = None) -> None:
        """The whole ones that wait, and the unfinished ones of these workers, or of all."""
        self._open = {place: own for place, own in self._open.items() if workers and place[0] not in workers}
        self._whole.clear()

    def pending_frames(self) -> int:
        """In the unfinished episodes that are held back."""
        return sum(part.length for parts in list(self._open.values()) for part in parts)

    def blocks(self, rows: Sequence[Row]) -> list[Block]:
        """One block for all the rows if they are alike, else one for each."""
        self._outputs = rows[0].layout.outputs
        options = self.memory, self.end_flags, self.format.compact_obs
        if all(
            (row.layout is rows[0].layout or row.layout == rows[0].layout) and row.shape == rows[0].shape
            for row in rows
        ):
            blocks = [gather(rows, self.length, self.format.worker_dim, *options)]
        else:
            blocks = [gather([row], self.length, False, *options) for row in rows]
        for block in blocks if self.format.set_truncated else ():
            block.cut_ends(lives=False)
        return blocks

    def batches(self, rows: Sequence[Row]) -> list[Callable[[], TensorDictBase]]:
        """A function that makes each batch. If one is interrupted, it can be called again until the rings move on."""
        if size := self.format.trajs_per_batch:
            return [partial(self._trajectories, episodes) for episodes in self.episodes(rows, size)]
        return [partial(self._batch, rows)]

    def stack(self, rows: Sequence[Row]) -> TensorDictBase:
        parts = [(block.pad() if self.bubbles else block).tensordict() for block in self.blocks(rows)]
        return parts[0] if len(parts) == 1 else LazyStackedTensorDict(*parts, stack_dim=0)

    def _batch(self, rows: Sequence[Row]) -> TensorDictBase:
        if self.format.stacked:
            return self.finish(self.stack(rows))
        if self.format.split_trajs:
            steps = join([block.name_envs().real() for block in self.blocks(rows)])
            return self.finish(steps.regroup(np.diff(_bounds(steps.arrays[TRAJ_IDS][0]))).pad().tensordict())
        return self.finish(self._concatenated(rows).tensordict())

    def write(self, feed: Feed, rows: Sequence[Row], extend: Extend = extend_now) -> None:
        format = self.format
        finish = self.finish if format.postproc or format.post_collect_hook else None
        if not format.whole_episodes:
            for block in self.blocks(rows):
                feed.write(block, finish, extend)
            return
        for episodes in self.episodes(rows, None):
            for block in episodes if len(feed.shards) > 1 else [join(episodes)]:
                feed.write(block, finish, extend)

    def finish(self, batch: TensorDictBase) -> TensorDictBase:
        format = self.format
        if format.device is not None:
            batch = batch.to(format.device)
        elif self.policy_device is not None:
            for key in self._outputs:
                if key in batch.keys(True):
                    batch.set(key, batch.get(key).to(self.policy_device))
        batch = batch if format.postproc is None else format.postproc(batch)
        if format.post_collect_hook:
            format.post_collect_hook(batch)
        return batch

    def _concatenated(self, rows: Sequence[Row]) -> Block:
        blocks, shape = self.blocks(rows), rows[0].shape
        if shape and self.format.cat_results == 0:  # along the envs: time is not joined
            if len(blocks) > 1:
                raise ValueError("cat_results=0 needs workers with the same keys and shapes")
            block = blocks[0].pad() if self.bubbles else blocks[0]
            return replace(block, shape=(len(rows) * shape[0], *shape[1:]))
        steps, envs = join([(b.cut_ends() if self.bubbles else b).real() for b in blocks]), math.prod(shape)
        if envs > 1:
            counts = np.concatenate([block.counts for block in blocks])
            env = np.repeat(np.arange(len(counts)) % envs, counts)
            steps = steps.regroup(np.bincount(env, minlength=envs), np.argsort(env, kind="stable"))
        return replace(steps.pad() if self.bubbles else steps, shape=shape)

    def episodes(self, rows: Sequence[Row], size: int | None) -> list[list[Block]]:
        """The episodes that are now whole, in groups of `size`, or all in one. Abandoned ones are dropped.

        As in TorchRL they come in the order in which they began, so that the first few favour no env and no length.
        """
        ended: list[tuple[int, Block]] = []
        for row in rows:
            block = self.blocks([row])[0].name_envs()
            for env, count in enumerate(block.counts):
                ids = block.arrays[TRAJ_IDS][env, :count]
                bounds = _bounds(ids)
                for start, stop in pairwise(bounds) if count else ():
                    arrays = {key: array[env : env + 1, start:stop] for key, array in block.arrays.items()}
                    parts = self._open.pop((row.worker, env), [])
                    parts = parts if parts and parts[0].arrays[TRAJ_IDS][0, 0] == ids[start] else []
                    parts.append(Block(block.layout, (), arrays, np.array([stop - start])))
                    if not is_done(arrays[DONE][0])[-1]:
                        self._open[row.worker, env] = parts
                    elif stop == count or not arrays[CUT][0, -1]:  # a cut at the row's end is `set_truncated`'s
                        episode = join(parts)
                        if self.format.set_truncated or not episode.arrays[EPISODE_STEP][0, 0]:
                            ended.append((stop - episode.length, episode))
        self._whole += [episode for _, episode in sorted(ended, key=lambda pair: pair[0])]
        size = size or max(len(self._whole), 1)
        ready = len(self._whole) // size * size
        whole, self._whole = self._whole[:ready], self._whole[ready:]
        return [whole[i : i + size] for i in range(0, ready, size)]

    def _trajectories(self, episodes: list[Block]) -> TensorDictBase:
        steps = join(episodes)
        if self.format.traj_format == "cat":
            return self.finish(steps.tensordict().exclude(MASK).contiguous())  # to stock, a mask means padded
        lengths = np.array([episode.arrays[MASK].size for episode in episodes])
        return self.finish(steps.regroup(lengths).pad().tensordict())


def _bounds(ids: np.ndarray) -> np.ndarray:
    """Where each run of equal ids starts, and then their number."""
    return np.concatenate([[0], np.flatnonzero(ids[1:] != ids[:-1]) + 1, [len(ids)]])
