"""Turn a collector's keywords into the few frozen objects that the rest of the package works with."""

from __future__ import annotations

import importlib.util
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrl_ext._private import share_statistics
from torchrl_ext.checks import real, whole
from torchrl_ext.collectors import arguments as check
from torchrl_ext.collectors.backends.inline import InlineBackend
from torchrl_ext.collectors.backends.process import ProcessBackend
from torchrl_ext.collectors.changes import PolicyChanges
from torchrl_ext.collectors.envs.choose import is_env
from torchrl_ext.collectors.keywords import Keywords
from torchrl_ext.collectors.output.feed import Feed
from torchrl_ext.collectors.output.formats import Format
from torchrl_ext.collectors.parent.scheduler import BatchRule
from torchrl_ext.collectors.parent.weights import Source
from torchrl_ext.collectors.protocol.channel import Backend
from torchrl_ext.collectors.protocol.messages import Settings, WorkerSpec
from torchrl_ext.collectors.protocol.options import current_options
from torchrl_ext.collectors.protocol.pickling import PolicyCopy, export_gym_registry
from torchrl_ext.collectors.protocol.weights import named_tensors


@dataclass(frozen=True)
class Kind:
    """What sets the collector classes apart."""

    wait_reset: bool = False
    rejoin: bool = True
    spares: int = 0
    in_place: bool = False  # the one worker uses the caller's own env and policy


@dataclass(frozen=True)
class Plan:
    specs: list[list[WorkerSpec]]  # per worker: its own, then its spares'
    sources: list[Source | None]  # per worker: where its weights come from
    settings: Settings
    frames_per_batch: int
    rule: BatchRule
    format: Format
    feed: Feed | None
    direct: bool  # when running free, the workers write to the replay themselves


def make_plan(create_env_fn: Any, policy: Any, given: Keywords, kind: Kind) -> Plan:
    factories = _factories(create_env_fn, given.num_workers, kind)
    workers = len(factories)
    if check.is_sequence(given.frames_per_batch):
        frames = check.per_worker("frames_per_batch", given.frames_per_batch, workers)
        frames = [whole("frames_per_batch", own, 1) for own in frames]
        total = sum(frames)
    else:
        total = whole("frames_per_batch", given.frames_per_batch, 1)
        frames = [math.ceil(total / workers)] * workers

    threshold = 1.0 if given.preemptive_threshold is None else given.preemptive_threshold
    quorum = max(math.ceil(real("preemptive_threshold", threshold, 0, 1) * workers - 1e-9), 1)
    rule = BatchRule(quorum, whole("min_steps", given.min_steps, 0), kind.wait_reset)
    settings = _settings(given, kind, preempted=quorum < workers)
    if kind.spares and settings.envs_per_worker > 1:
        raise ValueError("spares needs envs_per_worker=1")
    if rule.min_steps > math.ceil(max(frames) / settings.envs_per_worker):
        raise ValueError(f"min_steps={rule.min_steps} is more than a row holds")
    format, feed = _format(given, workers, kind), _feed(given)
    if feed and format.split_trajs:
        raise ValueError("split_trajs cannot go with replay_buffer, which is given real steps only")
    if feed and feed.keeps_rows and (settings.rows_may_be_short or format.whole_episodes or len(feed.shards) > 1):
        raise ValueError("rows of unequal length need a replay_buffer with one-dimensional storage (ndim=1)")
    direct = bool(feed and feed.live and given.backend == "process" and replace(format, device=None) == Format())

    makers = check.callables("policy_factory", check.per_worker("policy_factory", given.policy_factory, workers))
    policies = check.callables("policy", check.per_worker("policy", policy, workers))
    kwargs = check.per_worker("create_env_kwargs", given.create_env_kwargs, workers)
    if not all(own is None or isinstance(own, Mapping) for own in kwargs):
        raise TypeError("create_env_kwargs must be a dict, or one dict per worker")
    policy_devices = check.devices("policy_device", given.policy_device, given.device, workers)
    env_devices = check.devices("env_device", given.env_device, given.device, workers)
    sent, sources = _policies(policies, makers, policy_devices[0], kind.in_place, share=given.backend != "ray")
    registry, copies = export_gym_registry(), Counter(map(id, factories))
    envs_per_row = (1 + kind.spares) * settings.envs_per_worker
    specs = [
        [
            WorkerSpec(
                worker=i,
                serial=copy * workers + i,
                processes=(1 + kind.spares) * workers,
                make_env=factories[i],
                env_kwargs=kwargs[i] or {},
                shared_instance=is_env(factories[i]) and copies[id(factories[i])] * envs_per_row > 1,
                frames=frames[i],
                policy=sent[i],
                make_policy=makers[i],
                policy_device=policy_devices[i],
                env_device=env_devices[i],
                settings=settings,
                feed=feed if direct else None,
                gym_registry=registry,
            )
            for copy in range(1 + kind.spares)
        ]
        for i in range(workers)
    ]
    return Plan(specs, sources, settings, total, rule, format, feed, direct)


def _factories(factories: Any, workers: int | None, kind: Kind) -> list[Any]:
    if not check.is_sequence(factories):
        if workers is None and not is_env(factories):
            raise ValueError("pass a list of env factories, one per worker, or one factory and num_workers")
        factories = [factories] * (1 if workers is None else whole("num_workers", workers, 1))
    elif not len(factories):
        raise ValueError("create_env_fn is empty; a collector needs at least one worker")
    for factory in factories:
        if not callable(factory) and not is_env(factory):
            raise TypeError(f"create_env_fn must hold functions that build an env, got {type(factory).__name__}")
        if not kind.in_place:
            share_statistics(factory)
    return list(factories)


def _policies(
    policies: list[Any], makers: list[Any], device: torch.device | None, in_place: bool, share: bool
) -> tuple[list[Any], list[Source | None]]:
    """What each worker is given of the policy, and where its weights come from. A factory takes precedence."""
    made: dict[tuple[int, bool], tuple[Any, Source | None]] = {}
    for policy, maker in zip(policies, makers):
        if policy is None or (id(policy), bool(maker)) in made:
            continue
        own = PolicyCopy.of(policy)
        if in_place and not maker and _is_on(own.module, device):
            made[id(policy), False] = own, Source(own.module, live=True)
            continue
        check.initialised(own.module)
        if maker:
            made[id(policy), True] = None, Source(own.module)
            continue
        try:
            packed = own.pack(share)
        except Exception as error:
            raise TypeError(f"the policy cannot be pickled ({error}); build it with policy_factory=") from error
        made[id(policy), False] = packed, Source(own.module, PolicyChanges(own))
    pairs = [made.get((id(policy), bool(maker)), (None, None)) for policy, maker in zip(policies, makers)]
    return [sent for sent, _ in pairs], [source for _, source in pairs]


def _is_on(module: torch.nn.Module, device: torch.device | None) -> bool:
    if device is None:
        return True
    indexed = torch.empty(0, device=device).device
    return all(tensor.device == indexed for tensor in named_tensors(module).values())


def _settings(given: Keywords, kind: Kind, preempted: bool) -> Settings:
    if given.timeout is not None and not float(given.timeout) > 0:
        raise ValueError(f"timeout must be a positive number of seconds or None, got {given.timeout!r}")
    if given.timeout is not None and given.backend == "inline":
        raise ValueError('timeout cannot interrupt a worker of backend="inline"')
    if not isinstance(given.track_policy_version, bool):
        raise TypeError("track_policy_version must be True or False; the collector counts the versions")
    if check.one_of("overlap", given.overlap, (True, False)) and given.backend == "inline":
        raise ValueError('overlap needs workers that run while the caller trains, which backend="inline" has not')
    if check.one_of("batched_inference", given.batched_inference, (True, False)) and given.backend != "process":
        raise ValueError('batched_inference needs workers in local processes: backend="process"')
    restart = check.one_of("on_failure", given.on_failure, ("raise", "restart")) == "restart"
    for name in ("init_fn", "pre_collect_hook", "post_collect_hook"):
        check.callables(name, [getattr(given, name)])
    return Settings(
        envs_per_worker=whole("envs_per_worker", given.envs_per_worker, 1),
        traces=check.one_of("engine", given.engine, ("auto", "torch")) == "auto",
        batched_inference=given.batched_inference,
        info_keys=check.info_keys(given.info_keys),
        in_place=kind.in_place,
        wait_reset=kind.wait_reset,
        one_episode=kind.spares > 0 or not kind.rejoin,
        rows_may_be_short=preempted or kind.wait_reset or restart,
        timeout=None if given.timeout is None else float(given.timeout),
        max_frames_per_traj=check.limit("max_frames_per_traj", given.max_frames_per_traj),
        exploration_type=check.exploration_type(given.exploration_type),
        track_policy_version=given.track_policy_version or given.overlap,
        compile_policy=check.compile_options(given.compile_policy),
        trust_policy=bool(given.trust_policy),
        threads=whole("num_sub_threads", given.num_sub_threads, 1),
        options=current_options(),
        init_fn=given.init_fn,
        pre_collect_hook=given.pre_collect_hook,
        post_collect_hook=None if kind.in_place else given.post_collect_hook,
    )


def _format(given: Keywords, workers: int, kind: Kind) -> Format:
    common = (
        given.env_device if given.device is None and str(given.env_device) == str(given.policy_device) else given.device
    )
    devices = set(check.devices("storing_device", given.storing_device, common, workers))
    device = devices.pop() if len(devices) == 1 else torch.device("cpu")  # as stock does with unlike devices
    cat = check.one_of("cat_results", given.cat_results, (None, "stack", 0, -1))
    trajectories = None if given.trajs_per_batch is None else whole("trajs_per_batch", given.trajs_per_batch, 1)
    if check.one_of("traj_format", given.traj_format, (None, "padded", "cat")) == "cat" and not trajectories:
        raise ValueError("traj_format needs trajs_per_batch")
    return Format(
        worker_dim=not kind.in_place,
        whole_episodes=bool(trajectories or given.replay_write_mode == "trajectory"),
        cat_results=None if cat == "stack" or given.replay_buffer is not None else cat,
        split_trajs=bool(given.split_trajs),
        set_truncated=bool(given.set_truncated),
        compact_obs=bool(given.compact_obs),
        trajs_per_batch=trajectories,
        traj_format=given.traj_format or "padded",
        postproc=check.callables("postproc", [given.postproc])[0],
        post_collect_hook=given.post_collect_hook if kind.in_place else None,
        device=device,
    )


def _feed(given: Keywords) -> Feed | None:
    check.one_of("replay_write_mode", given.replay_write_mode, (None, "rollout", "trajectory"))
    segment = given.max_segment_length
    if given.replay_buffer is None:
        if segment is not None or given.replay_write_mode:
            raise ValueError("max_segment_length and replay_write_mode need replay_buffer")
        return None
    shards = list(given.replay_buffer) if check.is_sequence(given.replay_buffer) else [given.replay_buffer]
    if not shards or not all(hasattr(shard, "extend") and hasattr(shard, "sample") for shard in shards):
        raise TypeError("replay_buffer must be a replay buffer, or a list of them")
    return Feed(shards, None if segment is None else whole("max_segment_length", segment, 1))


def make_backend(given: Keywords, plan: Plan) -> Backend:
    if check.one_of("backend", given.backend, ("process", "inline", "ray")) != "ray":
        if given.remote_configs is not None:
            raise ValueError('remote_configs needs backend="ray"')
        return ProcessBackend() if given.backend == "process" else InlineBackend()
    require_extra("ray", "ray", 'backend="ray"')
    from torchrl_ext.collectors.backends.ray import RayBackend

    return RayBackend(
        check.per_worker("remote_configs", given.remote_configs or {}, len(plan.specs)), len(plan.specs[0])
    )


def require_extra(module: str, extra: str, feature: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(
            f"{feature} needs {module}: install torchrl_ext with its `{extra}` extra, torchrl_ext[{extra}]"
        )
