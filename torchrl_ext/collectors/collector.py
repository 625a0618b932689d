"""The public collectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from tensordict import TensorDictBase

from torchrl_ext.checks import whole
from torchrl_ext.collectors import arguments as check
from torchrl_ext.collectors.backends.inline import InlineHandle
from torchrl_ext.collectors.base import CollectorBase
from torchrl_ext.collectors.envs.choose import is_env
from torchrl_ext.collectors.protocol.messages import WorkerError


class MultiSyncCollector(CollectorBase):
    """Collects `[workers, (envs,) time]` batches in which `batch[i]` is always worker i.

    With `preemptive_threshold` below 1, a batch is returned as soon as that share of the workers is full.
    The other rows end in a masked bubble, and no step is lost. It takes the keywords of TorchRL's collector
    of the same name; docs/collectors.md describes those that it adds.

    Raises:
        WorkerError: if a worker raises, dies or exceeds `timeout`, unless `on_failure="restart"`.
    """


class WaitResetCollector(CollectorBase):
    """A `MultiSyncCollector` in which no batch waits for a slow reset.

    An env whose episode ended idles as a bubble, and resets while other workers step and the learner trains.

    Args:
        rejoin: an env whose reset ends mid-batch goes on filling its row. False keeps to one episode per row.
        spares: standby copies of each worker, already reset, that take the row over at an episode's end.
    """

    _wait_reset = True

    def __init__(
        self, create_env_fn: Any, policy: Any = None, *, rejoin: bool = True, spares: int = 0, **keywords: Any
    ) -> None:
        self._rejoin = check.one_of("rejoin", rejoin, (True, False))
        self._spares = whole("spares", spares, 0)
        super().__init__(create_env_fn, policy, **keywords)


class Collector(CollectorBase):
    """Collects `[(envs,) time]` batches in the caller's process, in place of TorchRL's `Collector`.

    The env and the policy are used as they are, not copied: statistics build up in the env's own transforms, and each
    batch has the policy's current weights. Errors are raised as they come. Noise comes from the caller's generators
    until `set_seed` gives the collector its own.

    Args:
        create_env_fn: a TorchRL or gymnasium env, or a function that builds one.
        policy: a module or a function of a tensordict. Without one, actions are random.
        **keywords: those of TorchRL's `Collector`, and `engine`, `info_keys`, `envs_per_worker` and `progress`.
    """

    _in_place = True

    def __init__(self, create_env_fn: Any, policy: Any = None, **keywords: Any) -> None:
        keywords = check.for_one_process(keywords)
        if check.is_sequence(create_env_fn):
            if len(create_env_fn) != 1:
                raise ValueError("Collector takes one env; give a list of them to MultiSyncCollector")
            create_env_fn = create_env_fn[0]
        if is_env(create_env_fn) and keywords.get("envs_per_worker", 1) != 1:
            raise ValueError("envs_per_worker needs a function that builds an env, not an env")
        if is_env(create_env_fn) and keywords.get("create_env_kwargs"):
            create_env_fn.update_kwargs(keywords.pop("create_env_kwargs"))
        if policy is None and keywords.get("policy_factory"):
            policy = keywords.pop("policy_factory")()
        self._after = [keywords.pop(name, None) for name in ("postproc", "post_collect_hook")]
        check.callables("postproc and post_collect_hook", self._after)
        super().__init__([create_env_fn], policy, backend="inline", postproc=partial(_finish, self._after), **keywords)
        self._hooks["post_collect_hook"] = self._after[1]
        (slot,) = self._pool.slots
        self.frames_per_batch, self.requested_frames_per_batch = slot.hello.length, slot.hello.length * slot.envs
        self._handle = cast(InlineHandle, slot.handles[0])
        self._handler = self._handle.worker.handler

    @property
    def env(self) -> Any:
        """The env that is stepped; a list of them with `envs_per_worker`."""
        self._check_running()
        envs = self._handler.envs
        return envs[0] if len(envs) == 1 else list(envs)

    @property
    def postproc(self) -> Callable[[TensorDictBase], TensorDictBase] | None:
        return self._after[0]

    @postproc.setter
    def postproc(self, function: Any) -> None:
        self._after[0] = function

    def _set_hook(self, name: str, hook: Any) -> None:
        if name == "post_collect_hook":
            self._after[1] = hook
        else:
            self._handler.set_hook(name, hook)

    def _first(self, path: str) -> Any:
        """The object itself, where a worker would send a copy."""
        self._check_running()
        return self._handler.lookup(path, None)[0]

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the envs and the collector's own generators, and start new episodes. Returns the next unused seed."""
        self._handle.has_own_generators = not self._running.free
        return super().set_seed(seed, static_seed)

    def start(self) -> None:
        """Collect into `replay_buffer` in a thread, which shares the caller's generators and reads live weights."""
        self._handle.has_own_generators = False
        super().start()

    def reset(self, index: Any = None) -> None:  # type: ignore[override]
        """Start new episodes in all the envs."""
        if index is not None:
            raise ValueError("reset(index) is not supported: the envs of a collector are reset together")
        super().reset()

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """Stop collecting, and close the env unless `close_env` is False."""
        self._handler.closes_envs = close_env
        super().shutdown(timeout, True, raise_on_error)

    @contextmanager
    def _shut_down_on_error(self) -> Iterator[None]:
        try:
            with super()._shut_down_on_error():
                yield
        except WorkerError as error:
            raise (error.__cause__ or error) from None


def _finish(after: list[Any], batch: TensorDictBase) -> TensorDictBase:
    postproc, hook = after
    batch = postproc(batch) if postproc else batch
    if hook:
        hook(batch)
    return batch
