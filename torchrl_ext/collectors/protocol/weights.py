"""Snapshots of policy weights in shared memory: written once for all the workers that use them.

A snapshot is never changed while a worker's control block names its region, as the one to use or the one in use.
"""

from __future__ import annotations

import fcntl
import math
import mmap
import os
import pickle
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, chain

import torch

from torchrl_ext.collectors.protocol.control import read_sized, write_sized

Weights = Mapping[str, torch.Tensor]

_REGION_BYTES = 1 << 40  # the file is sparse
_HEADER_BYTES = 1 << 26


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers."""
    both = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return dict(both)


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether a worker uses this weight where it lies on the weight store, instead of copying it."""
    return type(tensor) is torch.nn.Parameter and tensor.nbytes >= 1 << 20 and tensor.is_cpu and tensor.is_contiguous()


class WeightStore:
    """Numbered regions, each with one snapshot. Use them inside `locked`; a holder's death frees the lock."""

    def __init__(self, fd: int | None = None) -> None:
        # A lock belongs to an open file, so each process opens its own.
        self.fd = os.memfd_create("torchrl_ext-weights") if fd is None else os.open(f"/proc/self/fd/{fd}", os.O_RDWR)
        weakref.finalize(self, os.close, self.fd).atexit = False
        self._mapped: dict[int, tuple[bytes, Weights]] = {}

    @contextmanager
    def locked(self, write: bool) -> Iterator[None]:
        fcntl.flock(self.fd, fcntl.LOCK_EX if write else fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def write(self, region: int, weights: Weights) -> Weights:
        """Store the weights, and return the stored ones."""
        header = pickle.dumps([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()])
        if self._mapped.get(region, (None,))[0] != header:
            write_sized(self.fd, region * _REGION_BYTES, header)
        stored = self.read(region)
        for name, tensor in weights.items():
            stored[name].copy_(tensor.detach())
        return stored

    def read(self, region: int) -> Weights:
        at = region * _REGION_BYTES
        header = read_sized(self.fd, at)
        if self._mapped.get(region, (None,))[0] != header:
            self._mapped[region] = header, self._map(at + _HEADER_BYTES, pickle.loads(header))
        return self._mapped[region][1]

    def _map(self, at: int, entries: list[tuple[str, tuple[int, ...], torch.dtype]]) -> Weights:
        sizes = [math.prod(shape) * dtype.itemsize for _, shape, dtype in entries]
        starts = [0, *accumulate(size + -size % 64 for size in sizes)]
        total = max(starts[-1], 1)
        if os.fstat(self.fd).st_size < at + total:
            os.ftruncate(self.fd, at + total)
        memory = torch.frombuffer(mmap.mmap(self.fd, total, offset=at), dtype=torch.uint8)
        return {
            name: memory[start : start + size].view(dtype).view(shape)
            for (name, shape, dtype), start, size in zip(entries, starts, sizes)
        }
