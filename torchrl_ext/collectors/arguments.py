"""Check a collector's arguments, before any worker starts."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torchrl.envs import ExplorationType
from torchrl.weight_update import (
    MultiProcessWeightSyncScheme,
    NoWeightSyncScheme,
    RayWeightSyncScheme,
    SharedMemWeightSyncScheme,
)

from torchrl_ext.batch import Key, as_key
from torchrl_ext.checks import whole
from torchrl_ext.collectors.protocol.weights import named_tensors

# Stock keywords that cannot change the result here.
_WITHOUT_EFFECT = ("auto_register_policy_transforms", "no_cuda_sync", "trajs_per_write", "use_buffers", "worker_idx")
# Stock keywords that are accepted only with these values, and what to do instead.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "collector_class": ((None,), "workers run this package's own loop; use transforms, hooks or postproc"),
    "cudagraph_policy": ((None, False), 'use compile_policy={"mode": "reduce-overhead"}'),
    "extend_buffer": ((None, True), "rows are always written whole; lower frames_per_batch to write sooner"),
    "reset_when_done": ((None, True), "an env is always reset when done; mask its done flags with a transform"),
    "sync": ((None, True), "for asynchronous collection, pass replay_buffer= and call start()"),
    "weight_recv_schemes": ((None, {}), "call update_policy_weights_() with the weights that you receive"),
    "weight_updater": ((None,), "call update_policy_weights_(), which also takes worker_ids="),
}
# Keywords about workers, and the values with which `Collector` accepts them.
ONE_PROCESS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("backend_options", "cat_results", "interruptor", "remote_configs", "sync", "timeout"), (None,)),
    **dict.fromkeys(("num_collectors", "num_workers", "preemptive_threshold"), (None, 1)),
    **dict.fromkeys(("overlap", "batched_inference"), (None, False)),
    "backend": (None, "direct", "inline"),
    "on_failure": (None, "raise"),
}
# How stock keywords that are not settings here read as attributes, unless they were given.
STOCK_ATTRIBUTES = {
    **dict.fromkeys(("extend_buffer", "reset_when_done", "track_traj_ids"), True),
    **dict.fromkeys(("cudagraphed_policy", "no_cuda_sync", "return_same_td"), False),
    **dict.fromkeys(("collector_class", "interruptor", "trajs_per_write", "use_buffers"), None),
}
_OWN_TRANSPORT = (MultiProcessWeightSyncScheme, RayWeightSyncScheme, SharedMemWeightSyncScheme)


def check_other_keywords(keywords: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in keywords.items():
        if name in _REFUSED and value not in _REFUSED[name][0]:
            raise ValueError(f"{name}={value!r} is not supported: {_REFUSED[name][1]}")
        if name in ("rejoin", "spares"):
            raise TypeError(f"{name} is a keyword of WaitResetCollector")
        if name not in _REFUSED and name not in _WITHOUT_EFFECT:
            close = difflib.get_close_matches(name, known, 1)
            raise TypeError(f"unknown keyword {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def for_one_process(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `Collector`, less those that only it takes and that cannot change the result."""
    for name, allowed in ONE_PROCESS.items():
        if keywords.get(name) not in allowed:
            raise ValueError(f"Collector runs in the caller's process, so {name} needs MultiSyncCollector")
    without_effect = (*ONE_PROCESS, "return_same_td", "track_traj_ids")
    return {name: value for name, value in keywords.items() if name not in without_effect}


def is_sequence(value: Any) -> bool:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def limit(name: str, value: Any) -> int | None:
    """A positive integer, or None where stock TorchRL reads no limit: None, infinity or a negative number."""
    unlimited = value is None or (isinstance(value, numbers.Real) and (value < 0 or value == math.inf))
    return None if unlimited else whole(name, value, 0)


def one_of(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")
    return value


def per_worker(name: str, value: Any, workers: int) -> list[Any]:
    if not is_sequence(value):
        return [value] * workers
    if len(value) != workers:
        raise ValueError(f"{name} has {len(value)} entries for {workers} workers")
    return list(value)


def callables(name: str, values: Sequence[Any]) -> list[Any]:
    for value in values:
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be callable, got {type(value).__name__}")
    return list(values)


def info_keys(keys: Any) -> dict[Key, Any]:
    """One name, several, or a mapping from each to its default. A nested value is named by a tuple."""
    keys = [keys] if isinstance(keys, str) else keys or ()
    try:
        return {as_key(key): keys[key] if isinstance(keys, Mapping) else None for key in keys}
    except TypeError:
        raise TypeError(f"info_keys must hold names in the env's info, got {keys!r}") from None


def exploration_type(value: Any) -> Any:
    return None if value is None else ExplorationType(str(getattr(value, "value", value)).lower())


def compile_options(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    return {} if value else None


def devices(name: str, value: Any, default: Any, workers: int) -> list[torch.device | None]:
    chosen = per_worker(name, default if value is None else value, workers)
    return [None if device is None else torch.device(device) for device in chosen]


def initialised(module: torch.nn.Module) -> None:
    for name, tensor in named_tensors(module).items():
        if is_lazy(tensor):
            raise ValueError(f"the policy's {name} is not initialised yet; run the policy once first")


def sends_weights(schemes: Mapping[str, Any] | None) -> bool:
    """Stock schemes that only choose a transport give way to this package's own."""
    for name, scheme in (schemes or {}).items():
        if name.split(".")[0] != "policy":
            raise ValueError(f"weight_sync_schemes[{name!r}] is not supported: change envs with update_envs()")
        if type(scheme) not in (*_OWN_TRANSPORT, NoWeightSyncScheme):
            raise ValueError(
                f"weight_sync_schemes[{name!r}]: {type(scheme).__name__} is not supported; "
                "leave it out, and call update_policy_weights_()"
            )
    return type((schemes or {}).get("policy")) is not NoWeightSyncScheme
