"""Which value each tensor holds while a call is recorded, through views and changes in place.

A view records nothing. Reading a tensor looks at the memory that it covers, and adds the fewest operations that
give those elements. Long chains of views, as tensordict makes them, mostly come to nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torchrl_ext.collectors.tracing.graph import Graph, Untraceable, Value, aten, reshape

_DTYPES = (torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def extent(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from the tensor's first element to its last, flat."""
    size = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided((size,), (1,))


class _View:
    """Where a tensor's elements lie. It keeps their memory from being reused."""

    def __init__(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            raise Untraceable(f"uses a {type(tensor).__name__} with layout {tensor.layout}")
        if not tensor.is_cpu or tensor.dtype not in _DTYPES:
            raise Untraceable(f"uses {tensor.dtype} on {tensor.device}")
        self.array = tensor.detach().numpy()
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
        self.start, self.size = tensor.data_ptr() // tensor.itemsize, len(extent(tensor))
        self.dims = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
        self.order = sorted(range(len(self.dims)), key=lambda dim: -self.dims[dim][1])  # outermost in memory first
        sizes = [self.dims[dim][0] for dim in self.order]
        self.dense = all(self.dims[dim][1] == math.prod(sizes[i + 1 :]) for i, dim in enumerate(self.order))

    def spans(self, other: _View) -> bool:
        inside = self.start <= other.start and other.start + other.size <= self.start + self.size
        return inside and self.dtype is other.dtype

    def indices(self, within: _View) -> Value:
        sizes, strides = [size for size, _ in self.dims], [stride for _, stride in self.dims]
        positions = torch.arange(within.size).as_strided(sizes, strides, self.start - within.start)
        return Value(positions.reshape(-1), constant=True)

    def box(self, within: _View) -> _Box | None:
        """These elements as a slice of the other's memory, if some shape of that makes them one."""
        dims = [self.dims[dim] for dim in self.order if self.dims[dim][1]]
        dims += [] if dims and dims[-1][1] == 1 else [(1, 1)]
        box, outer, offset = _Box([], [], []), within.size, self.start - within.start
        for size, stride in dims:
            start, offset = divmod(offset, stride)
            if outer % stride or start + size > outer // stride:
                return None
            box.shape.append(outer // stride)
            box.starts.append(start)
            box.sizes.append(size)
            outer = stride
        return box


@dataclass
class _Box:
    shape: list[int]
    starts: list[int]
    sizes: list[int]

    def sliced_dims(self) -> list[int]:
        return [dim for dim, size in enumerate(self.sizes) if size < self.shape[dim]]


@dataclass
class _Region:
    """A stretch of memory, and the writes that made it what it is. The first of them covers it all."""

    whole: _View
    writes: list[tuple[_View, Value]]
    state: Value | None = None


class Memory:
    """`known` are the tensors that outlive the call. A view of one of them follows it if its memory is replaced."""

    def __init__(self, graph: Graph, known: Sequence[torch.Tensor]) -> None:
        self.graph = graph
        self._regions: dict[int, list[_Region]] = defaultdict(list)  # by storage
        self._known = defaultdict(list)
        for tensor in known:
            if tensor.layout is torch.strided and tensor.numel():
                self._known[storage_of(tensor)].append(tensor)

    def define(self, tensor: torch.Tensor, value: Value) -> None:
        """Note a new tensor."""
        if tensor.numel():
            view = _View(tensor)
            if not view.dense:
                raise Untraceable("makes a tensor with gaps in its memory")
            self._regions[storage_of(tensor)].append(_Region(view, [(view, value)]))

    def read(self, tensor: torch.Tensor) -> Value:
        if not tensor.numel():
            return Value(tensor.detach(), constant=True)
        view = _View(tensor)
        region = self._region(tensor, view)
        for written, value in reversed(region.writes):
            if (written.start, written.dims) == (view.start, view.dims):
                return reshape(value, view.shape)
            if written.dense and written.spans(view):
                return self._select(self._in_memory_order(written, value), written, view)
            if np.shares_memory(written.array, view.array):
                break
        return self._select(self._merged(region), region.whole, view)

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        if tensor.numel():
            view = _View(tensor)
            region = self._region(tensor, view)
            if view.dense and view.spans(region.whole):
                region.writes.clear()
            region.writes.append((view, value))
            if region.state:
                self.graph.updates[region.state] = region.state

    def finish(self) -> None:
        """Tell the graph what the call has left in the state that it changed."""
        for regions in self._regions.values():
            for region in regions:
                if region.state in self.graph.updates:
                    others = (other.whole.array for other in regions if other is not region)
                    if any(np.may_share_memory(region.whole.array, other) for other in others):
                        raise Untraceable("changes tensors that overlap")
                    self.graph.updates[region.state] = self._merged(region)

    def _region(self, tensor: torch.Tensor, view: _View) -> _Region:
        storage = storage_of(tensor)
        regions = self._regions[storage]
        for region in regions:
            if region.whole.spans(view):
                return region
            if not region.state:
                raise Untraceable("views a tensor as another dtype")
        owner = next((own for own in self._known[storage] if _View(own).spans(view)), tensor)
        flat = extent(owner)
        whole, value = _View(flat), Value(flat, state=owner)
        regions.append(_Region(whole, [(whole, value)], value))
        return regions[-1]

    def _in_memory_order(self, view: _View, value: Value) -> Value:
        return self._permuted(reshape(value, [size for size, _ in view.dims]), view.order)

    def _permuted(self, value: Value, order: list[int]) -> Value:
        return value if order == sorted(order) else self.graph.apply(aten.permute.default, value, order)

    def _select(self, memory: Value, within: _View, view: _View) -> Value:
        """The elements of `view`, from a value that has those of `within` in the order of memory."""
        graph, box = self.graph, view.box(within)
        if box is None:
            flat = reshape(memory, [within.size])
            return reshape(graph.apply(aten.index_select.default, flat, 0, view.indices(within)), view.shape)
        value = reshape(memory, box.shape)
        for dim in box.sliced_dims():
            value = graph.apply(aten.slice.Tensor, value, dim, box.starts[dim], box.starts[dim] + box.sizes[dim])
        stored = [dim for dim in view.order if view.dims[dim][1]]
        value = reshape(value, [view.dims[dim][0] for dim in stored])
        value = self._permuted(value, np.argsort(stored).tolist())
        value = reshape(value, [size if stride else 1 for size, stride in view.dims])
        return reshape(graph.expand(value, [size for size, _ in view.dims]), view.shape)

    def _merged(self, region: _Region) -> Value:
        """The whole region in the order of memory, after all its writes."""
        graph, whole = self.graph, region.whole
        memory = self._in_memory_order(*region.writes[0])
        for view, value in region.writes[1:]:
            box = view.box(whole)
            if box and len(dims := box.sliced_dims()) == 1:
                memory, dim = reshape(memory, box.shape), dims[0]
                start, stop = box.starts[dim], box.starts[dim] + box.sizes[dim]
                parts = [reshape(self._in_memory_order(view, value), box.sizes)]
                if start:
                    parts.insert(0, graph.apply(aten.slice.Tensor, memory, dim, 0, start))
                if stop < box.shape[dim]:
                    parts.append(graph.apply(aten.slice.Tensor, memory, dim, stop, box.shape[dim]))
                memory = graph.apply(aten.cat.default, parts, dim)
            else:
                flat, new = reshape(memory, [whole.size]), reshape(value, [value.shape.numel()])
                memory = graph.apply(aten.scatter.src, flat, 0, view.indices(whole), new)
        flat_view = _View(extent(torch.from_numpy(whole.array)))
        region.writes = [(flat_view, reshape(memory, [whole.size]))]
        return region.writes[0][1]


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
