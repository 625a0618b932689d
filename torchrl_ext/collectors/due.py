"""When a batch is due."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchrl_ext.collectors.job import RESET_GRACE_NS
from torchrl_ext.collectors.seat import Seat


@dataclass(frozen=True)
class Due:
    """A batch is due once `quorum` rows are full, or no row is left that is worth waiting for.

    A row is not waited for once its worker has failed in this batch or, with `wait_reset`, has spent more than
    the grace period on resets. Rows that are waited for must have `min_steps`. A batch is never empty.
    """

    quorum: int
    min_steps: int
    wait_reset: bool

    def __call__(self, seats: Sequence[Seat]) -> bool:
        unfilled = [seat for seat in seats if not seat.full()]
        going = [seat for seat in unfilled if not seat.closed]
        stalled = [seat.stalled(self.wait_reset) for seat in going]
        for seat, stall in zip(going, stalled):
            seat.excused |= stall or (self.wait_reset and seat.lost_to_resets() > RESET_GRACE_NS)
        awaited = [seat for seat in going if not seat.excused]
        if awaited:
            return len(seats) - len(unfilled) >= self.quorum and (
                not self.min_steps or all(seat.counts().min() >= self.min_steps for seat in awaited)
            )
        # With every worker stalled, the learner may as well train on what there is.
        return len(going) < len(seats) or (all(stalled) and any(seat.frames() for seat in seats))
