"""Snapshots of policy weights in shared memory: written once for all the workers that use them.

There is no lock, which a frozen worker could hold. A region is written only while no control block holds it.
"""

from __future__ import annotations

import math
import mmap
import os
import pickle
import weakref
from collections.abc import Collection, Mapping
from itertools import accumulate, chain

import torch

from torchrl_ext._os import shared_file

Weights = Mapping[str, torch.Tensor]
_Entries = list[tuple[str, tuple[int, ...], torch.dtype]]

_BLOCK = 1 << 16  # a region is named by the block at which it starts
_ALIGN = 64


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers."""
    both = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return dict(both)


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether a worker uses this weight where it lies in the store, instead of copying it."""
    return type(tensor) is torch.nn.Parameter and tensor.nbytes >= 1 << 20 and tensor.is_cpu and tensor.is_contiguous()


class WeightStore:
    """Regions of one file, each with one snapshot: the length of its header, the header, and the tensors."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = shared_file("torchrl_ext-weights") if fd is None else fd
        self._close = weakref.finalize(self, os.close, self.fd)
        self._close.atexit = False
        self._mapped: dict[int, tuple[bytes, Weights]] = {}  # each region's header and tensors
        self._blocks: dict[int, int] = {}  # each region's size, known to the writer

    def close(self) -> None:
        self._mapped.clear()
        self._close()

    def write(self, weights: Weights, held: Collection[int]) -> tuple[int, Weights]:
        """Store the weights in a region that is not `held`. Returns that, and the stored tensors."""
        entries = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()]
        header = pickle.dumps(entries)
        region = self._free_region(math.ceil(_starts(header, entries)[-1] / _BLOCK), held)
        if self._mapped.get(region, (None,))[0] != header:
            os.pwrite(self.fd, len(header).to_bytes(8, "little") + header, region * _BLOCK)
        stored = self.read(region)
        for name, tensor in weights.items():
            stored[name].copy_(tensor.detach())
        return region, stored

    def _free_region(self, blocks: int, held: Collection[int]) -> int:
        for region, size in self._blocks.items():
            if size >= blocks and region not in held:
                return region
        region, size = sum(self._blocks.values()), blocks + blocks // 4  # pages that are never written cost nothing
        os.ftruncate(self.fd, (region + size) * _BLOCK)
        self._blocks[region] = size
        return region

    def read(self, region: int) -> Weights:
        at = region * _BLOCK
        header = os.pread(self.fd, int.from_bytes(os.pread(self.fd, 8, at), "little"), at + 8)
        if self._mapped.get(region, (None,))[0] != header:
            self._mapped[region] = header, self._map(at, header)
        return self._mapped[region][1]

    @torch.inference_mode(False)  # or they could be written only in that mode
    def _map(self, at: int, header: bytes) -> Weights:
        entries: _Entries = pickle.loads(header)
        starts = _starts(header, entries)
        memory = torch.frombuffer(mmap.mmap(self.fd, starts[-1], offset=at), dtype=torch.uint8)
        return {
            name: memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for (name, shape, dtype), start in zip(entries, starts)
        }


def _starts(header: bytes, entries: _Entries) -> list[int]:
    """Where each tensor starts in a region, and then the end."""
    sizes = [8 + len(header), *(math.prod(shape) * dtype.itemsize for _, shape, dtype in entries)]
    return list(accumulate(size + -size % _ALIGN for size in sizes))
