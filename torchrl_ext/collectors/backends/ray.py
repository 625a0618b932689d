"""Workers as Ray actors, which share no memory or files with the parent.

The parent keeps a copy of each worker's control block and ring. It sends the control words when they change, and the
actor streams back the status words that have changed and the new steps.
"""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from time import monotonic, monotonic_ns
from typing import Any

import ray
from ray.util.client import ray as ray_client
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from torchrl_ext.batch import to_numpy, to_torch
from torchrl_ext.collectors.backends.ray_actor import Actor, Report
from torchrl_ext.collectors.protocol.channel import Backend, WorkerHandle
from torchrl_ext.collectors.protocol.control import Phase
from torchrl_ext.collectors.protocol.messages import Failure, WorkerSpec
from torchrl_ext.collectors.protocol.pickling import dumps_for
from torchrl_ext.collectors.protocol.weights import Weights

_SETTLE_S = 0.1  # the longest that a preempted batch waits for the steps still on their way
_BUSY_GRACE_S = 0.5  # before a step or reset in progress is interrupted at shutdown
_TRANSIT_S = 0.03  # allowed for a report's journey
_PING_AFTER_S = 0.2
_OVERDUE_S = 1.0
_OUR_OPTIONS = {"max_concurrency": 4, "max_restarts": 0, "max_task_retries": 0, "lifetime": None}


class RayBackend(Backend):
    def __init__(self, options: Sequence[Mapping[str, Any]], copies: int) -> None:
        if not ray.is_initialized():
            raise RuntimeError('backend="ray" uses the cluster that you are connected to; call ray.init() first')
        if ray_client.is_connected():
            raise RuntimeError('backend="ray" cannot work through a ray:// address; run the script on a cluster node')
        _check_options(options, copies)
        super().__init__()
        self.options, self.actor_class, self._connection = options, ray.remote(Actor), _connection()
        self.weights: dict[int, Any] = {}
        self.lock = threading.RLock()  # a free run's thread and the learner's both send control words
        self._looked = monotonic()

    def check_connection(self) -> None:
        """Without one, Ray's functions would start a new cluster."""
        if _connection() != self._connection:
            raise RuntimeError("the collector's actors ended with ray.shutdown(); make a new collector")

    def start(self, spec: WorkerSpec) -> WorkerHandle:
        return RayHandle(spec, self)

    def wait(self, handles: Sequence[RayHandle], timeout: float) -> None:
        self.check_connection()
        away = min(monotonic() - self._looked, _PING_AFTER_S / 2)  # reports may be waiting to be fetched
        began, streams = monotonic(), {handle.reports: handle for handle in handles if not handle.failure}
        ready = list(streams) if ray.wait(list(streams), timeout=timeout)[0] else []
        for handle in handles:
            handle.silence += away + monotonic() - began
        while ready and (ready := ray.wait(ready, num_returns=len(ready), timeout=0)[0]):
            for stream in ready:
                streams[stream].absorb()
            ready = [stream for stream in ready if not streams[stream].failure]
        for handle in streams.values():
            handle.watch()
        self._looked = monotonic()

    def settle(self, handles: Sequence[RayHandle]) -> None:
        answering = [handle for handle in handles if not handle.pinged or monotonic() - handle.pinged_since < _SETTLE_S]
        for handle in handles:
            handle.wake(ping=True)
        deadline = monotonic() + _SETTLE_S
        while (left := deadline - monotonic()) > 0:
            answering = [handle for handle in answering if handle.pinged and not handle.failure]
            if not answering:
                return
            self.wait(answering, left)

    def stop(self, handles: Sequence[RayHandle], timeout: float) -> None:
        if _connection() != self._connection:
            return
        try:
            for handle in handles:
                handle.ask_to_close()
            # One that raised is closing its envs already; one that is lost or hangs cannot.
            left = _unfinished([handle for handle in handles if handle.hello and not handle.failure], _BUSY_GRACE_S)
            self.wait(left, 0)
            raised = [handle for handle in handles if handle.failure and handle.failure.traceback]
            _unfinished(list({*raised, *(handle for handle in left if handle.control.phase is Phase.CLOSE)}), timeout)
        finally:
            for handle in handles:
                ray.kill(handle.actor)

    def store_weights(self, weights: Weights, held: Collection[int]) -> tuple[int, Weights]:
        self.check_connection()
        reference = ray.put({name: (to_numpy(tensor), tensor.dtype) for name, tensor in weights.items()})
        region = next(region for region in count() if region not in held)
        with self.lock:
            self.weights[region] = reference
        stored = ray.get(reference)  # not a copy, and only ever read
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return region, {name: to_torch(array, dtype) for name, (array, dtype) in stored.items()}

    def close(self) -> None:
        super().close()
        self.weights.clear()

    def announce_weights(self, handles: Sequence[RayHandle]) -> None:
        for handle in handles:
            handle.announce_weights()


class RayHandle(WorkerHandle):
    def __init__(self, spec: WorkerSpec, backend: RayBackend) -> None:
        super().__init__(spec, backend.layouts)
        self._backend, settings = backend, spec.settings
        self._tick = 0.02 if settings.wait_reset else min(0.25, (settings.timeout or 1) / 4)
        self.silence = 0.0  # seconds for which the parent has looked for a report in vain
        self.pinged_since = 0.0
        self._sent = self._arrived = self._ping = 0  # numbers of control messages
        self._absorbed = 0
        self._offer, self._weights_from = self.control.offered, 0  # the latest sent, and the first message with it
        self._reported = self._pinged_at = monotonic_ns()
        self._offset: int | None = None  # from the actor's clock to this one
        options = {**_placement(), **backend.options[spec.worker], **_OUR_OPTIONS}
        self.actor = backend.actor_class.options(**options).remote(dumps_for(spec, spec.arrival_device()))
        self.reports = self.actor.reports.remote(self._tick)

    @property
    def pinged(self) -> bool:
        """Whether the actor owes an answer."""
        return self._arrived < self._ping

    def now(self) -> int:
        """When the control block is last known to have held: a change would have been reported by now."""
        return self._reported + int(1e9 * max(self.silence - self._tick - _TRANSIT_S, 0))

    def frozen_since(self) -> int | None:
        return self._reported if self.silence > _OVERDUE_S else None

    def lost(self, summary: str) -> None:
        """An env call that holds the GIL keeps the news that it has begun from getting out."""
        if self.frozen_since() and self.control.has_row and self.control.phase in (Phase.IDLE, Phase.POLICY):
            self.failure = self.failure or Failure(Phase.STEP, summary)
        super().lost(summary)

    def watch(self) -> None:
        """Silence means no change, unless an env holds the GIL or the network is down. A ping tells which."""
        if self.failure:
            return
        if self.silence > _PING_AFTER_S and not self.pinged:
            self.wake(ping=True)
        self.announce_weights()

    def announce_weights(self) -> None:
        """One update at a time, so that none pile up. A worker without a row hears of it with its next."""
        if self.control.offered != self._offer and not self.pinged and self.control.has_row:
            self.wake(ping=True)

    def wake(self, ping: bool = False) -> None:
        """With `ping`, the actor reports at once."""
        if self.failure or not ray.is_initialized():
            return
        with self._backend.lock:
            self._sent += 1
            if ping:
                self.pinged_since = self.pinged_since if self.pinged else monotonic()
                self._ping, self._pinged_at = self._sent, monotonic_ns()
            offer, orders = self.control.export_orders()
            if offer != self._offer:
                self._offer, self._weights_from = offer, self._sent
            # Messages can overtake each other, so each names the weights until one is known to have arrived.
            # Inside a list, Ray does not fetch them for the call.
            weights = [self._backend.weights[offer.region]] if self._arrived < self._weights_from else []
            self.actor.steer.remote(self._sent, orders, weights, self._ping)

    def post(self, pickled: bytes) -> None:
        self._backend.check_connection()
        self.actor.post.remote(pickled)

    def absorb(self) -> None:
        """Apply the report that is ready."""
        try:
            report: Report = ray.get(next(self.reports))
        except (ray.exceptions.RayError, StopIteration) as error:
            return self.lost(f"its Ray actor was lost: {error}")
        if report.number != self._absorbed + 1:
            return self.lost("an interrupt made the collector miss some of its steps")
        offset = self._synchronise(report)
        for message in report.messages:
            self.deliver(message)
        if report.chunk:
            assert self.ring
            report.chunk.append_to(self.ring)
        self.control.import_status(report.words, report.values, offset)
        self._absorbed, self._arrived = report.number, report.controlled
        self._reported, self.silence = report.now + offset, 0.0

    def _synchronise(self, report: Report) -> int:
        """A report was made before now, and after the ping that it answers."""
        latest = monotonic_ns() - report.now
        offset = latest if self._offset is None else self._offset
        if report.controlled >= self._ping:
            offset = max(offset, self._pinged_at - report.now)
        self._offset = min(offset, latest)
        return self._offset


def _unfinished(handles: Sequence[RayHandle], timeout: float) -> list[RayHandle]:
    """The workers that have not ended within `timeout` seconds."""
    ends = {handle.reports.completed(): handle for handle in handles}
    return [ends[end] for end in ray.wait(list(ends), num_returns=len(ends), timeout=timeout)[1]]


def _placement() -> dict[str, Any]:
    """Inside a placement group, such as a Ray Tune trial's, the resources that are free are the group's."""
    group = ray.util.get_current_placement_group()
    if group is None:
        return {"scheduling_strategy": "SPREAD"}
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group), "num_cpus": 0}


def _connection() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _check_options(options: Sequence[Mapping[str, Any]], copies: int) -> None:
    """Ray would leave an actor that it cannot place waiting forever."""
    group = ray.util.get_current_placement_group()
    own_share: Counter[str] = Counter()  # what this task or actor has of its group
    if group and not any("scheduling_strategy" in own for own in options if isinstance(own, Mapping)):
        place, whole, nodes = "bundle", "placement group", [Counter[str](own) for own in group.bundle_specs]
        own_share.update(ray.get_runtime_context().get_assigned_resources())
    else:
        place, whole, nodes = "node", "cluster", [Counter(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    needed: Counter[str] = Counter()
    for worker, own in enumerate(options):
        if not isinstance(own, Mapping):
            raise TypeError("remote_configs must be a dict of Ray actor options, or one dict per worker")
        for name in sorted(_OUR_OPTIONS.keys() & own.keys()):
            raise ValueError(f'remote_configs cannot set {name}: the collector manages its actors (see "on_failure")')
        wanted = {"CPU": own.get("num_cpus"), "GPU": own.get("num_gpus"), "memory": own.get("memory")}
        wanted = {name: amount for name, amount in {**wanted, **(own.get("resources") or {})}.items() if amount}
        if not any(node >= Counter(wanted) for node in nodes):
            raise ValueError(f"remote_configs asks for {wanted} for worker {worker}, which no {place} has")
        needed.update(wanted)
    for name, amount in needed.items():
        if amount * copies > (total := sum(node[name] for node in nodes) - own_share[name]) + 1e-6:
            raise ValueError(f"remote_configs asks for {amount * copies:g} {name} in all; the {whole} has {total:g}")
