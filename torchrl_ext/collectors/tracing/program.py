"""A graph made ready to run on fixed buffers: ONNX Runtime sessions, and between them what only torch can do.

Draws are among the latter. They come from torch's generator in the eager order, so a seed gives the same noise.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from torchrl_ext.batch import Arrays, Key
from torchrl_ext.collectors.tracing.graph import Graph, Node, Value, aten, found_in, replaced
from torchrl_ext.collectors.tracing.memory import extent
from torchrl_ext.collectors.tracing.onnx_session import Session, runs_in_onnx

# Weights that ONNX Runtime can rearrange once are about twice as fast in convolutions and batched products.
_LEAST_WORTH_FREEZING = 1 << 15  # elements
_MOST_FROZEN_BYTES = 1 << 24  # each worker has its own copy of these
_LARGEST_DERIVED = 1 << 12  # elements of a value that is computed once for each set of weights

_ROUGH = (aten.sigmoid, aten.tanh, aten.expm1, aten.log1p)  # ONNX Runtime is within 1e-7 of these
_MAGNIFYING = (aten.log, aten.log1p, aten.log2, aten.atanh, aten.div, aten.reciprocal, aten.rsqrt)
_LAYERS = (aten.linear, aten.convolution, aten.mm, aten.addmm, aten.bmm)


class Program:
    """`compute` fills `outputs` and changes no state; `commit` then does. State is read where it lies."""

    def __init__(self, graph: Graph, may_freeze: bool = True) -> None:
        self.graph, nodes = graph, graph.live_nodes()
        results = {value.root for value in (*graph.outputs.values(), *graph.updates.values(), *graph.guards)}
        used = results | {value.root for node in nodes for value in node.operands()}
        self.state = [value for value in used | set(graph.updates) if value.state is not None]
        noisy = _noisy(nodes)
        self.guards_noise = not noisy.isdisjoint(graph.guards)
        _mark_precise(nodes, noisy)
        self._buffers: dict[Value, np.ndarray] = {}
        self._place_guards()
        steady = {value for value in self.state if _is_weight(value) and value not in graph.updates}
        self._prelude = _from_weights_alone(nodes, steady)
        nodes = [node for node in nodes if node not in self._prelude]
        self._stages = _stages(nodes, results, _worth_freezing(nodes, steady) if may_freeze else set())
        self.can_freeze = any(isinstance(stage, Session) and stage.fixed for stage in self._stages)
        self._inputs = [(key, self._array(value)) for key, value in graph.inputs.items() if value in used]
        self.bind()

    def _place_guards(self) -> None:
        """All in one buffer, so that one comparison checks them."""
        guards = self.graph.guards
        self._guards = bytearray(sum(value.shape.numel() for value in guards))
        self._expected = b"".join(bytes([expected]) * value.shape.numel() for value, expected in guards.items())
        start = 0
        for value in guards:
            self._buffers[value] = np.frombuffer(self._guards, bool, value.shape.numel(), start)
            start += value.shape.numel()

    def _array(self, value: Value) -> np.ndarray:
        root = value.root
        if root not in self._buffers:
            self._buffers[root] = root.example.numpy().copy()
        return self._buffers[root].reshape(value.shape)

    def bind(self, frozen: bool = False) -> None:
        """Find the state where it is now. With `frozen`, large weights are copied, and must not change."""
        self.frozen = frozen
        self._steps: list[Callable[[], Any]] = []
        self._commits: list[Callable[[], Any]] = []
        for value in self.state:
            live = _live(value)
            if value not in self.graph.updates:
                self._buffers[value] = live
                continue
            before, after = self._array(value), self._array(self.graph.updates[value])
            self._steps.append(partial(before.__setitem__, ..., live))
            if value.state is not None and value.state.is_shared() and value.dtype is not torch.bool:
                self._commits.append(partial(_add_difference, live, before, after))
            else:
                self._commits.append(partial(live.__setitem__, ..., after))
        self._derivations = list(map(self._in_torch, self._prelude))
        self.derive()
        for stage in self._stages:
            self._steps.append(stage.bind(self._array, frozen) if isinstance(stage, Session) else self._in_torch(stage))
        self.outputs: Arrays = {key: self._array(value) for key, value in self.graph.outputs.items()}

    def derive(self) -> None:
        """Compute what depends on the weights alone, such as a learnt scale."""
        for derivation in self._derivations:
            derivation()

    def _in_torch(self, node: Node) -> Callable[[], Any]:
        args, kwargs, outputs = replaced(
            (node.args, node.kwargs, node.outputs), Value, lambda value: torch.from_numpy(self._array(value))
        )
        if isinstance(node.op, str):
            return partial(getattr(outputs[0], node.op), *args)

        def call() -> None:
            for output, result in zip(outputs, found_in(node.op(*args, **kwargs), torch.Tensor)):
                output.copy_(result)

        return call

    def compute(self, arrays: Mapping[Key, np.ndarray], at: Any = ...) -> bool:
        """False if the call would have taken another path, or raised."""
        for key, buffer in self._inputs:
            buffer[...] = arrays[key] if at is ... else arrays[key][at]
        try:
            for step in self._steps:
                step()
        except (RuntimeError, IndexError):
            return False
        return self._guards == self._expected

    def commit(self) -> None:
        for commit in self._commits:
            commit()

    def updated_state(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each tensor that the call changes, what `commit` would leave in it and what is in it."""
        return [(self._array(new), _live(old)) for old, new in self.graph.updates.items()]


def _noisy(nodes: list[Node]) -> set[Value]:
    """The values that depend on a draw."""
    noisy: set[Value] = set()
    for node in nodes:
        if node.random or any(value.root in noisy for value in node.operands()):
            noisy.update(node.outputs)
    return noisy


def _mark_precise(nodes: list[Node], noisy: set[Value]) -> None:
    """Find the rough operators that a logarithm or a division follows with no layer between, or that squash a draw."""
    magnified: set[Value] = set()
    for node in reversed(nodes):
        kind = None if node.random else node.op.overloadpacket
        matters = not magnified.isdisjoint(node.outputs)
        node.precise = kind in _ROUGH and (matters or (kind is aten.tanh and _is_near_draw(node, noisy)))
        if kind in _MAGNIFYING or (matters and kind not in _LAYERS):
            magnified.update(value.root for value in node.operands())


def _is_near_draw(node: Node, noisy: set[Value]) -> bool:
    source = node.args[0].root
    return source in noisy and not (source.node and not source.node.random and source.node.op.overloadpacket in _LAYERS)


def _live(value: Value) -> np.ndarray:
    assert value.state is not None
    return extent(value.state).numpy()


def _add_difference(shared: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    """What other processes added meanwhile is kept."""
    shared += after - before


def _stages(nodes: list[Node], results: set[Value], fixed: set[Value]) -> list[Session | Node]:
    """As few sessions as the nodes allow: torch's run at even levels, and ONNX Runtime's at odd ones."""
    level_of: dict[Node | None, int] = defaultdict(int)
    levels, latest_draw = defaultdict(list), 0
    for node in nodes:
        level = max((level_of[value.root.node] for value in node.operands()), default=0)
        level = max(level, latest_draw) if node.random else level
        level += (level + runs_in_onnx(node)) % 2
        latest_draw = level if node.random else latest_draw
        level_of[node] = level
        levels[level].append(node)
    for node in nodes:
        results = results | {own.root for own in node.operands() if level_of[own.root.node] != level_of[node]}
    stages: list[Session | Node] = []
    for level, own in sorted(levels.items()):
        outputs = [value for node in own for value in node.outputs if value in results]
        stages += [Session(own, outputs, fixed)] if level % 2 else own
    return stages


def _is_weight(value: Value) -> bool:
    """Weights change only between calls that `bind` or `derive` is told of, unless other processes share them."""
    return isinstance(value.state, torch.nn.Parameter) and not value.state.is_shared()


def _from_weights_alone(nodes: list[Node], weights: set[Value]) -> list[Node]:
    known, prelude = set(weights), []
    for node in nodes:
        small = all(value.shape.numel() <= _LARGEST_DERIVED for value in node.outputs)
        if small and not node.random and all(own.constant or own.root in known for own in node.operands()):
            known.update(node.outputs)
            prelude.append(node)
    return prelude


def _worth_freezing(nodes: list[Node], steady: set[Value]) -> set[Value]:
    fixed, room = set(), _MOST_FROZEN_BYTES
    for node in nodes:
        batched = node.op is aten.linear.default and node.outputs[0].shape[0] > 1
        if node.op is not aten.convolution.default and not batched:
            continue
        weights = [own.root for own in node.operands() if own.root in steady]
        size, elements = sum(own.example.nbytes for own in weights), sum(math.prod(own.shape) for own in weights)
        if size <= room and (not batched or elements >= _LEAST_WORTH_FREEZING):
            fixed.update(weights)
            room -= size
    return fixed
