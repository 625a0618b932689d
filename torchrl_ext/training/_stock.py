"""The private TorchRL names that `prepare_trainer` needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Hook = Callable[..., Any]


def replace_hooks(trainer: Any, replace: Callable[[str, Hook], Hook]) -> None:
    """Swap each of a trainer's hooks for `replace(stage, hook)`, keeping its place and its timer's name."""
    for name, ops in vars(trainer).items():
        if name.startswith("_") and name.endswith("_ops"):
            for i, (timed, kwargs) in enumerate(ops):
                hook = replace(name[1:].removesuffix("_ops"), timed.__wrapped__)
                ops[i] = trainer._wrap_hook_with_timing(hook, timed.__name__), kwargs


def drop_prefetched(buffer: Any) -> None:
    """Forget the samples that a stock buffer has drawn ahead, which `empty` keeps."""
    with buffer._futures_lock:
        buffer._clear_prefetch_queue_locked()
