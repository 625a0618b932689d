"""The methods of a collector that reach into its workers: envs, policies, seeds, weights and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from tensordict import TensorDict

from torchrl_ext._private import resolve
from torchrl_ext.checks import whole
from torchrl_ext.collectors import arguments as check
from torchrl_ext.collectors.parent.pool import WorkerPool
from torchrl_ext.collectors.parent.run import Run
from torchrl_ext.collectors.parent.sender import WeightReceiver, WeightSender
from torchrl_ext.collectors.parent.weights import Publisher
from torchrl_ext.collectors.protocol.messages import Request
from torchrl_ext.collectors.protocol.weights import Weights


class WorkerAccess:
    """Except for weight updates, these wait for the steps and resets that are in progress."""

    num_workers: int
    _pool: WorkerPool
    _publisher: Publisher
    _run: Run
    _receiver: WeightReceiver | None = None
    _sends_weights: bool
    _batches: int
    _using_pool: Callable[[], AbstractContextManager[Any]]
    _between_batches: Callable[[], AbstractContextManager[Any]]
    _using_weights: Callable[[], AbstractContextManager[Any]]
    _drop_undelivered_episodes: Callable[[list[int] | None], None]
    _drop_overlapped_batch: Callable[[], None]
    _refreshes_before_next_step: Callable[[], bool]

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed every env and each worker's generators, and start new episodes. Returns the next unused seed.

        The first env gets `seed`. The others get seeds that follow from it, or with `static_seed` the same one.
        """
        seed = whole("seed", seed, 0)
        with self._between_batches():
            self._pool.seed = seed
            for place in self._pool.places():
                seed = self._pool.ask({place: Request("seed", (seed, static_seed))})[place]
        return seed

    def reset(self, reset_idx: Sequence[bool] | None = None) -> None:
        """Start new episodes in all workers, or in those where `reset_idx` is True.

        With `trajs_per_batch`, episodes that have not been delivered are dropped, as in TorchRL.
        """
        chosen = check.per_worker("reset_idx", True if reset_idx is None else reset_idx, self.num_workers)
        workers = [i for i, wanted in enumerate(chosen) if wanted]
        with self._between_batches():
            self._pool.abandon_episodes(workers)
            self._drop_undelivered_episodes(workers)

    def update_envs(self, update: Callable[[Any], Any] | Sequence[Callable[[Any], Any] | None]) -> None:
        """Apply `update`, or one per worker, to each env that the factory built, and start new episodes.

        Spares get it too, and so do workers that are restarted later. If it returns an env, that one takes
        the old one's place; it must have the same keys and shapes. None leaves a worker as it is.
        """
        updates = check.callables("update", check.per_worker("update", update, self.num_workers))
        with self._between_batches():
            places = [place for place in self._pool.places() if updates[place[0]]]
            self._pool.ask({place: Request("update_envs", (updates[place[0]],)) for place in places}, remember=object())

    def call_env(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method `name` of every env, spares included. Results come as from `get_distant_attr`."""
        return self.map_fn(f"env.{name}", [args] * self.num_workers, [kwargs] * self.num_workers)

    def map_fn(
        self,
        method_name: str,
        list_of_args: Sequence[Sequence[Any]] | None = None,
        list_of_kwargs: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[Any]:
        """Call `method_name`, such as "env.method" or "policy.method", in each worker, and return the results.

        `list_of_args` and `list_of_kwargs` have the arguments, one entry a worker.
        """
        args = check.per_worker("list_of_args", list_of_args or [()] * self.num_workers, self.num_workers)
        kwargs = check.per_worker("list_of_kwargs", list_of_kwargs or {}, self.num_workers)
        return self._lookup(method_name, list(zip(args, kwargs)))

    def get_distant_attr(self, attr: str) -> list[Any]:
        """Read `attr`, such as "env.name" or "policy.name", in each worker. One with several envs gives a list."""
        return self._lookup(attr, None)

    def _lookup(self, path: str, calls: Sequence[Any] | None) -> list[Any]:
        if path.split(".")[0].split("[")[0] not in ("env", "policy"):
            raise AttributeError(f"a worker has only 'env' and 'policy'; cannot look up {path!r}")
        with self._using_pool() if calls is None else self._between_batches():
            places = self._pool.places(spares=calls is not None)
            sets = any(args or kwargs for args, kwargs in calls or ())  # a call with arguments may set a task
            found = self._pool.ask(
                {at: Request("lookup", (path, calls and calls[at[0]])) for at in places}, sets and path
            )
        return [own if len(own) > 1 else own[0] for own in (found[i, 0] for i in range(self.num_workers))]

    def _dump_env_transform(self, step: int | None = None) -> None:
        """How TorchRL's `Evaluator` has videos written."""
        with suppress(AttributeError):
            self.call_env("transform.dump", step=step)

    def getattr_env(self, attr: str) -> Any:
        """The attribute `attr` of the first worker's first env, as TorchRL's trainers expect."""
        return self._first(f"env.{attr}")

    def getattr_policy(self, attr: str) -> Any:
        """The attribute `attr` of the first worker's policy."""
        return self._first(f"policy.{attr}")

    def _first(self, path: str) -> Any:
        with self._using_pool():
            return self._pool.ask({(0, 0): Request("lookup", (path, None))})[0, 0][0]

    def update_policy_weights_(
        self,
        policy_or_weights: Any = None,
        *,
        weights: Any = None,
        policy: Any = None,
        worker_ids: int | Sequence[int] | None = None,
        model_id: str | None = None,
        weights_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Send weights, which each worker takes whole before its next policy call. Waits for none of them.

        Args:
            policy_or_weights: a module, a tensordict, a state dict or `{worker: weights}`. They stay until the workers
                get others. Without any, workers get those of the collector's policy, and go on following it.
            weights: the same, under TorchRL's other name for it.
            policy: likewise.
            worker_ids: the workers that get them. By default, all.
            model_id: the part of the policy that they are for, such as "policy.module[0]". By default, the whole.
            weights_dict: weights for several parts, by `model_id`.
        """
        given = [value for value in (policy_or_weights, weights, policy, weights_dict) if value is not None]
        if len(given) > 1:
            raise ValueError("pass the weights in one way only")
        workers = self._workers(worker_ids)
        with self._using_weights():
            for name, value in (weights_dict or {model_id or "policy": given[0] if given else None}).items():
                if self._sends_weights:
                    self._send(value, self._prefix(name), workers, to_all=worker_ids is None)

    def _send(self, weights: Any, prefix: str, workers: list[int], to_all: bool) -> None:
        publisher = self._publisher
        each = type(weights) is dict and weights and not any(isinstance(key, str) for key in weights)
        everything = to_all and not prefix and not each and publisher.is_policy(weights)
        if publisher.delegated and (everything or weights is None):
            return
        if everything and self._refreshes_before_next_step():
            publisher.promise()
            return
        publisher.catch_up()
        if everything or weights is None:
            publisher.follow(workers)
        elif each:
            updates = [(self._workers(worker), own) for worker, own in weights.items()]
            publisher.send([update for update in updates if update[0][0] in workers], prefix)
        else:
            publisher.send([(workers, weights)], prefix, to_all)

    def weight_sender(self) -> WeightSender:
        """A handle through which a learner in another process on this machine sends weights: `sender.send(module)`.

        From the first send on, the workers follow it instead of `policy`.
        """
        if not self._sends_weights:
            raise ValueError("this collector sends no weights: its weight_sync_schemes has a NoWeightSyncScheme")
        with self._using_weights():
            if self._receiver is None:
                self._receiver = WeightReceiver(partial(_take_sent, self._run, self._publisher))
                self._run.at_end.append(self._receiver.close)
            return WeightSender(self._receiver.address)

    def _workers(self, ids: Any) -> list[int]:
        if ids is None:
            return list(range(self.num_workers))
        workers = sorted({whole("worker_ids", i, 0) for i in (ids if check.is_sequence(ids) else [ids])})
        if workers and workers[-1] >= self.num_workers:
            raise ValueError(f"there is no worker {workers[-1]}; the collector has {self.num_workers}")
        return workers

    def _prefix(self, model_id: str) -> str:
        """The dotted name of the part of the policy that a path such as "policy.module[0]" means."""
        source = self._publisher.holdings[0].source
        if model_id == "policy":
            return ""
        if not model_id.startswith("policy.") or source is None:
            raise KeyError(f"model_id {model_id!r} is not a part of `policy`; change envs with update_envs()")
        part = resolve(source.module, model_id.removeprefix("policy."))
        return next(f"{name}." for name, module in source.module.named_modules() if module is part)

    @property
    def policy_version(self) -> int:
        """The highest version sent to any worker."""
        return max(self.worker_policy_versions().values())

    def increment_version(self) -> None:
        """Count an update, without new weights."""
        with self._using_weights():
            self._publisher.catch_up()
            self._publisher.count_update()

    def get_model(self, model_id: str) -> Any:
        """What `model_id` names: the caller's "policy", or a part of it such as "policy.module[0]"."""
        return resolve(self, model_id)

    @property
    def policy_weights(self) -> TensorDict:
        """The tensors of `policy`, not copied."""
        source = self._publisher.holdings[0].source
        return TensorDict.from_module(source.module).data if source else TensorDict()

    def get_cached_weights(self, model_id: str) -> TensorDict | None:
        """`policy_weights`, if `model_id` is "policy"."""
        return self.policy_weights if model_id == "policy" else None

    def frames_per_batch_worker(self, *, worker_idx: int | None = None) -> int:
        """The share of `frames_per_batch` that worker `worker_idx`, or the first, collects."""
        return self._pool.slots[worker_idx or 0].handles[0].spec.frames

    def get_policy_version(self) -> int:
        """`policy_version`."""
        return self.policy_version

    def worker_policy_versions(self) -> dict[int, int]:
        """For each worker, the number of updates that have been sent to it."""
        return {i: holding.version for i, holding in enumerate(self._publisher.holdings)}

    def state_dict(self) -> dict[str, Any]:
        """Frame counts, weights, trajectory numbers and transform state. Episodes in progress are not saved."""
        pool, holdings, exploration = self._pool, self._publisher.holdings, self._publisher.actors_own
        with self._using_pool():
            states = pool.ask(
                {
                    at: Request("state_dict", (holdings[at[0]].source is None or bool(exploration),))
                    for at in pool.places()
                }
            )
            own = {i: states[i, 0]["weights"] for i, holding in enumerate(holdings) if holding.source is None}
            state: dict[str, Any] = {"iter": self._batches - 1}
            with self._using_weights():
                snapshots = self._publisher.state_dict(own)
            for slot, weights in zip(pool.slots, snapshots):
                state[f"worker{slot.index}"] = {
                    "frames": slot.delivered(),
                    "episodes": max(handle.control.next_episode for handle in slot.handles),
                    "exploration": {n: t for n, t in states[slot.index, 0]["weights"].items() if n in exploration},
                    "ended": [slot.tally.episodes, slot.tally.episode_frames],
                    "envs": [states[slot.index, copy]["envs"] for copy in range(len(slot.handles))],
                    **weights,
                }
            state["frames"] = sum(state[f"worker{i}"]["frames"] for i in range(self.num_workers))
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from a `state_dict`, with new episodes. The saved weights are loaded into `policy` too.

        A state that does not fit is refused, whatever `strict` says.
        """
        pool = self._pool
        states = [state_dict[name] for name in map("worker{}".format, range(len(state_dict))) if name in state_dict]
        if "env_state_dict" in state_dict or any("env_state_dict" in state for state in states):
            raise ValueError(
                "this state comes from one of TorchRL's own collectors, and cannot be loaded; put its "
                "'policy_state_dict' into your policy and its 'env_state_dict' into your env, and make a new collector"
            )
        shape = len(pool.slots[0].handles), pool.settings.envs_per_worker
        if len(states) != self.num_workers or (len(states[0]["envs"]), len(states[0]["envs"][0])) != shape:
            raise ValueError("this state comes from a collector with other numbers of workers, envs or spares")
        with self._between_batches():
            with self._using_weights():
                self._publisher.load_state_dict(states)
            self._drop_overlapped_batch()
            for slot, state in zip(pool.slots, states):
                slot.tally.frames = state["frames"]
                slot.tally.episodes, slot.tally.episode_frames = state.get("ended", (0, 0))
                for handle in slot.handles:
                    handle.control.number_episodes_from(state["episodes"])
            loads = {(i, copy): Request("load_state_dict", (states[i]["envs"][copy],)) for i, copy in pool.places()}
            pool.ask(loads, remember="state")
            explorers = [(i, copy) for i, copy in pool.places() if states[i].get("exploration")]
            pool.ask({at: Request("load_weights", (states[at[0]]["exploration"],)) for at in explorers}, "exploration")
            self._batches = state_dict["iter"] + 1
            self._drop_undelivered_episodes(None)


def _take_sent(run: Run, publisher: Publisher, weights: Weights) -> None:
    """A policy that is used in place is written into only between batches."""
    pool = run.pool
    with run.gate.entered() if pool.settings.in_place else nullcontext(), pool.lock:
        pool.check_open()
        if pool.failed:
            raise RuntimeError("the collector has failed")
        publisher.send([(range(len(pool.slots)), weights)], "", to_all=True)
        publisher.delegate()
