"""The part of an env that a checkpoint keeps: the state of its transforms, such as running statistics."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, SerialEnv, Transform, TransformedEnv

from torchrl_ext._private import is_episode_buffer, serial_members
from torchrl_ext.collectors.envs.known import flatten


def save(env: Any) -> list[Any]:
    """Plain dicts and tensors, which `torch.load` accepts."""
    return [_plain(_state(part)) for part in _parts(env)]


def load(env: Any, states: Sequence[Any]) -> None:
    parts = _parts(env)
    if len(parts) != len(states):
        raise ValueError("the saved state comes from an env with other transforms")
    for part, state in zip(parts, states):
        if state:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*VecNorm")  # that it has not run yet
                part.load_state_dict(_kept_shared(state, _state(part)), strict=False)


def transforms(env: Any) -> list[Transform]:
    """All of the env's transforms, also those of a `SerialEnv`'s members."""
    return [leaf for part in _parts(env) if isinstance(part, Transform) for leaf in flatten(part)]


def _parts(env: Any) -> list[Any]:
    if isinstance(env, TransformedEnv):
        return [env.transform, *_parts(env.base_env)]
    if type(env) is SerialEnv:
        return [part for member in serial_members(env) for part in _parts(member)]
    return [env] if isinstance(env, EnvBase) else []


def _state(part: Any) -> Any:
    return part.state_dict(keep_vars=True) if isinstance(part, Transform) else part.state_dict()


def _plain(state: Any) -> Any:
    if isinstance(state, (Mapping, TensorDictBase)):
        return {key: _plain(own) for key, own in state.items() if not is_episode_buffer(key) and not is_lazy(own)}
    return state.detach().cpu().clone() if isinstance(state, torch.Tensor) else state


def _kept_shared(state: Any, current: Any) -> Any:
    """The saved state, written into those of the current tensors that other workers use too."""
    if isinstance(state, Mapping) and isinstance(current, (Mapping, TensorDictBase)):
        return {key: _kept_shared(value, current.get(key, None)) for key, value in state.items()}
    shared = isinstance(current, torch.Tensor) and not is_lazy(current) and current.is_shared()
    return current.copy_(state) if shared else state
