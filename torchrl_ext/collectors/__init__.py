"""Collectors whose batches keep one row per worker."""

from torchrl_ext.collectors.collector import MultiSyncCollector, WaitResetCollector
from torchrl_ext.collectors.protocol.messages import WorkerError

__all__ = ["MultiSyncCollector", "WaitResetCollector", "WorkerError"]
