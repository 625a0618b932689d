"""A worker's envs and policy, and the requests that the parent can make of them."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy

from torchrl_ext._private import fetched, resolve, unbound_copy
from torchrl_ext.batch import EPISODE_STEP, TRAJ_IDS
from torchrl_ext.collectors.envs import state as env_state
from torchrl_ext.collectors.envs.base import Driver
from torchrl_ext.collectors.envs.choose import is_env, make_driver
from torchrl_ext.collectors.envs.transformed import same_settings
from torchrl_ext.collectors.policies.eager import PolicyRunner
from torchrl_ext.collectors.protocol.messages import VERSION_KEYS, Example, WorkerSpec
from torchrl_ext.collectors.protocol.pickling import import_gym_registry, weights_holder
from torchrl_ext.collectors.protocol.weights import Weights, is_borrowed, named_tensors
from torchrl_ext.collectors.step import Step


class RequestHandler:
    def __init__(self, spec: WorkerSpec, beat: Callable[[], None]) -> None:
        self.spec = spec
        self.envs: list[Any] = []
        self.pre_collect_hook, self.post_collect_hook = spec.settings.pre_collect_hook, spec.settings.post_collect_hook
        self.hooked = bool(self.pre_collect_hook or self.post_collect_hook)
        self.needs_reset = True  # every env needs a reset
        self._beat = beat if spec.settings.timeout else None
        self._seeded = False
        self._unused_seed: tuple[int, bool] | None = None  # drivers may apply a seed only at the next reset

    def build(self) -> None:
        spec, settings = self.spec, self.spec.settings
        self._seed_generators(None)
        import_gym_registry(spec.gym_registry)
        if spec.feed:
            spec.feed.next_shard = spec.serial
        if settings.init_fn:
            settings.init_fn()
        if spec.make_policy:
            self.policy = spec.make_policy()
            self.module = weights_holder(self.policy)
        else:
            self.policy, self.module = pickle.loads(spec.policy) if spec.policy else (None, torch.nn.Module())
        if spec.policy_device is not None:
            self.module.to(spec.policy_device)
        for _ in range(settings.envs_per_worker):
            env = deepcopy(spec.make_env) if is_env(spec.make_env) else spec.make_env(**spec.env_kwargs)
            if any(env is other for other in self.envs):
                raise ValueError("the env factory returned the same env twice; it must build a new one each time")
            self.envs.append(env.to(spec.env_device) if spec.env_device and isinstance(env, EnvBase) else env)
        self.driver = self._make_driver(self.envs)
        self.env_layout = Step(self.driver.specs).layout()
        if type(self.policy) is RandomPolicy:  # its spec knows nothing of envs_per_worker, or of envs that idle
            specs, own = self.driver.specs, self.policy.action_spec
            if own is None or own in (specs.action_spec_unbatched, specs.full_action_spec_unbatched):
                self.policy = None
        self.step, self.act = self._make_step(self.policy, settings.compile_policy)
        self.driver.attach(self.step, self._beat)
        if spec.shared_instance or (spec.restarts and is_env(spec.make_env)):
            self._seed_envs_at_random()

    def _make_step(self, policy: Any, compile_options: Any) -> tuple[Step, PolicyRunner | None]:
        settings, specs = self.spec.settings, self.driver.specs
        step = Step(specs)
        for key in (TRAJ_IDS, EPISODE_STEP, *(VERSION_KEYS if settings.track_policy_version else ())):
            step.add(key, torch.int64)
        if policy is None:
            return step, None
        device = self.spec.policy_device or next((t.device for t in named_tensors(self.module).values()), None)
        device = None if device is None or device.type == "cpu" else device
        return step, PolicyRunner(policy, step, specs, device, compile_options, settings.trust_policy)

    def _seed_envs_at_random(self) -> None:
        self._unused_seed = int(np.random.randint(1 << 31)), False
        self.driver.seed(*self._unused_seed)

    def _make_driver(self, envs: list[Any]) -> Driver:
        return make_driver(envs, self.policy, self.spec.settings)

    def start(self) -> None:
        self.driver.start()
        self.needs_reset, self._unused_seed = False, None

    def weight_shapes(self) -> dict[str, tuple[int, ...] | None]:
        return {name: None if is_lazy(t) else tuple(t.shape) for name, t in named_tensors(self.module).items()}

    def load_weights(self, weights: Weights) -> None:
        own = named_tensors(self.module)
        for name, tensor in weights.items():
            if is_lazy(own[name]):
                own[name].materialize(tensor.shape)  # type: ignore[attr-defined]
            if is_borrowed(own[name]):
                own[name].data = tensor.to(own[name].dtype)
            else:
                own[name].copy_(tensor)

    def close(self) -> None:
        while self.envs:
            _close(self.envs.pop())

    def _seed_generators(self, seed: int | None) -> None:
        python_seed, numpy_seed, torch_seed = np.random.SeedSequence(seed).generate_state(3).tolist()
        random.seed(python_seed)
        np.random.seed(numpy_seed)
        torch.default_generator.manual_seed(torch_seed)
        if any(device and device.type != "cpu" for device in (self.spec.policy_device, self.spec.env_device)):
            torch.manual_seed(torch_seed)

    # Requests.

    def seed(self, seed: int, static: bool) -> int:
        self._seed_generators(seed)
        self.needs_reset = self._seeded = True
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
        elif self._seeded and replaced:
            self._seed_envs_at_random()
        for old, new in replaced:
            if not any(layer is own for layer in _layers(new) for own in _layers(old)):
                _close(old)

    def lookup(self, path: str, call: tuple[tuple[Any, ...], Mapping[str, Any]] | None) -> list[Any]:
        """Read or call "env.…" on each env, or "policy.…"."""
        found, before = [], [unbound_copy(own) for own in self._transforms()] if call else None
        for env in self.envs if path.startswith("env") else self.envs[:1]:
            value = resolve(SimpleNamespace(env=_Attributes(env, self.driver.specs), policy=self.policy), path)
            found.append(fetched(value) if call is None else value(*call[0], **call[1]))
        if call and not same_settings(before, self._transforms()):  # the driver has read or copied them
            self.update_envs(lambda env: None)
        return found

    def _transforms(self) -> list[Any]:
        return [transform for env in self.envs for transform in env_state.transforms(env)]

    def example(self) -> Example | None:
        """A step drawn from the specs, on which a copy of the policy has acted; None if it will not."""
        with suppress(Exception):
            step, act = self._make_step(cloudpickle.loads(cloudpickle.dumps(self.policy)), None)
            step.write(self.driver.specs.full_observation_spec.rand().update(self.driver.specs.rand_action()))
            for array in step.arrays.values():
                np.nan_to_num(array, copy=False, posinf=1, neginf=-1)  # drawn from a half-open space
            if act:
                act(...)
            return example_of(step)
        return None

    def set_hook(self, name: str, hook: Any) -> None:
        setattr(self, name, hook)
        self.hooked = bool(self.pre_collect_hook or self.post_collect_hook)

    def state_dict(self, with_weights: bool) -> dict[str, Any]:
        envs = [env_state.save(env) for env in self.envs]
        weights = named_tensors(self.module) if with_weights else {}
        return {"envs": envs, "weights": {name: tensor.detach().cpu() for name, tensor in weights.items()}}

    def load_state_dict(self, envs: list[Any]) -> None:
        self.needs_reset = True
        for env, state in zip(self.envs, envs):
            env_state.load(env, state)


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
