"""Where Arm could reorder two accesses that the protocol needs in order, a fence is between them."""

import numpy as np
import pytest

from torchrl_ext.collectors.protocol import control
from torchrl_ext.collectors.protocol.control import ControlBlock, Mode, Offer

WORDS = [
    "NEWS",
    "RANDOM",
    "NOTIFY_AT",
    "MODE",
    "OFFERED",
    "HANDOVERS_SEEN",
    "PHASE",
    "HANDOVERS",
    "CLAIMED",
    "IN_USE",
    "PRODUCED",
    "REQUESTS_SENT",
]
NAMES = {getattr(control, f"_{name}"): name.lower() for name in WORDS}


class Logged:
    def __init__(self, memory, log, name=None):
        self.memory, self.log, self.name = memory, log, name

    def _note(self, access, at=None):
        self.log.append(f"{access} {self.name or NAMES.get(at)}")
        return self.memory

    def __getitem__(self, at):
        return self._note("read", at)[at]

    def __setitem__(self, at, value):
        self._note("write", at)[at] = value

    def __mul__(self, factor):
        return self._note("read") * factor

    def copy(self):
        return self._note("read").copy()


ONE = np.ones(1, np.int64)
# "before" and "after" are what the caller does around the call, such as storing a step or copying it out.
ORDERS = [
    (lambda own: own.publish(1), "before", "write produced"),
    (lambda own: own.publish(ONE), "before", "write produced"),
    (ControlBlock.produced, "read produced", "after"),
    (lambda own: own.hand_over(True), "before", "write handovers"),
    (ControlBlock.has_handed_over, "read handovers", "after"),
    (lambda own: own.grant(ONE, True, 1), "write random", "write limit"),
    (lambda own: own.grant(ONE, True, 1), "write limit", "write news"),
    (ControlBlock.accept_handover, "write limit", "write handovers_seen"),
    (ControlBlock.announce_request, "write requests_sent", "write news"),
    (ControlBlock.read_orders, "read news", "read handovers_seen"),
    (ControlBlock.read_orders, "read handovers_seen", "read limit"),
    (ControlBlock.read_orders, "read limit", "read random"),
    (lambda own: own.offer_weights(Offer(0, 1)), "before", "write offered"),
    (lambda own: own.offer_weights(Offer(0, 1)) or own.regions_held(), "write offered", "read claimed"),
    (ControlBlock.regions_held, "read claimed", "read in_use"),
    (ControlBlock.claim_weights, "write claimed", "read offered"),
    (ControlBlock.claim_weights, "read offered", "after"),
    (ControlBlock.use_claimed_weights, "before", "write in_use"),
    (lambda own: own.activate(Mode.PAUSED) and own.is_writing(), "write mode", "read phase"),
    (ControlBlock.begin_write, "write phase", "read mode"),
    (lambda own: own.end_write(ONE), "before", "write phase"),
]


@pytest.mark.parametrize(("call", "first", "then"), ORDERS, ids=[f"{first}, {then}" for _, first, then in ORDERS])
def test_order(call, first, then, monkeypatch):
    block, log = ControlBlock(), ["before"]
    block.offer_weights(Offer(3, 0))
    monkeypatch.setattr(control, "fence", lambda: log.append("fence"))
    block._words = Logged(block._words, log)
    block._limit, block._produced = Logged(block._limit, log, "limit"), Logged(block._produced, log, "produced")
    call(block)
    log.append("after")
    start = len(log) - log[::-1].index(first)
    assert "fence" in log[start : log.index(then, start)], log
