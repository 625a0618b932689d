"""Fast worker-indexed collectors and memmapped sequence replay for TorchRL."""

from torchrl_ext.batch import episode_ended, real_steps
from torchrl_ext.collectors import Collector, MultiSyncCollector, WaitResetCollector, WorkerError
from torchrl_ext.replay import (
    SequenceReplayBuffer,
    SequenceSampler,
    SequenceStorage,
    SequenceWriter,
    TransitionReplayBuffer,
)
from torchrl_ext.training import R2D2Loss, prepare_trainer

__all__ = [
    "Collector",
    "MultiSyncCollector",
    "R2D2Loss",
    "SequenceReplayBuffer",
    "SequenceSampler",
    "SequenceStorage",
    "SequenceWriter",
    "TransitionReplayBuffer",
    "WaitResetCollector",
    "WorkerError",
    "episode_ended",
    "prepare_trainer",
    "real_steps",
]
