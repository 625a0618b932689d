"""The collectors' keywords, as they were given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType

Device = torch.device | str | int | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Keywords:
    """docs/collectors.md describes those that are new, and docs/migrating.md those that TorchRL has too."""

    frames_per_batch: int | Sequence[int]
    total_frames: int | None = -1
    envs_per_worker: int = 1
    engine: Literal["auto", "torch"] = "auto"
    info_keys: str | Sequence[Any] | Mapping[Any, Any] = ()
    overlap: bool = False
    batched_inference: bool = False
    preemptive_threshold: float | None = 1.0
    min_steps: int = 0
    timeout: float | None = None
    on_failure: Literal["raise", "restart"] = "raise"
    backend: Literal["process", "inline", "ray"] = "process"
    remote_configs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    progress: bool = False
    replay_buffer: Any = None
    max_segment_length: int | None = None
    num_workers: int | None = None
    create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    policy_factory: Callable[[], Any] | Sequence[Callable[[], Any]] | None = None
    device: Device | Sequence[Device] = None
    policy_device: Device | Sequence[Device] = None
    env_device: Device | Sequence[Device] = None
    storing_device: Device | Sequence[Device] = None
    max_frames_per_traj: int | None = None
    init_random_frames: int | None = None
    reset_at_each_iter: bool = False
    exploration_type: ExplorationType | None = ExplorationType.RANDOM
    postproc: Callable[[TensorDictBase], TensorDictBase] | None = None
    split_trajs: bool | None = False
    set_truncated: bool = False
    compact_obs: bool = False
    cat_results: Literal["stack", 0, -1] | None = None
    trajs_per_batch: int | None = None
    traj_format: Literal["padded", "cat"] | None = None
    replay_write_mode: Literal["rollout", "trajectory"] | None = None
    update_at_each_batch: bool = True
    weight_sync_schemes: dict[str, Any] | None = None
    track_policy_version: bool = False
    compile_policy: bool | Mapping[str, Any] | None = None
    trust_policy: bool | None = None
    num_threads: int | None = None
    num_sub_threads: int = 1
    init_fn: Callable[[], Any] | None = None
    pre_collect_hook: Callable[[], Any] | None = None
    post_collect_hook: Callable[[TensorDictBase], Any] | None = None


NAMES = inspect.signature(Keywords).parameters


def shows_keywords(constructor: _Function) -> _Function:
    """Put the keywords into the signature of a constructor that takes them as `**keywords`, for `help`."""
    signature = inspect.signature(constructor)
    *own, others = signature.parameters.values()
    constructor.__signature__ = signature.replace(parameters=[*own, *NAMES.values(), others])  # type: ignore[attr-defined]
    return constructor
