"""Writes to a replay buffer that are ready, and are made where no other lock of the collector is held."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from tensordict import TensorDictBase

from torchrl_ext._private import holds_lock_of


class Backlog:
    """A write waits for the learner's `sample`, inside which a signal handler may be waiting for the collector."""

    def __init__(self, shards: Sequence[Any]) -> None:
        self._shards = shards
        self._writes: deque[tuple[Any, TensorDictBase]] = deque()
        self._lock = threading.RLock()

    def add(self, shard: Any, data: TensorDictBase) -> None:
        self._writes.append((shard, data))

    def flush(self) -> bool:
        """Returns when all is written; or at once with False, if this thread itself keeps writes from going on."""
        if any(map(holds_lock_of, self._shards)):
            return False
        with self._lock:
            while self._writes:
                shard, data = self._writes.popleft()
                shard.extend(data)
        return True
