"""Every use of a private TorchRL or tensordict name. Check this file first after an upgrade."""

from __future__ import annotations

import _signal as raw_signal  # noqa: F401  (`signal` wraps each result in an enum, which takes 50 times as long)
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torchrl.envs as rl
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch._decomp import decomposition_table
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torchrl._utils import seed_generator
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, EnvCreator, GymWrapper, SerialEnv, TensorDictPrimer, Transform, VecNorm, VecNormV2
from torchrl.envs.batched_envs import BatchedEnvBase, _dispatch_caller_parallel
from torchrl.envs.libs import gym as gym_wrappers
from torchrl.envs.transforms._base import _CallableTransform
from torchrl.modules.utils.utils import _compute_missing_env_transforms
from torchrl.weight_update.utils import _resolve_attr


def unchecked_tensordict(
    entries: dict[str, Any],
    batch_size: torch.Size,
    names: Sequence[str | None] | None = None,
    device: torch.device | None = None,
) -> TensorDict:
    """Build one level of a tensordict without validating it, about ten times faster than the constructor."""
    return TensorDict._new_unsafe(entries, batch_size, device, names, False, False, False)


def entries(data: TensorDictBase) -> Any:
    """The (name, value) pairs of one level of a tensordict."""
    return data._tensordict.items() if type(data) is TensorDict else data.items()


def set_unchecked(data: TensorDictBase, key: tuple[str, ...], value: Any) -> None:
    """`data.set`, for a value that is known to have the right shape and device."""
    if type(data) is not TensorDict:
        data.set(key, value)
    elif len(key) == 1:
        data._tensordict[key[0]] = value
    else:
        if key[0] not in data._tensordict:
            data._tensordict[key[0]] = unchecked_tensordict({}, data.batch_size, device=data.device)
        set_unchecked(data._tensordict[key[0]], key[1:], value)


def next_seed(seed: int) -> int:
    """The seed that `EnvBase.set_seed` hands to the following env."""
    return seed_generator(seed)


def resolve(root: Any, path: str) -> Any:
    """Follow a path such as "env.transform[0].loc"."""
    return _resolve_attr(root, path)


def fetched(value: Any) -> Any:
    """An attribute of a `ParallelEnv` is a handle on its workers; this reads the values."""
    return list(value) if isinstance(value, _dispatch_caller_parallel) else value


def expose_weight_sync_schemes(collector: BaseCollector, schemes: dict[str, Any] | None) -> None:
    """Put the schemes where TorchRL's trainers look for them."""
    collector._weight_sync_schemes = schemes


def skip_collation(buffer: ReplayBuffer) -> None:
    """Give a buffer under construction the identity collate function, unless the user chose one."""
    if buffer._init_collate_fn is None:
        buffer._init_collate_fn = _identity


def _identity(data: Any) -> Any:
    return data


def generator_of(sampler: Any) -> torch.Generator | None:
    """The generator that the sampler's buffer was given."""
    return sampler._rng


def count_sample(buffer: ReplayBuffer, windows: int) -> None:
    """Keep the sampling figures of `buffer.stats()`."""
    buffer._sample_call_count_value += 1
    buffer._sampled_item_count_value += windows


def holds_lock_of(buffer: Any) -> bool:
    """Whether this thread is inside one of a stock buffer's methods, as a signal handler can be."""
    lock: Any = vars(buffer).get("_replay_lock")
    return lock is not None and lock._is_owned()


def drop_prefetched(buffer: ReplayBuffer) -> None:
    """Forget the samples that a stock buffer has drawn ahead, which `empty` keeps."""
    with buffer._futures_lock:
        buffer._clear_prefetch_queue_locked()


def replace_hooks(trainer: Any, replace: Callable[[str, Any], Callable[..., Any]]) -> None:
    """Swap each of a trainer's hooks for `replace(stage, hook)`, keeping its place and its timer's name."""
    for name, ops in vars(trainer).items():
        if name.startswith("_") and name.endswith("_ops"):
            for i, (timed, kwargs) in enumerate(ops):
                hook = replace(name[1:].removesuffix("_ops"), timed.__wrapped__)
                ops[i] = trainer._wrap_hook_with_timing(hook, timed.__name__), kwargs


def transforms_needed(env: EnvBase, policy: Any) -> list[Transform]:
    """The `InitTracker` and the policy's primers, less those that `env` has already."""
    return _compute_missing_env_transforms(env, policy)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module does more than its `forward`."""
    return bool(hooks_of(module) or module._compiled_call_impl)


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def namespaces_of(value: Any) -> list[dict[str, Any]]:
    """The tables in which an object's own attributes are looked up."""
    if isinstance(value, torch.nn.Module):
        return [vars(value), value._parameters, value._buffers, value._modules]
    return [vars(value)]


def is_setting(owner: Any, name: str) -> bool:
    """Whether an attribute can decide what a module does in a forward pass, and is none of its weights."""
    unused = ("_backward_", "_is_full_backward_hook", "_state_dict_", "_load_state_dict_", "_compiled_call_impl")
    return not (isinstance(owner, TensorDictBase) or name.startswith(unused) or name in RNN_CACHES)


WEIGHT_TABLES = ("_parameters", "_buffers")
# A recurrent module's list of its weights, which it makes anew whenever a loss has swapped those.
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")


def tensordict_contents(data: TensorDictBase) -> list[Any]:
    """What a tensordict holds, without its caches."""
    return [getattr(data, name) for name in ("_tensordict", "_param_td", "tensordicts") if name in vars(data)]


def chosen_gym_backend() -> str | None:
    return getattr(gym_wrappers.DEFAULT_GYM, "__name__", None)


def validates_distributions() -> bool:
    return torch.distributions.Distribution._validate_args


def schema_of(op: Any) -> Any:
    return op._schema


def decomposition_of(op: Any) -> Callable[..., Any]:
    return decomposition_table[op]


def unrecorded() -> AbstractContextManager[Any]:
    """Hide operators from every `TorchDispatchMode`."""
    return _disable_current_modes()


def calls_by_position(module: TensorDictModule) -> bool:
    """Whether the module's `forward` is `module.module(*inputs)` and nothing else."""
    return module._kwargs is None and module.method is None and not module.method_kwargs


def is_shared_storage(value: Any) -> bool:
    """`TypedStorage.is_shared` would warn every user whose env factory holds a tensor."""
    storage = value._untyped_storage if isinstance(value, torch.TypedStorage) else value
    return isinstance(storage, torch.UntypedStorage) and storage.is_shared()


def share_statistics(source: Any) -> None:
    """Put what the copies of an env, or the envs of a creator, have in common (`VecNorm`) in shared memory."""
    state = source.state_dict() if isinstance(source, EnvCreator) and source._share_memory else []
    for module in source.modules() if isinstance(source, EnvBase) else ():
        if isinstance(module, (VecNorm, VecNormV2)):
            state.append(_statistics(module))
        elif isinstance(module, BatchedEnvBase):
            for member in [*module.create_env_fn, *(vars(module).get("_envs") or ())]:
                share_statistics(member)
    for tensor in tree_leaves(state):
        if isinstance(tensor, torch.Tensor) and not is_lazy(tensor):
            tensor.share_memory_()


def _statistics(norm: Any) -> Any:
    """They are made on the first call, which would leave each copy with its own; so make them now."""
    parent = norm.parent
    blank = parent.full_observation_spec.zero().update(parent.full_reward_spec.zero())
    if isinstance(norm, VecNormV2):
        if norm.stateful:
            norm._maybe_stateful_init(blank)
    else:
        for key in norm.in_keys:
            if key in blank.keys(True):
                norm._init(blank, key)
    return norm.get_extra_state()


def sharing_reducer(value: Any) -> Callable[[Any], Any] | None:
    """How multiprocessing pickles a shared object of this type."""
    return ForkingPickler._extra_reducers.get(type(value))  # type: ignore[attr-defined]


def wrapped_gym_env(env: GymWrapper) -> Any:
    return env._env


INFO_READERS = "_info_dict_reader"  # the attribute of a `GymWrapper` that lists them


def gives_numpy_actions(env: GymWrapper) -> bool:
    return env._convert_actions_to_numpy


def spec_of_space(space: Any) -> Any:
    """The spec that a categorical `GymWrapper` gives this space."""
    with rl.set_gym_backend("gymnasium"):
        return rl.libs.gym._gym_to_torchrl_spec_transform(space, categorical_action_encoding=True)


def keeps_reset_rows(env: SerialEnv) -> bool:
    """Whether a reset of some members gives each other member's row as its last reset left it."""
    return bool(env._use_buffers)


def serial_members(env: SerialEnv) -> list[EnvBase]:
    if env.is_closed:
        env.start()
    return env._envs


def step_includes_reset(env: EnvBase, transforms: Sequence[Transform]) -> bool:
    """Whether `step_and_maybe_reset` does more than `step`, `step_mdp` and `maybe_reset` in a row."""
    core = env
    while isinstance(core, rl.TransformedEnv):
        core = core.base_env
    return (
        env.__dict__.get("_torchrl_native_autoreset", False)
        or core._post_step_mdp_hooks is not None
        or any(type(t)._post_step_mdp_hooks is not Transform._post_step_mdp_hooks for t in transforms)
    )


def has_own_step(env: EnvBase) -> bool:
    return _overrides(env, "step", "step_mdp", "_step_mdp", "_step_proc_data")


def has_own_step_and_reset(env: EnvBase) -> bool:
    return _overrides(env, "step_and_maybe_reset", "_step_and_maybe_reset", "_compiled_step_and_maybe_reset")


def _overrides(env: EnvBase, *names: str) -> bool:
    return any(vars(env).get(own, getattr(type(env), own, None)) is not getattr(EnvBase, own, None) for own in names)


def step_as_base(env: EnvBase, data: TensorDictBase) -> TensorDictBase:
    """Step the env as a `TransformedEnv` steps its base."""
    return env._complete_done(env.full_done_spec, env._step(data))


def reset_as_base(env: EnvBase, request: TensorDictBase | None) -> TensorDictBase:
    options = {"set_state": False} if env._supports_set_state else {}
    return env._complete_done(env.full_done_spec, env._reset(request, **options))


def skipped_step(env: EnvBase, data: TensorDictBase) -> TensorDictBase:
    return env._skip_tensordict(data)


# What a `TransformedEnv` calls before a step, after it, before a reset and after it.
PHASES = ("inverse", "step", "prepare", "reset")


def call_of(transform: Transform, phase: str) -> Callable[[Any, Any], TensorDictBase] | None:
    """What the transform does in a phase, as `call(context, data)`; None if it does nothing."""
    kind = type(transform)

    def overrides(*names: str) -> bool:
        return any(name in vars(transform) or getattr(kind, name) is not getattr(Transform, name) for name in names)

    if phase == "step":
        return transform._step if transform.in_keys or overrides("_step", "_call") else None
    if phase == "reset":
        own = partial(_reset_frames, transform) if kind is rl.CatFrames else transform._reset
        return own if overrides("_reset") else None
    if phase == "prepare":
        prepares = transform.call_before_env_reset if kind is TensorDictPrimer else overrides("_reset_env_preprocess")
        return partial(_prepare_reset, transform) if prepares or transform.enable_inv_on_reset else None
    if kind in (rl.CatFrames, rl.DoubleToFloat, rl.DTypeCastTransform, rl.RenameTransform, _CallableTransform):
        inverts = getattr(transform, "as_inverse", False)
    else:
        inverts = transform.inverse if kind is rl.ExcludeTransform else overrides("_inv_call", "inv")
    alone = overrides("inv") and transform.container.transform is transform  # a `Compose` passes `inv` over
    invert = transform.inv if alone else transform._inv_call
    return (lambda _, data: invert(data)) if inverts or transform.in_keys_inv else None


def sees_the_step_before(transform: Transform) -> bool:
    """Most transforms, and all functions, are given only the next step."""
    return getattr(transform._step, "__func__", None) is not Transform._step


def _prepare_reset(transform: Transform, _: Any, request: TensorDictBase) -> TensorDictBase:
    prepared = transform._reset_env_preprocess(None if request.is_empty() else request)
    return request if prepared is None else prepared


def _reset_frames(frames: Any, request: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
    """`CatFrames._reset`, without the indexing by a mask that would keep a reset of some envs from being traced."""
    ended = request.get("_reset", None)
    if ended is None or ended.numel() == 1 or frames.reset_key != "_reset":
        return frames._reset(request, data)
    buffers = [getattr(frames, f"_cat_buffers_{key}") for key in frames.in_keys]
    earlier = [buffer.clone() for buffer in buffers]
    data = frames._reset(request.exclude("_reset"), data)
    for key, buffer, old in zip(frames.out_keys, buffers, earlier):
        kept = torch.where(ended.reshape(*request.shape, *[1] * (buffer.ndim - request.ndim)), buffer, old)
        buffer.copy_(kept)
        data.set(key, kept)
    return data


def is_episode_buffer(name: str) -> bool:
    """Whether a transform's buffer holds frames of the episode in progress, as those of `CatFrames` do."""
    return "_cat_buffers_" in name


def unbound_copy(transform: Transform) -> Transform:
    """A copy of a transform that can be given another env, of another batch size."""
    copy = transform.clone()
    for name, buffer in transform.named_buffers(recurse=False):
        if is_lazy(buffer) or is_episode_buffer(name):
            empty = torch.nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
            setattr(copy, name, empty)
    if isinstance(copy, TensorDictPrimer):
        copy.expand_specs = True
    return copy


class SpecsOnly(EnvBase):
    """Specs, repeated along `lead`. It gives transforms a parent while a driver does the stepping."""

    def __init__(self, lead: Sequence[int], shape: Sequence[int] = (), device: Any = None, **specs: Any) -> None:
        super().__init__(batch_size=torch.Size((*lead, *shape)), device=device)
        for name, spec in specs.items():
            setattr(self, f"full_{name}_spec", spec.expand(self.batch_size).clone())

    @classmethod
    def like(cls, env: EnvBase, lead: Sequence[int] = (), **replaced: Any) -> SpecsOnly:
        specs = {
            name: getattr(env, f"full_{name}_spec") for name in ("observation", "state", "action", "reward", "done")
        }
        return cls(lead, env.batch_size, env.device, **specs | replaced)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this env only carries specs; its driver steps the real ones")

    _reset = _set_seed = _step


def is_compiled(value: Any) -> bool:
    """Whether `torch.compile` has wrapped this module or function, the module's `forward`, or its function."""
    attributes = getattr(value, "__dict__", {})
    wrapped = (value, attributes.get("forward"), attributes.get("module"))
    return bool(attributes.get("_compiled_call_impl")) or any(
        hasattr(own, "_torchdynamo_orig_callable") for own in wrapped
    )


def has_sample_unit(buffer: ReplayBuffer) -> bool:
    return buffer._sample_unit is not None


def pins_memory(buffer: ReplayBuffer) -> bool:
    return bool(buffer._pin_memory)


def transform_of(buffer: ReplayBuffer) -> Transform | None:
    """The buffer's transform, unless it is empty. `len(buffer.transform)` takes 2 µs."""
    return buffer._transform if buffer._transform._modules["transforms"]._modules else None


def call_with_weights(module: torch.nn.Module, weights: TensorDictBase, call: Callable[[], Any]) -> Any:
    """`call()` inside `weights.to_module(module)`, without the cost of building a tensordict to swap back."""
    slots: list[tuple[dict[str, Any], str, Any, Any]] = []

    def find_slots(owner: Any, level: TensorDictBase) -> bool:
        for name, value in entries(level):
            if name in owner._modules:
                if type(value) is not TensorDict or not find_slots(owner._modules[name], value):
                    return False
                continue
            table = owner._parameters if name in owner._parameters else owner._buffers
            if type(table) is not dict or name not in table or isinstance(owner, TensorDictBase):
                return False
            slots.append((table, name, value, table[name]))
        return True

    if torch.compiler.is_compiling() or not find_slots(module, getattr(weights, "_param_td", weights)):
        with weights.to_module(module, preserve_module_state=False):
            return call()
    try:
        for table, name, new, _ in slots:
            table[name] = new
        return call()
    finally:
        for table, name, _, old in slots:
            table[name] = old
