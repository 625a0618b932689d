"""Record the ATen operators of a real call. The call runs to its end whether or not that succeeds."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torchrl.data import TensorSpec

from torchrl_ext._private import TorchDispatchMode, schema_of
from torchrl_ext.batch import Key
from torchrl_ext.collectors.tracing import rewrites
from torchrl_ext.collectors.tracing.graph import (
    PICKING,
    Function,
    Graph,
    Node,
    Untraceable,
    Value,
    aten,
    found_in,
    replaced,
)
from torchrl_ext.collectors.tracing.memory import Memory, storage_of
from torchrl_ext.collectors.tracing.purity import is_users, name_of
from torchrl_ext.collectors.tracing.shortcuts import shortened

# These read only the shape and dtype of their tensor.
_FACTORIES = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_zeros)
_FACTORIES += (aten.new_ones, aten.new_full, aten.new_empty_strided)  # type: ignore[assignment]
# Torch refuses a negative index here, which ONNX counts from the end. The number is the index's position.
_INDEXED = {aten.gather: 2, aten.scatter: 2, aten.scatter_add: 2, aten.index_select: 2, aten.embedding: 1}
# These hand a tensor's values to Python without any operator.
_EXPORTS = ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "apply_", "map_", "__reduce_ex__")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")


class Recorder(TorchDispatchMode):
    """After `record`, either `graph` is the call or `refusal` says why it is not."""

    def __init__(self, known: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.graph = Graph()
        self.refusal: str | None = None
        self._memory = Memory(self.graph, known)

    def record(self, function: Function, inputs: Mapping[Key, Any]) -> Mapping[Key, Any]:
        # Inputs may share memory in this call and not in the next.
        inputs = {key: _copy(value) if torch.is_tensor(value) else value for key, value in inputs.items()}
        with self.attempt():
            for key, tensor in inputs.items():
                if torch.is_tensor(tensor):
                    self.graph.inputs[key] = Value(_copy(tensor))
                    self._memory.define(tensor, self.graph.inputs[key])
        mkldnn: Any = torch.backends.mkldnn
        fused, mkldnn.enabled = mkldnn.enabled, False  # its LSTM is one opaque operator
        try:
            with _Functions(self), self:
                outputs = function(inputs)
        finally:
            mkldnn.enabled = fused
        with self.attempt():
            for key, tensor in outputs.items():
                if not torch.is_tensor(tensor):
                    raise Untraceable(f"writes {key}, which is no tensor")
                self.graph.outputs[key] = self._memory.read(tensor)
            self._memory.finish()
        return outputs

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Whatever goes wrong in the recording must not reach the call."""
        try:
            yield
        except Exception as error:
            why = str(error) if isinstance(error, Untraceable) else f"could not be recorded: {error!r}"
            self.refusal = self.refusal or f"{name_of(sys._getframe())} {why}"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.refusal:
            return op(*args, **kwargs)
        with self:
            result = rewrites.rewrite_of(op)(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if op is aten._local_scalar_dense.default and _asks_whether_to_project():
            return False
        result = op(*args, **kwargs)
        with self.attempt():
            self._note(op, args, kwargs, result)
        return result

    def _note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        memory, results = self._memory, list(found_in(result, torch.Tensor))
        if op is aten._local_scalar_dense.default:
            self._note_branch(memory.read(args[0]), result)
        elif op is aten.lift_fresh.default or op.overloadpacket in _FACTORIES:
            memory.define(result, Value(_copy(result), constant=True))
        elif op.namespace != "aten" or op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            if op.namespace != "profiler":
                raise Untraceable(f"calls {op}")
        elif torch.Tag.inplace_view in op.tags:
            return
        elif schema_of(op).is_mutable:
            memory.write(result if len(results) == 1 else args[0], self._written(op, args, kwargs, results))
        elif not results:
            if not all(memory.read(tensor).constant for tensor in found_in(args, torch.Tensor)):
                raise Untraceable(f"reads values with {op}")
        elif not (op.is_view or _shares_storage(results[0], args)):
            for tensor, value in zip(results, self._computed(op, args, kwargs, results)):
                memory.define(tensor, value)

    def _note_branch(self, value: Value, result: Any) -> None:
        """TorchRL's and torch's own checks become guards."""
        if not value.constant:
            if is_users(_caller()) or value.dtype is not torch.bool:
                raise Untraceable("branches on a tensor's value, or reads it into Python")
            self.graph.guard(value, result)

    def _written(self, op: Any, args: Any, kwargs: Any, results: list[torch.Tensor]) -> Value:
        """The new value of the one tensor that `op` changes."""
        graph, name = self.graph, op.overloadpacket.__name__
        changed = [own.name for own in schema_of(op).arguments if own.alias_info and own.alias_info.is_write]
        if len(changed) != 1 or len(results) != 1:
            raise Untraceable(f"calls {op}, which changes several tensors")
        target = results[0]
        if name in ("copy_", "fill_", "zero_"):
            if len(args) < 2 or not torch.is_tensor(args[1]):
                return Value(_copy(target), constant=True)
            return graph.expand(graph.cast(self._memory.read(args[1]), target.dtype), target.shape)
        if torch.Tag.nondeterministic_seeded in op.tags:
            if changed != ["self"] or kwargs or _has_tensor(args[1:]):
                raise Untraceable(f"draws with {op}")
            return self._drawn(name, args[1:], target)
        pure, given = _functional(op, changed[0]), {key: own for key, own in kwargs.items() if key != changed[0]}
        return graph.cast(self._computed(pure, args, given, None)[0], target.dtype)

    def _drawn(self, method: str, args: Any, target: torch.Tensor) -> Value:
        if target.is_contiguous():
            return self.graph.add(Node(method, args, {}, random=True), [_copy(target)])[0]
        shape, strides, dtype = target.shape, target.stride(), target.dtype

        def draw() -> torch.Tensor:  # which number goes where depends on the strides
            return getattr(torch.empty_strided(shape, strides, dtype=dtype), method)(*args)

        return self.graph.add(Node(draw, (), {}, random=True), [_copy(target)])[0]

    def _computed(self, op: Any, args: Any, kwargs: Any, results: list[torch.Tensor] | None) -> list[Value]:
        graph = self.graph
        args, kwargs = replaced((args, kwargs), torch.Tensor, self._memory.read)
        node = Node(op, args, kwargs, random=torch.Tag.nondeterministic_seeded in op.tags and _draws(op))
        if kwargs.get("generator"):
            raise Untraceable("draws from a generator of its own")
        if _shape_depends_on_values(node):
            raise Untraceable(f"calls {op}, whose shape depends on the data")
        if op.overloadpacket in _INDEXED:
            graph.guard(graph.apply(aten.ge.Scalar, args[_INDEXED[op.overloadpacket]], 0), True)
        if op in PICKING and args[0].dtype.is_floating_point and not _is_ours():
            same = graph.apply(aten.eq.Tensor, args[0], args[0])
            graph.guard(graph.apply(aten.all.default, same), True)
        examples = list(map(_copy, results or [node.call(lambda value: value.example)]))
        if len(examples) == 1 and not node.random:
            return [shortened(graph, node, examples[0])]
        return graph.add(node, examples)


class _Functions(TorchFunctionMode):
    """Sees what never becomes an operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "one_hot" and (result := rewrites.one_hot(*args, **kwargs)) is not NotImplemented:
            return result
        if name == "tolist" and args[0].dtype is torch.bool and not is_users(_caller()) and not args[0].any():
            return function(*args)  # a check of TorchRL's, which the line above has made a guard
        if name in ("__getitem__", "__setitem__"):
            listed = any(isinstance(own, (list, tuple)) and _has_tensor(own) for own in _as_tuple(args[1]))
        else:
            sequences = [own for own in (*args, *kwargs.values()) if isinstance(own, (list, tuple))]
            listed = name in _CONSTRUCTORS and _has_tensor(sequences)
        if listed or name in _EXPORTS or (name == "equal" and is_users(_caller())):
            with self.recorder.attempt():
                raise Untraceable(f"reads a tensor into Python with {name}()")
        return function(*args, **kwargs)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _has_tensor(data: Any) -> bool:
    return next(found_in(data, torch.Tensor), None) is not None


def _shares_storage(result: torch.Tensor, args: Any) -> bool:
    """Some views, such as `_unsafe_view`, do not say that they are."""
    return result.numel() > 0 and storage_of(result) in map(storage_of, found_in(args, torch.Tensor))


def _draws(op: Any) -> bool:
    """Attention is tagged as random because of its dropout, which this kernel does not have."""
    return op.overloadpacket is not aten._scaled_dot_product_flash_attention_for_cpu


def _functional(op: Any, changed: str) -> Any:
    """The operator that returns what `op` writes."""
    kinds = [str(own.type) for own in schema_of(op).arguments if changed == "self" or own.name != changed]
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    for name in packet.overloads() if packet else ():
        if [str(own.type) for own in schema_of(getattr(packet, name)).arguments] == kinds:
            return getattr(packet, name)
    raise Untraceable(f"calls {op}")


def _shape_depends_on_values(node: Node) -> bool:
    if node.op.overloadpacket in (aten.index, aten.index_put):
        return any(index and index.dtype is torch.bool and not index.constant for index in node.args[1])
    return torch.Tag.dynamic_output_shape in node.op.tags and not all(own.constant for own in node.operands())


def _caller() -> FrameType:
    """The code that called torch."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        if frame.f_globals["__name__"] == rewrites.__name__:
            break
        frame = frame.f_back
    return frame


_BETWEEN = (__package__, "torch._", "torch.utils._", "torch.overrides")


def _is_ours() -> bool:
    """Whether a rewrite has called the operator."""
    return _caller().f_globals["__name__"] == rewrites.__name__


def _asks_whether_to_project() -> bool:
    """`TensorSpec.project` skips values that are inside. Under torch.compile it projects them all, and so here."""
    caller = _caller()
    return any(frame and frame.f_code is TensorSpec.project.__code__ for frame in (caller, caller.f_back))
