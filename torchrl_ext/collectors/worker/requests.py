"""A worker's envs and policy, and the requests that the parent can make of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy, set_exploration_modules_spec_from_env

from torchrl_ext._private import fetched, resolve, unbound_copy
from torchrl_ext.batch import EPISODE_STEP, TRAJ_IDS
from torchrl_ext.collectors.changes import ChangeReceiver
from torchrl_ext.collectors.envs import state as env_state
from torchrl_ext.collectors.envs.base import Driver
from torchrl_ext.collectors.envs.choose import is_env, make_driver
from torchrl_ext.collectors.envs.known import same_settings
from torchrl_ext.collectors.inference.client import Client, Needs, ServedPolicy
from torchrl_ext.collectors.policies.base import NoPolicy, Policy, device_of, seed_generators
from torchrl_ext.collectors.policies.eager import EagerPolicy
from torchrl_ext.collectors.policies.traced import TracedPolicy
from torchrl_ext.collectors.protocol.devices import move_attributes
from torchrl_ext.collectors.protocol.messages import VERSION_KEYS, Example, PolicySource, Settings, WorkerSpec
from torchrl_ext.collectors.protocol.pickling import (
    CHANGES,
    PackedPolicy,
    PolicyCopy,
    copy_sharing,
    import_gym_registry,
)
from torchrl_ext.collectors.protocol.weights import Weights, named_tensors
from torchrl_ext.collectors.step import Step


class RequestHandler:
    """Builds and owns a worker's envs and policy. The methods under "Requests" are what the parent can call."""

    def __init__(self, spec: WorkerSpec, beat: Callable[[], None], own_process: bool, client: Client | None) -> None:
        self.spec, self._own_process = spec, own_process
        self.client = client  # there if the inference process acts for this worker, and takes its weights
        self.envs: list[Any] = []
        self.closes_envs = True
        self.exploration_type = spec.settings.exploration_type
        self.pre_collect_hook, self.post_collect_hook = spec.settings.pre_collect_hook, spec.settings.post_collect_hook
        self.hooked = bool(self.pre_collect_hook or self.post_collect_hook)
        self.needs_reset = True  # every env needs a reset
        self._beat = beat if spec.settings.timeout else None
        self.seeded = False
        self._unused_seed: tuple[int, bool] | None = None  # drivers may apply a seed only at the next reset

    def build(self) -> None:
        spec, settings = self.spec, self.spec.settings
        if not settings.in_place:
            seed_generators(None, self._own_process)
        import_gym_registry(spec.gym_registry)
        if spec.feed:
            spec.feed.next_shard = spec.serial
        if settings.init_fn:
            settings.init_fn()
        self.own = self._make_own_policy()
        for _ in range(settings.envs_per_worker):
            env = self._make_env()
            if any(env is other for other in self.envs):
                raise ValueError("the env factory returned the same env twice; it must build a new one each time")
            if spec.env_device and isinstance(env, EnvBase):
                env = env.to(spec.env_device)
                move_attributes(env, spec.env_device)
            self.envs.append(env)
        self.driver = self._make_driver(self.envs)
        self.env_layout = Step(self.driver.specs).layout()
        if self.client:
            self.client.ask("serve", self.driver.specs.action_spec_unbatched, standing=True)
        self.policy = self._make_policy(self.own, settings)
        self._changes = ChangeReceiver(self.own) if isinstance(spec.policy, PackedPolicy) else None
        self.step, self.acts = self.policy.step, not isinstance(self.policy, NoPolicy)
        if settings.in_place and any(map(is_lazy, named_tensors(self.own.module).values())):
            self._rehearse(self.own)  # as TorchRL does, so that an optimizer can be made next
        self.driver.attach(self.step, self._beat)
        if spec.shared_instance or (spec.restarts and is_env(spec.make_env)):
            self._seed_envs_at_random()

    def _make_own_policy(self) -> PolicyCopy:
        spec = self.spec
        if isinstance(spec.policy, PolicyCopy):
            return spec.policy
        if self.client is None:
            return PolicySource(spec.policy, spec.make_policy, spec.policy_device).make()
        policy = self.client.join()
        if not isinstance(policy, Needs):
            self.client.link.close()
            self.client = None
        return PolicyCopy.of(policy)

    def _make_env(self) -> Any:
        spec = self.spec
        if not is_env(spec.make_env):
            return spec.make_env(**spec.env_kwargs)
        return spec.make_env if spec.settings.in_place else copy_sharing(spec.make_env)

    def _make_policy(self, own: PolicyCopy, settings: Settings) -> Policy:
        specs = self.driver.specs
        step = Step(specs)
        for key in (TRAJ_IDS, EPISODE_STEP, *(VERSION_KEYS if settings.track_policy_version else ())):
            step.add(key, torch.int64)
        if self.client:
            return ServedPolicy(own, step, self.client, rehearses=own is not self.own)
        if own.policy is None or _draws_from_env_spec(own.policy, specs):
            return NoPolicy(own, step)
        if isinstance(own.policy, torch.nn.Module):
            set_exploration_modules_spec_from_env(own.policy, specs)
        device = device_of(own.module, self.spec.policy_device)
        if settings.traces and device is None:
            return TracedPolicy(own, step, settings)
        return EagerPolicy(own, step, settings, device)

    def _seed_envs_at_random(self) -> None:
        self._unused_seed = int(np.random.randint(1 << 31)), False
        self.driver.seed(*self._unused_seed)

    def _make_driver(self, envs: list[Any]) -> Driver:
        return make_driver(envs, self.own.policy, self.spec.settings)

    def start(self) -> None:
        self.driver.start()
        self.needs_reset, self._unused_seed = False, None

    def load_weights(self, weights: Weights) -> None:
        if self._changes and CHANGES in weights:
            self._changes.apply(weights[CHANGES])
        self.policy.load_weights(weights)

    def refresh(self) -> None:
        """Someone may have changed the policy or the envs."""
        self.policy.refresh()
        self.driver.refresh()

    def close(self) -> None:
        while self.envs and self.closes_envs:
            _close(self.envs.pop())

    # Requests.

    def seed(self, seed: int, static: bool) -> int:
        seed_generators(seed, self._own_process)
        self.policy.restart(seed)
        self.needs_reset = self.seeded = True
        self._unused_seed = seed, static
        return self.driver.seed(seed, static)

    def update_envs(self, update: Callable[[Any], Any]) -> None:
        self.needs_reset = True
        envs: list[Any] = [new if is_env(new := update(env)) else env for env in self.envs]
        replaced = [(old, new) for old, new in zip(self.envs, envs) if new is not old]
        driver = self._make_driver(envs)
        if Step(driver.specs).layout() != self.env_layout or driver.specs.batch_size != self.step.shape:
            raise ValueError("an updated env must keep the keys, shapes and dtypes of the first")
        if driver.resets_on_next_step != self.driver.resets_on_next_step or (
            driver.partial < self.driver.partial and self.spec.settings.wait_reset
        ):
            raise ValueError(f"an updated env must be of the first one's kind ({self.driver.name})")
        driver.attach(self.step, self._beat)
        self.envs, self.driver = envs, driver
        if self._unused_seed:
            driver.seed(*self._unused_seed)
        elif self.seeded and replaced:
            self._seed_envs_at_random()
        for old, new in replaced:
            if not any(layer is own for layer in _layers(new) for own in _layers(old)):
                _close(old)

    def lookup(self, path: str, call: tuple[tuple[Any, ...], Mapping[str, Any]] | None) -> list[Any]:
        """Read or call "env.…" on each env, or "policy.…"."""
        found, before = [], [unbound_copy(own) for own in self._transforms()] if call else None
        changes = self._changes if call and path.startswith("policy") else None
        if changes:
            changes.note_state()
        for env in self.envs if path.startswith("env") else self.envs[:1]:
            value = resolve(SimpleNamespace(env=_Attributes(env, self.driver.specs), policy=self.own.policy), path)
            found.append(fetched(value) if call is None else value(*call[0], **call[1]))
        if changes:
            changes.accept()
        if call and not same_settings(before, self._transforms()):  # the driver has read or copied them
            self.update_envs(lambda env: None)
        return found

    def _transforms(self) -> list[Any]:
        return [transform for env in self.envs for transform in env_state.transforms(env)]

    def example(self) -> Example | None:
        """A step on which a copy of the policy has acted; None if it will not."""
        with suppress(Exception):
            return example_of(self._rehearse(copy_sharing(self.own)))
        return None

    def _rehearse(self, own: PolicyCopy) -> Step:
        """Have a policy act on a step that is drawn from the specs."""
        policy = self._make_policy(own, replace(self.spec.settings, traces=False, compile_policy=None))
        specs = self.driver.specs
        policy.step.write(specs.full_observation_spec.rand().update(specs.full_action_spec.rand()))
        for array in policy.step.arrays.values():
            np.nan_to_num(array, copy=False, posinf=1, neginf=-1)  # drawn from a half-open space
        policy.act(...)
        return policy.step

    def set_exploration_type(self, mode: Any) -> None:
        self.exploration_type = mode
        self.policy.set_exploration_type(mode)

    def set_hook(self, name: str, hook: Any) -> None:
        setattr(self, name, hook)
        self.hooked = bool(self.pre_collect_hook or self.post_collect_hook)

    def state_dict(self, with_weights: bool) -> dict[str, Any]:
        envs = [env_state.save(env) for env in self.envs]
        return {"envs": envs, "weights": self.policy.inspect(_weights_of) if with_weights else {}}

    def load_state_dict(self, envs: list[Any]) -> None:
        self.needs_reset = True
        for env, state in zip(self.envs, envs):
            env_state.load(env, state)


def _weights_of(module: torch.nn.Module) -> Weights:
    return {name: tensor.detach().cpu() for name, tensor in named_tensors(module).items()}


def _draws_from_env_spec(policy: Any, specs: EnvBase) -> bool:
    """Such a `RandomPolicy` gives way to the driver, as its spec knows nothing of envs_per_worker or of idle envs."""
    if type(policy) is not RandomPolicy:
        return False
    own = policy.action_spec
    return own is None or own in (specs.action_spec_unbatched, specs.full_action_spec_unbatched)


def example_of(step: Step) -> Example:
    """The step's observation and action, as if the env had stayed as it is."""
    layout = step.layout()
    arrays = {field.key: step.arrays[field.key].reshape(step.size, *field.shape).copy() for field in layout.fields}
    return Example(layout, {**arrays, **{("next", *key): arrays[key] for key in layout.carried}})


class _Attributes:
    """An env's attributes, through gymnasium's wrappers too, and then the specs that TorchRL would give it."""

    def __init__(self, env: Any, specs: EnvBase) -> None:
        self._layers = [*_layers(env), specs]

    def __getattr__(self, name: str) -> Any:
        for layer in self._layers:
            if hasattr(layer, name):
                return getattr(layer, name)
        raise AttributeError(f"{type(self._layers[0]).__name__} has no attribute {name!r}")

    def __reduce__(self) -> Any:
        return deepcopy, (self._layers[0],)


def _layers(env: Any) -> Iterator[Any]:
    """The env and those that it wraps."""
    yield env
    attributes = {**vars(env), **dict(env.named_children())} if isinstance(env, EnvBase) else vars(env)
    for value in attributes.values():
        if is_env(value):
            yield from _layers(value)
            return


def _close(env: Any) -> None:
    if isinstance(env, EnvBase):
        env.close(raise_if_closed=False)
    elif is_env(env):
        env.close()
