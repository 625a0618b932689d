"""How gathered arrays become tensors on the learner's device, and how samples are made ahead of time."""

from __future__ import annotations

import math
import multiprocessing.util
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_ext.batch import to_torch

LEAST_RECYCLED_BYTES = 2**18

Spare = dict[int, deque[np.ndarray]]  # blocks of memory by size


class Transfer:
    """To the CPU: the memory that a sample is gathered into is the sample's own.

    Large blocks go to `spare` once nothing refers to them, since the kernel would have to zero fresh ones.
    """

    compact = False  # whether each frame should travel once, and be stacked on arrival

    def __init__(self, device: torch.device, spare: Spare) -> None:
        self.device, self.spare = device, spare

    def take(self, array: np.ndarray, index: np.ndarray) -> np.ndarray:
        """`array[index]`, for an array whose rows are contiguous."""
        size = index.size * math.prod(array.shape[1:]) * array.itemsize
        if size < LEAST_RECYCLED_BYTES and not self.compact:
            return array.take(index, 0)
        out = self._allocate(size).view(array.dtype).reshape(*index.shape, *array.shape[1:])
        return array.take(index, 0, out, mode="clip")

    def _allocate(self, size: int) -> np.ndarray:
        spare = self.spare.setdefault(size, deque(maxlen=4))
        try:
            block = spare.pop()
        except IndexError:
            block = np.empty(size, np.uint8)
        lease = np.frombuffer(block.data, np.uint8)  # every view and tensor made from it keeps it alive
        weakref.finalize(lease, spare.append, block)
        return lease

    def send(self, array: np.ndarray, dtype: torch.dtype | None) -> torch.Tensor:
        """`dtype` is needed for stored keys, which may have one that numpy lacks."""
        return to_torch(array, dtype) if dtype is torch.bfloat16 else torch.from_numpy(array)

    def underway(self) -> AbstractContextManager[None]:
        """Surrounds the making of one sample, which is complete afterwards."""
        return nullcontext()


class StagedTransfer(Transfer):
    """To another device, through staging memory; for CUDA pinned, and copied on a side stream.

    Pinned memory is reused by way of torch's cache. It is held here until the copies have ended.
    """

    compact = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, {})
        self.stream = _side_stream(device) if device.type == "cuda" else None
        self.staging: list[torch.Tensor] = []

    def _allocate(self, size: int) -> np.ndarray:
        self.staging.append(torch.empty(size, dtype=torch.uint8, pin_memory=self.device.type == "cuda"))
        return self.staging[-1].numpy()

    def send(self, array: np.ndarray, dtype: torch.dtype | None) -> torch.Tensor:
        return super().send(array, dtype).to(self.device, non_blocking=self.stream is not None, copy=True)

    @contextmanager
    def underway(self) -> Iterator[None]:
        with ExitStack() as contexts:
            if self.device.type == "cuda":  # a new thread's device is GPU 0, on which a stream would open a context
                contexts.enter_context(torch.cuda.device(self.device))
                contexts.enter_context(torch.cuda.stream(self.stream))
            try:
                yield
            finally:
                if self.stream is not None:
                    self.stream.synchronize()
                self.staging.clear()


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def checked_device(device: Any) -> torch.device:
    """The device for samples. CUDA is not initialised: a handle may be on its way to a worker."""
    device = torch.device("cpu" if device is None else device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={device}, but this process sees {torch.cuda.device_count()} CUDA devices")
    return device


def transfer_to(device: torch.device, spare: Spare) -> Transfer:
    """A transfer for one sample. Call it in the learner's thread, whose current device "cuda" means."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return Transfer(device, spare) if device.type == "cpu" else StagedTransfer(device)


def hand_over(sample: TensorDictBase) -> TensorDictBase:
    """Tell CUDA's allocator that a sample made on the side stream is used on the caller's."""
    if sample.device.type == "cuda":
        for tensor in sample.values(True, True):
            tensor.record_stream(torch.cuda.current_stream(sample.device))
    return sample


class Prefetcher:
    """Keeps some samples in the making on one thread. numpy copies without the GIL.

    It uses bare queues, since Ctrl-C can leave the locks of an executor and its futures held.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()  # a job and the queue for its outcome; None ends the thread
        self._outcomes: deque[SimpleQueue[Any]] = deque()
        thread = threading.Thread(target=_work, args=(self._jobs,), name="replay-prefetch", daemon=True)
        self.close = multiprocessing.util.Finalize(self, _stop, (self._jobs, thread), exitpriority=0)
        thread.start()

    def forget(self) -> None:
        self._outcomes.clear()

    def next(self, order: Callable[[], Callable[[], Any]], depth: int) -> Any:
        """The oldest sample. `order()` gives the job that makes another."""
        try:
            outcome = self._outcomes.popleft()
        except IndexError:
            outcome = None
        sample = outcome.get() if outcome and self.close.still_active() else order()()
        if isinstance(sample, BaseException):
            raise sample
        while len(self._outcomes) < depth:
            outcome = SimpleQueue()
            self._jobs.put((order(), outcome))
            self._outcomes.append(outcome)
        return sample


def _work(jobs: SimpleQueue[Any]) -> None:
    for job, outcome in iter(jobs.get, None):
        try:
            outcome.put(job())
        except BaseException as error:
            outcome.put(error)
        del job, outcome  # or an idle thread would keep the replay alive


def _stop(jobs: SimpleQueue[Any], thread: threading.Thread) -> None:
    jobs.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()
