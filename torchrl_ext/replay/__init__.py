"""Sequence replay on memory-mapped files, shared by any number of processes (see docs/replay.md)."""

from torchrl_ext.replay.buffer import SequenceReplayBuffer, TransitionReplayBuffer
from torchrl_ext.replay.sampler import SequenceSampler
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.writer import SequenceWriter

__all__ = ["SequenceReplayBuffer", "SequenceSampler", "SequenceStorage", "SequenceWriter", "TransitionReplayBuffer"]
