"""The public collectors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torchrl.envs import EnvBase

from torchrl_ext._private import transforms_needed
from torchrl_ext.checks import whole
from torchrl_ext.collectors import arguments as check
from torchrl_ext.collectors.backends.inline import InlineHandle
from torchrl_ext.collectors.base import CollectorBase
from torchrl_ext.collectors.config import Kind
from torchrl_ext.collectors.envs.choose import is_env
from torchrl_ext.collectors.keywords import shows_keywords
from torchrl_ext.collectors.policies.base import device_of


class MultiSyncCollector(CollectorBase):
    """Collects `[workers, (envs,) time]` batches in which `batch[i]` is always worker i.

    With `preemptive_threshold` below 1, a batch is returned as soon as that share of the workers is full.
    The other rows end in a masked bubble, and no step is lost. It takes the keywords of TorchRL's collector
    of the same name, and some more.

    Raises:
        WorkerError: if a worker raises, dies or exceeds `timeout`, unless `on_failure="restart"`.
    """


class WaitResetCollector(CollectorBase):
    """A `MultiSyncCollector` in which no batch waits for a slow reset.

    An env whose episode ended idles as a bubble, and resets while other workers step and the learner trains.
    """

    @shows_keywords()
    def __init__(
        self, create_env_fn: Any, policy: Any = None, *, rejoin: bool = True, spares: int = 0, **keywords: Any
    ) -> None:
        """Start the workers, and wait until their envs are built.

        Args:
            create_env_fn: one function per worker that builds a TorchRL or gymnasium env. An env is copied.
            policy: a module or a function of a tensordict, or one per worker. Without one, actions are random.
            rejoin: an env whose reset ends mid-batch goes on filling its row. False keeps to one episode per row.
            spares: standby copies of each worker, already reset, that take the row over at an episode's end.
        """
        self._kind = Kind(True, check.one_of("rejoin", rejoin, (True, False)), whole("spares", spares, 0))
        super().__init__(create_env_fn, policy, **keywords)


class Collector(CollectorBase):
    """Collects `[(envs,) time]` batches in the caller's process, in place of TorchRL's `Collector`.

    The env and the policy are used as they are, not copied: statistics build up in the env's own transforms, and each
    batch has the policy's current weights. Errors are raised as they come. Noise comes from the caller's generators
    until `set_seed` gives the collector its own.
    """

    _kind = Kind(in_place=True)

    @shows_keywords(without={*check.ONE_PROCESS, "min_steps", "num_sub_threads"})
    def __init__(self, create_env_fn: Any, policy: Any = None, **keywords: Any) -> None:
        """Build the env, and take no step yet. The caller's process is the one worker that the keywords speak of.

        Args:
            create_env_fn: a TorchRL or gymnasium env, or a function that builds one.
            policy: a module or a function of a tensordict. Without one, actions are random.
        """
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
        if keywords.get("auto_register_policy_transforms"):
            create_env_fn = partial(_with_transforms, create_env_fn, policy)
        super().__init__([create_env_fn], policy, backend="inline", **keywords)
        (slot,) = self._pool.slots
        self._handle = cast(InlineHandle, slot.handles[0])
        self._handler = self._handle.worker.handler
        self.n_env, self.requested_frames_per_batch = slot.envs, slot.hello.length * slot.envs
        spec, format = self._handle.spec, self._formatter.format
        self._values.update(frames_per_batch=slot.hello.length, policy_device=spec.policy_device)
        self._values.update(env_device=spec.env_device or slot.hello.device, storing_device=format.device)
        self._formatter.policy_device = device_of(self._handler.own.module, spec.policy_device)

    @property
    def env(self) -> Any:
        """The env that is stepped; a list of them with `envs_per_worker`."""
        self._run.check()
        envs = self._handler.envs
        return envs[0] if len(envs) == 1 else list(envs)

    def rollout(self) -> Any:
        """The next batch."""
        return self.next()

    def _change(self, name: str, value: Any) -> None:
        if name == "post_collect_hook":
            self._formatter.format = replace(self._formatter.format, post_collect_hook=value)
        elif name == "pre_collect_hook":
            self._handler.set_hook(name, value)
        else:
            super()._change(name, value)

    def _first(self, path: str) -> Any:
        """The object itself, where a worker would send a copy."""
        self._run.check()
        return self._handler.lookup(path, None)[0]

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the envs, give the collector generators of its own, and start new episodes. Returns the next seed.

        The first env gets `seed`. The others get seeds that follow from it, or with `static_seed` the same one.
        After `start()`, noise comes from the caller's generators all the same, and those are not seeded.
        """
        seed = whole("seed", seed, 0)
        with self._using_pool():
            self._handle.has_own_generators = True
            try:
                return super().set_seed(seed, static_seed)
            finally:
                self._handle.has_own_generators = not self._run.background

    def start(self) -> None:
        """Collect into `replay_buffer` in a thread, which shares the caller's generators and reads live weights."""
        self._handle.has_own_generators = False
        super().start()

    def reset(self, index: Any = None) -> None:  # type: ignore[override]
        """Start new episodes in all the envs. TorchRL's `index` is refused."""
        if index is not None:
            raise ValueError("reset(index) is not supported: the envs of a collector are reset together")
        super().reset()

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        self._handler.closes_envs = close_env
        super().shutdown(timeout, True, raise_on_error)


def _with_transforms(source: Any, policy: Any, **kwargs: Any) -> Any:
    """The env with what the policy needs appended, so that its own `rollout` can run the policy too."""
    env = source if is_env(source) else source(**kwargs)
    if isinstance(env, EnvBase) and isinstance(policy, torch.nn.Module):
        for transform in transforms_needed(env, policy):
            env = env.append_transform(transform.clone())
    return env
