"""The collectors' keywords, as they were given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType

Device = torch.device | str | int | None


@dataclass(frozen=True, kw_only=True)
class Keywords:
    """Args:
    frames_per_batch: steps in a batch, split evenly among the envs and rounded up; or one number per worker.
    total_frames: real steps after which iterating or running free ends. -1 is endless.
    envs_per_worker: envs that share a process and one policy call. They add a batch dimension.
    engine: "auto" traces policies and transforms where that is safe; "torch" never does.
    info_keys: values of a gymnasium env's `info` to store as observations, or a mapping from them to defaults.
    overlap: collect the next batch while the caller trains. It is at most one update behind.
    batched_inference: one process holds the policy, and answers the waiting workers in one call.
    preemptive_threshold: the share of workers whose full rows make a batch due. The others leave a bubble.
    min_steps: with preemption, also wait until every row has this many steps.
    timeout: seconds after which a silent env call or a frozen worker is a failure.
    on_failure: "raise" a `WorkerError`, or "restart" the worker, whose row is a bubble meanwhile.
    backend: where workers run: each in a "process", "inline" in the caller for debuggers, or on "ray".
    remote_configs: Ray's actor options, as one dict or one per worker.
    progress: show a progress bar.
    replay_buffer: a buffer, or a list of shards, that gets the real steps in place of the caller. See `start`.
    max_segment_length: in the replay, truncate episodes after this many steps, and go on in the next shard.
    num_workers: how many workers run a `create_env_fn` that is no list.
    create_env_kwargs: keywords for the env's factory, as one dict or one per worker.
    policy_factory: builds the policy where it runs; one, or one per worker. `policy` then supplies weights only.
    device: the default of the three devices below. Each can also be a list, with one per worker.
    policy_device: where the policy runs.
    env_device: where a TorchRL env runs.
    storing_device: where batches land.
    max_frames_per_traj: truncate episodes after this many steps.
    init_random_frames: replace the policy's actions with random ones until this many steps are collected.
    reset_at_each_iter: begin each batch with new episodes.
    exploration_type: TorchRL's `ExplorationType` under which the policy acts.
    postproc: a function from each batch to the one that is delivered. It runs in the caller's process.
    split_trajs: deliver `[trajectories, time]`, padded with bubbles.
    set_truncated: cut every row at its end.
    compact_obs: leave the observations and state under "next" out.
    cat_results: "stack" the workers' rows, or join them along dimension 0 or -1.
    trajs_per_batch: deliver this many whole episodes at a time.
    traj_format: those episodes "padded" to `[episodes, time]`, or "cat" along time.
    replay_write_mode: write each "rollout" to the replay, or each whole "trajectory".
    update_at_each_batch: follow `policy` unasked. With False, only `update_policy_weights_` sends weights.
    weight_sync_schemes: TorchRL's, for "policy". `NoWeightSyncScheme` stops updates; the others change nothing.
    track_policy_version: add "policy_version", which counts the updates before the one that chose each action.
    compile_policy: True or keywords for `torch.compile`, and "warmup", for a policy that runs in torch.
    trust_policy: call the policy with a tensordict, whatever its signature says.
    num_threads: torch's threads in the caller's process. By default they are left alone.
    num_sub_threads: torch's threads in each worker.
    init_fn: called in each worker before its envs are built.
    pre_collect_hook: called in each worker before each of its rows.
    post_collect_hook: called with each row where it was collected. If no row can be short, its changes are kept.
    """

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


def shows_keywords[F: Callable[..., Any]](without: Collection[str] = ()) -> Callable[[F], F]:
    """For `help`, put the keywords into the signature and the docstring of a constructor that takes `**keywords`."""

    def show(constructor: Any) -> Any:
        signature = inspect.signature(constructor)
        *own, others = signature.parameters.values()
        shown = [parameter for name, parameter in NAMES.items() if name not in without]
        constructor.__signature__ = signature.replace(parameters=[*own, *shown, others])
        lines = inspect.cleandoc(Keywords.__doc__ or "").splitlines()[1:]
        entries = [f"    {line}" for line in lines if line.split(":")[0] not in without]
        constructor.__doc__ = "\n".join([inspect.cleandoc(constructor.__doc__ or ""), *entries])
        return constructor

    return show
