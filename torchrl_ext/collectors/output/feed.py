"""Write steps to one replay buffer or to several shards, never a bubble among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from torchrl_ext.batch import CUT, ENV_ROW, EPISODE_STEP, MASK, RAISED, TRAJ_IDS, WORKER_ID, SequenceSink
from torchrl_ext.collectors.output.block import Block

Extend = Callable[[Any, TensorDictBase], Any]  # takes a shard and its steps


def extend_now(shard: Any, data: TensorDictBase) -> None:
    shard.extend(data)


class Feed:
    """Each writing process has its own copy, and deals its episodes to the shards in turn."""

    def __init__(self, shards: Sequence[Any], max_segment_length: int | None) -> None:
        self.shards, self.max_segment_length = shards, max_segment_length
        self.live = all(isinstance(shard, SequenceSink) for shard in shards)  # any process can write
        dims = [getattr(getattr(shard, "storage", None), "ndim", 1) for shard in shards]
        self.keeps_rows = not self.live and max(dims, default=1) > 1  # a stock storage of `[envs, time]`
        self.in_order = False  # each write goes on where the one before has stopped
        self.next_shard = 0  # counts the episodes dealt; the shard is this modulo their number
        self._dealt: dict[Any, tuple[Any, int]] = {}  # env -> its latest trajectory, and `next_shard` when that began

    def write(
        self,
        block: Block,
        finish: Callable[[TensorDictBase], TensorDictBase] | None = None,
        extend: Extend = extend_now,
    ) -> None:
        """Write the real steps. `finish` is applied to each tensordict first."""
        if not block.counts.any():
            return
        if self.keeps_rows:
            data = replace(block, shape=(len(block.counts),)).tensordict()
            extend(self.shards[0], finish(data) if finish else data)
            return
        if self.live:
            block.name_envs()
        else:
            block.arrays.pop(ENV_ROW, None)
        if self.max_segment_length:
            self._end_segments(block)
        if len(self.shards) == 1 and self.live and not finish and block.arrays[MASK].all():
            extend(self.shards[0], block.tensordict())
            return
        if not self.in_order:
            block.cut_ends()
        shard = self._deal(block) if len(self.shards) > 1 else None
        parts = [block.real(None if shard is None else shard == i) for i in range(len(self.shards))]
        for buffer, part in zip(self.shards, parts):
            if part.length:
                extend(buffer, finish(part.tensordict()) if finish else part.tensordict())

    def _end_segments(self, block: Block) -> None:
        """A truncation that, unlike a cut, the replay keeps."""
        at = np.nonzero(block.arrays[MASK] & ((block.arrays[EPISODE_STEP] + 1) % self.max_segment_length == 0))
        block.cut(at[0], at[1], lives=False)
        for key, array in block.arrays.items():
            if key == CUT or key[:2] == RAISED:
                array[at] = False

    def _deal(self, block: Block) -> np.ndarray:
        """The shard of each step; -1 in bubbles."""
        arrays, envs = block.arrays, block.envs_per_worker
        segment, position = np.divmod(arrays[EPISODE_STEP], self.max_segment_length or 1 << 62)
        begins = position == 0
        begins[:, 0] = True
        shard = np.full(begins.shape, -1)
        for row, column in np.argwhere(begins & arrays[MASK]).tolist():
            env, trajectory = (arrays[WORKER_ID][row, 0], row % envs), arrays[TRAJ_IDS][row, column]
            if self._dealt.get(env, (None, 0))[0] != trajectory:
                self._dealt[env] = trajectory, self.next_shard
                self.next_shard += 1
            shard[row, column : block.counts[row]] = (self._dealt[env][1] + segment[row, column]) % len(self.shards)
        return shard

    def check_reaches_min_size(self, frames: float) -> None:
        """Refuse to hold a throttled learner to a `min_size` that these frames cannot reach."""
        shards = [shard for shard in self.shards if self.live and shard.samples_per_insert]
        missing = sum(max(shard.min_size - shard.write_count, 0) for shard in shards)
        if frames < missing:
            raise ValueError(f"total_frames leaves {frames} frames to write, but min_size needs {missing} more")

    def wait_to_write(self, timeout: float) -> bool:
        """One hungry shard is enough: learners that step together would otherwise wait for each other forever."""
        if not self.live or any(shard.wait_to_write(0) for shard in self.shards):
            return True
        return timeout > 0 and any(shard.wait_to_write(timeout / len(self.shards)) for shard in self.shards)

    def writing(self, chunk_steps: int) -> AbstractContextManager[None]:
        return self._in_every_shard(lambda shard: shard.writing(chunk_steps))

    def pausing(self) -> AbstractContextManager[None]:
        return self._in_every_shard(lambda shard: shard.pausing())

    @contextmanager
    def _in_every_shard(self, context: Callable[[SequenceSink], AbstractContextManager[Any]]) -> Iterator[None]:
        with ExitStack() as stack:
            if self.live:
                for shard in self.shards:
                    stack.enter_context(context(shard))
            yield
