"""A recorded call, as pure operations on values of fixed shape."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchrl_ext.batch import Key

Function = Callable[[Any], Mapping[Key, Any]]  # tensors by key, to tensors by key

aten = torch.ops.aten
_COMPARISONS = {aten.ge.Scalar: operator.ge, aten.gt.Scalar: operator.gt, aten.le.Scalar: operator.le}
_COMPARISONS[aten.lt.Scalar] = operator.lt
# Torch's result is a NaN or its place wherever there is one, and ONNX's need not be. A guard rules NaN out.
PICKING = (aten.argmax.default, aten.argmin.default, aten.amax.default, aten.amin.default, aten.max.dim, aten.min.dim)
_LARGEST_GUARD = 256  # elements that are quicker to compare than to reduce


class Untraceable(Exception):
    """Why a function has to run eagerly, as the end of a sentence that starts with its name."""


@dataclass(eq=False)
class Value:
    """The result of a node, a constant, an input, or state: a tensor that outlives the call."""

    example: torch.Tensor  # what it was in the recorded call
    node: Node | None = None
    constant: bool = False
    state: torch.Tensor | None = None
    source: Value | None = None  # the value that this is a reshape of
    bounds: tuple[int, int] | None = None  # its least and greatest possible value, if it is known to be an index

    @property
    def root(self) -> Value:
        return self.source or self

    @property
    def shape(self) -> torch.Size:
        return self.example.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype


@dataclass(eq=False)
class Node:
    op: Any  # an ATen operator or, for a draw, the name of the tensor method that fills the output
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random: bool = False
    precise: bool = False  # its small results matter, so an error that is small beside 1 will not do
    outputs: list[Value] = field(default_factory=list)

    def operands(self) -> Iterator[Value]:
        return found_in((self.args, self.kwargs), Value)

    def call(self, tensor_of: Callable[[Value], Any]) -> Any:
        args, kwargs = replaced((self.args, self.kwargs), Value, tensor_of)
        return self.op(*args, **kwargs)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[Key, Value] = {}
        self.outputs: dict[Key, Value] = {}
        self.updates: dict[Value, Value] = {}  # state, and what the call leaves in it
        self.guards: dict[Value, Any] = {}  # the graph holds only while each of these is as given

    def add(self, node: Node, examples: Sequence[torch.Tensor]) -> list[Value]:
        """The values of a node that gave `examples`. What no input, state or draw can change becomes a constant."""
        operands = list(node.operands())
        if not node.random and (all(value.constant for value in operands) or _is_settled(node)):
            return [Value(example, constant=True) for example in examples]
        node.outputs = [Value(example, node, bounds=_bounds(node)) for example in examples]
        self.nodes.append(node)
        return node.outputs

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Value:
        node = Node(op, args, kwargs)
        return self.add(node, [node.call(lambda value: value.example)])[0]

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype is dtype else self.apply(aten._to_copy.default, value, dtype=dtype)

    def expand(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape.numel() == torch.Size(shape).numel():
            return reshape(value, shape)
        return self.apply(aten.expand.default, value, list(shape))

    def guard(self, value: Value, expected: Any) -> None:
        """Require every element to be `expected`. Reductions are taken apart, because each node costs time."""
        value = value.root
        node = value.node
        if value.constant:
            return
        parts = list(node.operands()) if node else []
        small = all(part.dtype is torch.bool and part.shape.numel() <= _LARGEST_GUARD for part in parts)
        if node and small and not node.random and node.op.overloadpacket in _HOLDS_FOR_PARTS.get(expected, ()):
            for part in parts:
                self.guard(part, expected)
        else:
            self.guards[value if node else self.apply(aten.clone.default, value)] = expected

    def live_nodes(self) -> list[Node]:
        """The nodes that matter, in order. Every draw does: it moves the generator on."""
        needed = {value.root for value in (*self.outputs.values(), *self.updates.values(), *self.guards)}
        live = []
        for node in reversed(self.nodes):
            if node.random or needed.intersection(node.outputs):
                needed.update(value.root for value in node.operands())
                live.append(node)
        return live[::-1]


_HOLDS_FOR_PARTS = {
    True: (aten.all, aten._is_all_true, aten.bitwise_and, aten.logical_and),
    False: (aten.any, aten._is_any_true, aten.bitwise_or, aten.logical_or),
}


def reshape(value: Value, shape: Sequence[int]) -> Value:
    """The same elements in the same order, which takes no node."""
    root = value.root
    if root.shape == tuple(shape):
        return root
    return Value(root.example.reshape(tuple(shape)), constant=root.constant, source=root, bounds=root.bounds)


def _bounds(node: Node) -> tuple[int, int] | None:
    if node.op is aten.argmax.default:
        shape, dim = node.args[0].shape, node.args[1] if len(node.args) > 1 else None
        return 0, (shape.numel() if dim is None or not shape else shape[dim]) - 1
    if node.op == "random_" and len(node.args) == 2:
        return node.args[0], node.args[1] - 1
    return node.args[0].bounds if node.op is aten.expand.default else None


def _is_settled(node: Node) -> bool:
    """Whether the result is the same for every index that can come. Distributions check each action so."""
    if node.op is aten.remainder.Scalar:
        return node.args[0].bounds is not None and node.args[1] == 1
    if node.op in _COMPARISONS and (bounds := node.args[0].bounds):
        compare = _COMPARISONS[node.op]
        return compare(bounds[0], node.args[1]) == compare(bounds[1], node.args[1])
    return False


def found_in(data: Any, kind: type) -> Iterator[Any]:
    """The objects of one kind in nested arguments or results."""
    if isinstance(data, kind):
        yield data
    elif isinstance(data, (tuple, list, dict)):
        for part in data.values() if isinstance(data, dict) else data:
            yield from found_in(part, kind)


def replaced(data: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(data, kind):
        return replace(data)
    if isinstance(data, dict):
        return {name: replaced(part, kind, replace) for name, part in data.items()}
    if isinstance(data, (tuple, list)):
        parts = [replaced(part, kind, replace) for part in data]
        return parts if isinstance(data, list) else tuple(parts)
    return data


def agree(got: np.ndarray, expected: np.ndarray) -> bool:
    """Equal up to rounding, which in a sum grows with its largest terms."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(got, expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.allclose(got, expected, rtol=1e-3, atol=1e-4 * min(largest, 100), equal_nan=True)
