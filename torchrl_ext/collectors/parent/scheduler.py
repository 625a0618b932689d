"""Rows from their grant to their delivery. Iterating and running free both go through `begin`, `poll` and `finish`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import monotonic_ns

from torchrl_ext._os import memory_bytes
from torchrl_ext.collectors.output.block import Row
from torchrl_ext.collectors.parent.pool import WorkerPool
from torchrl_ext.collectors.parent.row import RowSlot, RowState
from torchrl_ext.collectors.protocol.messages import RESET_GRACE_NS, Example, WorkerError
from torchrl_ext.collectors.protocol.ring import Span

_RESET_CHECK_S = 0.01


@dataclass(frozen=True)
class BatchRule:
    """A batch is due once `quorum` rows are full, or no row is left that is worth waiting for.

    A row is not waited for once its worker has failed in this batch or, with `wait_reset`, has spent more than
    the grace period on resets. Rows that are waited for must have `min_steps`. A batch is never empty.
    """

    quorum: int
    min_steps: int
    wait_reset: bool

    def is_due(self, slots: Sequence[RowSlot]) -> bool:
        unfilled = [slot for slot in slots if not slot.full()]
        going = [slot for slot in unfilled if slot.filling]
        stalled = [slot.stalled(self.wait_reset) for slot in going]
        for slot, stall in zip(going, stalled):
            if stall or (self.wait_reset and slot.lost_to_resets() > RESET_GRACE_NS):
                slot.stop_awaiting()
        awaited = [slot for slot in going if slot.state is RowState.AWAITED]
        if awaited:
            return len(slots) - len(unfilled) >= self.quorum and (
                not self.min_steps or all(slot.counts().min() >= self.min_steps for slot in awaited)
            )
        # With every worker stalled, the learner may as well train on what there is.
        return len(going) < len(slots) or (all(stalled) and any(slot.frames() for slot in slots))


class _TooLarge(WorkerError, MemoryError):
    pass


class Scheduler:
    """All its state is in the slots, so a wait that was interrupted can be taken up again."""

    def __init__(self, pool: WorkerPool, rule: BatchRule) -> None:
        self.pool, self.slots, self.rule = pool, pool.slots, rule
        self.length = max(slot.hello.length for slot in self.slots)  # of a batch, in steps
        self._layouts_checked = -1
        self.began = 0  # when the latest batch did
        self._held = False  # the batch is complete, and waits in the rings
        self._check_memory()

    def begin(self, slot: RowSlot, random: bool, reset: bool, rows: int = 1) -> None:
        """Have a slot's workers fill `rows` rows as one, with new episodes if `reset`."""
        with self.pool.lock:
            if reset:
                self.pool.abandon_episodes([slot.index])
            slot.open(rows * slot.hello.length, random, self.rule.min_steps)

    def poll(self, timeout: float | None) -> None:
        """Wait for news, and pass the rows on that workers have handed over."""
        self.pool.wait(timeout)
        if len(self.pool.backend.layouts) != self._layouts_checked:
            self._check_memory()
        with self.pool.lock:
            for slot in self.slots:
                slot.update()

    def finish(self, slots: Sequence[RowSlot], halt: bool) -> list[tuple[Row, int]]:
        """Take these slots' rows as they are, each with its number of frames. They last until the next `begin`."""
        if halt:
            cut_short = [slot.active for slot in slots if slot.active and slot.filling and not slot.full()]
            for slot in slots:
                slot.halt()
            self.pool.backend.settle(cut_short)
        with self.pool.lock:
            taken = [slot.take() for slot in slots]
        rows = [self._row(slot, spans, empty) for slot, (spans, _, empty) in zip(slots, taken)]
        return [(row, frames) for row, (_, frames, _) in zip(rows, taken)]

    # A batch: one row from every slot.

    @property
    def has_begun_batch(self) -> bool:
        return self.slots[0].state is not RowState.EMPTY

    def begin_batch(self, random: bool, reset: bool) -> None:
        self.began = monotonic_ns()
        for slot in self.slots:
            self.begin(slot, random, reset)

    def _wait_until_due(self) -> None:
        slots = self.slots
        while not self._held and not (self.rule.is_due(slots) and all(map(self._can_show, slots))):
            self.poll(_RESET_CHECK_S if self.rule.wait_reset or not all(slot.active for slot in slots) else None)

    def hold_batch(self) -> None:
        """Wait until it is due, and stop the workers. `finish_batch` then takes it at once."""
        self._wait_until_due()
        for slot in self.slots:
            slot.halt()
        self._held = True

    def drop_batch(self) -> None:
        """Forget one that is held."""
        for slot in self.slots:
            slot.take(counts=False)
        self._held = False

    def finish_batch(self) -> list[Row]:
        """Wait until it is due."""
        slots = self.slots
        self._wait_until_due()
        finished, self._held = self.finish(slots, halt=True), False
        for slot, (_, frames) in zip(slots, finished):
            slot.tally.bubble_frames += self.length * slot.envs - frames
        return [row for row, _ in finished]

    def _check_memory(self) -> None:
        """First for the envs' keys alone, and again when the policy's are known."""
        self._layouts_checked, rows = len(self.pool.backend.layouts), []
        for slot in self.slots:
            layout = next((handle.ring.layout for handle in slot.handles if handle.ring), slot.hello.env_layout)
            rows.append(layout.record_bytes * slot.envs * slot.hello.length)
        needed = sum(size * (1 + len(slot.handles)) for size, slot in zip(rows, self.slots))
        if needed > (memory := memory_bytes()):
            self.pool.failed = True
            raise _TooLarge(
                f"a batch needs {sum(rows):,} bytes, and {needed:,} with the workers' rows, "
                f"but there are only {memory:,}; lower frames_per_batch"
            )

    # What an empty row shows.

    def _row(self, slot: RowSlot, spans: list[Span], needs_filler: bool) -> Row:
        index, shape = slot.index, slot.hello.shape
        if slot.latest:
            return Row(index, slot.latest.ring.layout, shape, spans, slot.latest.last() if needs_filler else None)
        # No step yet: repeat the worker's first observation, or else a step of a worker with a like env.
        example = self._example(slot)
        twin = next((other.latest for other in self._twins(slot) if other.latest), None)
        if twin and not (example and example.layout == twin.ring.layout):
            return Row(index, twin.ring.layout, shape, [], twin.last())
        if example:
            return Row(index, example.layout, shape, [], example.arrays)
        return Row(index, slot.hello.env_layout, shape)

    def _example(self, slot: RowSlot) -> Example | None:
        examples = [*(handle.example for handle in slot.handles), slot.example]
        return next(filter(None, examples), None)

    def _twins(self, slot: RowSlot) -> Iterator[RowSlot]:
        like = slot.hello.shape, slot.hello.env_layout
        return (other for other in self.slots if (other.hello.shape, other.hello.env_layout) == like)

    def _can_show(self, slot: RowSlot) -> bool:
        """Whether the keys of this slot's row are known."""
        if slot.latest or slot.frames() or self._example(slot):
            return True
        return any(other.latest or other.frames() for other in self._twins(slot))
