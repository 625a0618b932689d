"""Collectors whose batches keep one row per worker."""

from torchrl_ext.collectors.collector import Collector, MultiSyncCollector, WaitResetCollector
from torchrl_ext.collectors.protocol.messages import WorkerError

__all__ = ["Collector", "MultiSyncCollector", "WaitResetCollector", "WorkerError"]
