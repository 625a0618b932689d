"""When a batch is due."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchrl_ext.collectors.parent.row import RowSlot
from torchrl_ext.collectors.protocol.messages import RESET_GRACE_NS


@dataclass(frozen=True)
class BatchRule:
    """A batch is due once `quorum` rows are full, or no row is left that is worth waiting for.

    A row is not waited for once its worker has failed in this batch or, with `wait_reset`, has spent more than
    the grace period on resets. Rows that are waited for must have `min_steps`. A batch is never empty.
    """

    quorum: int
    min_steps: int
    wait_reset: bool

    def __call__(self, slots: Sequence[RowSlot]) -> bool:
        unfilled = [slot for slot in slots if not slot.full()]
        going = [slot for slot in unfilled if not slot.closed]
        stalled = [slot.stalled(self.wait_reset) for slot in going]
        for slot, stall in zip(going, stalled):
            slot.not_awaited |= stall or (self.wait_reset and slot.lost_to_resets() > RESET_GRACE_NS)
        awaited = [slot for slot in going if not slot.not_awaited]
        if awaited:
            return len(slots) - len(unfilled) >= self.quorum and (
                not self.min_steps or all(slot.counts().min() >= self.min_steps for slot in awaited)
            )
        # With every worker stalled, the learner may as well train on what there is.
        return len(going) < len(slots) or (all(stalled) and any(slot.frames() for slot in slots))
