"""Fast worker-indexed collectors and memmapped sequence replay for TorchRL."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("Sequence"):
        return getattr(import_module("torchrl_ext.replay"), name)
    if name in ("R2D2Loss", "prepare_trainer"):
        return getattr(import_module("torchrl_ext.training"), name)
    if name in ("MultiSyncCollector", "WaitResetCollector", "WorkerError"):
        return getattr(import_module("torchrl_ext.collectors"), name)
    if name == "episode_ended":
        return getattr(import_module("torchrl_ext.batch"), name)
    raise AttributeError(name)
