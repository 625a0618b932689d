"""Which replica acts for each worker."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import torch

from torchrl_ext.collectors.inference.noise import Generators
from torchrl_ext.collectors.inference.replica import Replica, Sharing, first_alike
from torchrl_ext.collectors.protocol.control import ControlBlock, Offer
from torchrl_ext.collectors.protocol.messages import PolicySource
from torchrl_ext.collectors.protocol.weights import WeightStore

_OFFERING_S = 0.002  # the parent offers one update to its workers in turn


@dataclass(eq=False)
class Seat:
    """One worker's policy, which outlasts the worker's restarts."""

    replica: Replica
    history: bytes = b""  # a digest of the calls that have changed it
    control: ControlBlock | None = None
    offer: Offer | None = None  # the weights that it has, while its worker's control block holds them
    loaded: Offer | None = None  # its latest weights, also after a restart

    @property
    def version(self) -> int:
        return self.offer.version if self.offer else 0

    def has_news(self) -> bool:
        return self.control is not None and self.control.offered != self.offer and self.control.offered.region >= 0


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


class Seats:
    """Workers share a replica if their policies have one origin, one history and one snapshot of weights.

    This process claims the weights that workers are offered, in their place and for all at once, so an update to all
    is loaded once and in place.
    """

    def __init__(self, sources: Mapping[int, PolicySource], store: WeightStore) -> None:
        self._store = store
        replicas = {source: Replica.of(source) for source in dict.fromkeys(sources.values())}
        self.by_serial = {serial: Seat(replicas[source]) for serial, source in sources.items()}
        self.generators = Generators()  # once the policies have made theirs
        self._alike: tuple[dict[Replica, Replica], dict[Replica, Replica]] | None = None  # as wholes; in their heads

    def replicas(self) -> list[Replica]:
        return list(dict.fromkeys(seat.replica for seat in self.by_serial.values()))

    def acting(self, seat: Seat) -> tuple[Replica, Replica]:
        """The replicas that act for a seat, as a whole and with their head. Any that is the same as its own will do."""
        if not seat.replica.origin.calls:  # it may turn out to remember
            return seat.replica, seat.replica
        if self._alike is None:
            present = dict.fromkeys(own.replica for own in self.by_serial.values() if own.control)
            replicas = [own for own in present if own.origin.sharing is not Sharing.NOTHING]
            wholes = first_alike({own: own.own.policy for own in replicas if not own.origin.remembers})
            heads = {own: own.stages()[0] for own in replicas if wholes.get(own, own) is own}
            self._alike = wholes, first_alike({own: head for own, head in heads.items() if head})
        whole = self._alike[0].get(seat.replica, seat.replica)
        return whole, self._alike[1].get(whole, whole)

    def attend(self, seat: Seat, control: ControlBlock | None) -> None:
        """Its worker has come or gone. The parent reuses the regions of one that has gone."""
        seat.control, seat.offer, self._alike = control, None, None

    def take_weights(self) -> None:
        seats = self.by_serial.values()
        if not any(seat.has_news() for seat in seats):
            return
        if len({seat.control.offered.region for seat in seats if seat.control}) > len(self.replicas()):
            time.sleep(_OFFERING_S)
        claims = {seat: seat.control.claim_weights() for seat in seats if seat.control and seat.has_news()}
        for seat in seats:
            if seat.control and seat.control.closing:
                self.attend(seat, None)
                claims.pop(seat, None)
        self.load(claims)
        for seat in claims:
            assert seat.control
            seat.control.use_claimed_weights()

    def load(self, claims: Mapping[Seat, Offer]) -> None:
        seats = self.by_serial.values()
        current = {(seat.replica, seat.offer.region) for seat in seats if seat.offer and seat not in claims}
        updated = [seat for seat, offer in claims.items() if offer != seat.loaded]
        for seat, offer in claims.items():
            seat.offer = seat.loaded = offer
        self.regroup()
        uploaded: dict[Hashable, Any] | None = {} if len(self.replicas()) > 1 else None
        for replica, region in {(seat.replica, offer.region) for seat, offer in claims.items()} - current:
            replica.load(self._store.read(region), uploaded, again=all(own.replica is not replica for own in updated))

    def change(self, seats: list[Seat], calls: list[bytes], apply: Callable[[Replica, bytes], Any]) -> list[Any]:
        """Apply a pickled call to each seat's policy, once for those that share both. Returns each seat's result."""
        for seat, call in zip(seats, calls):
            seat.history = sha256(seat.history + call).digest()
        self.regroup(apart=seats)
        found = {}
        for first, *others in grouped(seats, lambda seat: seat.replica):
            replica, call, generators = first.replica, calls[seats.index(first)], self._generator_states()
            unused = replica.freeze() if others else None
            try:
                found.update(dict.fromkeys([first, *others], replica.call(apply, call)))
                if self._generator_states() != generators:  # as `reset_noise` does: each worker gets a draw of its own
                    for seat in [first, *others]:
                        seat.history = os.urandom(16)
                        if unused and seat is not first:
                            seat.replica = unused()
                            found[seat] = seat.replica.call(apply, call)
            finally:
                for seat in [first, *others]:
                    seat.replica.called = True
        self.regroup()
        return [found[seat] for seat in seats]

    def _generator_states(self) -> Any:
        states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
        return [own.numpy().tobytes() for own in states], self.generators.state()

    def regroup(self, apart: Iterable[Seat] = ()) -> None:
        """Copy replicas whose seats have come to differ, and drop those that have become the same as an older one."""
        apart, seats = set(apart), self.by_serial.values()
        # Snapshots of `policy` are whole, so a seat whose worker is away can go along with the others meanwhile.
        along = {seat.replica: seat.offer.region for seat in seats if seat.offer and not seat.replica.origin.rebuild}

        def likeness(seat: Seat) -> Hashable:
            origin = seat.replica.origin
            weights = seat.offer.region if seat.offer else along.get(seat.replica, seat.replica)
            return seat if origin.remembers else (origin, seat.history, weights, seat in apart)

        taken = set()
        for group in sorted(grouped(seats, likeness), key=len, reverse=True):
            known = sorted({seat.replica for seat in group}, key=lambda replica: replica.age)
            replica = next((own for own in known if own not in taken), None) or known[0].freeze()()
            taken.add(replica)
            for seat in group:
                seat.replica = replica
        self._alike = None
