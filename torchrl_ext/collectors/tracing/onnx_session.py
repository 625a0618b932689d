"""Nodes as an ONNX Runtime session, translated by onnxscript's library of ATen operators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import BuilderFeature, TapeBuilder, evaluator, ir, opset18
from onnxscript.function_libs.torch_lib import ops, registration

from torchrl_ext._private import schema_of
from torchrl_ext.collectors.tracing.graph import PICKING, Node, Value, agree, aten, found_in, replaced

onnxruntime.disable_telemetry_events()  # in case the program imported it before this package

_OPSET = 18
onnx: Any = opset18
_LEAST_BYTES_FOR_THREADS = 1 << 20
_CONDITIONS = ("condition", "mask")
_WITHOUT_MEANING = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_TRIALS = 16
_EXTREMES = (0, 0, 1, 1, -1, 0.5, -2.5, 1e-8, 20, -20, 100, -100)
# These only move, add or multiply, and need no further trials.
_PLAIN = {aten.linear, aten.convolution, aten.bmm, aten.mm, aten.addmm, aten.permute, aten.slice, aten.expand, aten.cat}
_PLAIN |= {aten.add, aten.sub, aten.mul, aten.neg, aten.where, aten.gather, aten.stack, aten._to_copy}
_PLAIN |= {aten.max_pool2d_with_indices}  # whose indices differ on ties, and are for the backward pass
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


class Session:
    """Computes `outputs` from the values that its nodes use and do not make. `fixed` ones can become constants."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value], fixed: Collection[Value] = ()) -> None:
        builder = _Builder()
        with evaluator.default_as(builder):
            for node in nodes:
                builder.translate(node)
        self.inputs, self.outputs = builder.inputs, {f"out{i}": value for i, value in enumerate(outputs)}
        self.fixed = {name: value for name, value in self.inputs.items() if value.root in fixed}
        self._model = builder.model(self.outputs)
        touched = [*self.inputs.values(), *(value for node in nodes for value in node.outputs)]
        heavy = sum(value.example.nbytes for value in touched) > _LEAST_BYTES_FOR_THREADS
        self._threads = torch.get_num_threads() if heavy else 1
        self._session = _load(self._model.SerializeToString(), {}, self._threads)
        if self.fixed:
            self._declare_fixed()

    def _declare_fixed(self) -> None:
        graph = self._model.graph
        for given in [given for given in graph.input if given.name in self.fixed]:
            graph.input.remove(given)
            shape, dtype = self.fixed[given.name].shape, given.type.tensor_type.elem_type
            constant = graph.initializer.add(name=given.name, dims=shape, data_type=dtype, data_location="EXTERNAL")
            constant.external_data.add(key="location", value="memory")

    def bind(self, array_of: Callable[[Value], np.ndarray], frozen: bool = False) -> Callable[[], None]:
        """A call that runs on these arrays' memory. With `frozen`, the fixed ones are read now, and only now."""
        session, inputs = self._session, self.inputs
        if frozen and self.fixed:
            constants = {name: array_of(value) for name, value in self.fixed.items()}
            session = _load(self._model.SerializeToString(), constants, self._threads)
            inputs = {name: value for name, value in inputs.items() if name not in constants}
        binding = session.io_binding()
        for bind, values in ((binding.bind_input, inputs), (binding.bind_output, self.outputs)):
            for name, value in values.items():
                array = array_of(value)
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return partial(session.run_with_iobinding, binding)


def runs_in_onnx(node: Node) -> bool:
    """Whether the node has a translation, ONNX Runtime has its kernels, and it gives torch's result."""
    if node.random:
        return False
    if node.op.overloadpacket in _DIVISIONS and not node.outputs[0].dtype.is_floating_point:
        divisor = node.args[1]
        if isinstance(divisor, Value) and not divisor.constant:  # zero would end the process
            return False
    if node.precise and node.op not in _PRECISE:
        return False
    try:
        arrays = {value: value.example.numpy().copy() for value in node.operands()}
        results = [torch.zeros(value.shape, dtype=value.dtype).numpy() for value in node.outputs]
        run = Session([node], node.outputs).bind((arrays | dict(zip(node.outputs, results))).__getitem__)
        for _ in _trials(node, arrays):
            run()
            expected = found_in(node.call(lambda value: torch.from_numpy(arrays[value])), torch.Tensor)
            if not all(agree(result, tensor.numpy()) for result, tensor in zip(results, expected)):
                return False
    except Exception:
        return False
    return True


def _trials(node: Node, arrays: dict[Value, np.ndarray]) -> Iterator[None]:
    """The recorded operands, and then extreme, equal and missing values in their place."""
    yield
    varying = [array for value, array in arrays.items() if not value.constant and array.dtype.kind == "f"]
    if node.op.overloadpacket in _PLAIN or not varying:
        return
    rng = np.random.default_rng(0)
    for trial in range(_TRIALS if max(array.size for array in varying) < 256 else 2):
        for array in varying:
            array[...] = rng.choice(_EXTREMES, array.shape)
            if trial % 2 and node.op not in PICKING:
                array.flat[rng.integers(array.size)] = np.nan
        yield


def _load(model: bytes, constants: dict[str, np.ndarray], threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in constants.values()]
    if constants:
        options.add_external_initializers(list(constants), values)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    return ir.DataType.from_numpy(torch.empty(0, dtype=dtype).numpy().dtype)


def _typed(value: ir.Value, shape: Any, dtype: torch.dtype) -> ir.Value:
    value.shape, value.dtype = ir.Shape(list(shape)), _onnx_dtype(dtype)
    return value


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda a, b: getattr(onnx, name)(*((b, a) if reflected else (a, b)))


class _Operand(ir.Value):
    """The library's functions use Python's operators on their arguments."""

    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_operator, ("Add", "Sub", "Mul", "Div", "Pow"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(name, True) for name in ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))

    def __neg__(self) -> Any:
        return onnx.Neg(self)


class _Builder:
    """An onnxscript evaluator that writes down the operators that the library's functions call."""

    def __init__(self) -> None:
        self.inputs: dict[str, Value] = {}
        self._tape = TapeBuilder(features=BuilderFeature.SCHEMA_AWARE)
        self._inputs: list[ir.Value] = []
        self._made: dict[Value, ir.Value] = {}
        self._shaped: dict[tuple[Value, torch.Size], ir.Value] = {}

    def eval_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        args = list(args)
        while args and args[-1] is None:
            args.pop()
        outputs = [_Operand() for _ in range(kwargs.get("num_outputs", len(op.op_signature.outputs)))]
        return self._tape.call_op(op.name, args, kwargs, version=_OPSET, outputs=outputs)

    def eval_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function.function(*args, **kwargs)

    def _op(self, name: str, *args: Any, **attributes: Any) -> Any:
        return self._tape.call_op(name, args, attributes, version=_OPSET, outputs=[_Operand()])

    def _constant(self, tensor: torch.Tensor) -> ir.Value:
        value = self._op("Constant", value=ir.tensor(tensor.numpy().copy()))
        return _typed(value, tensor.shape, tensor.dtype)

    def _operand(self, value: Value) -> ir.Value:
        key = value.root, value.shape
        if key not in self._shaped:
            if value.constant:
                made = self._constant(value.example)
            elif value.root in self._made:
                made = self._op("Reshape", self._made[value.root], self._constant(torch.tensor(value.shape).long()))
            else:  # memory can be bound in any shape
                made = _Operand(name=f"in{len(self._inputs)}")
                self.inputs[f"in{len(self._inputs)}"] = value
                self._inputs.append(made)
            self._shaped[key] = _typed(made, value.shape, value.dtype)
        return self._shaped[key]

    def _cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        if value.dtype == _onnx_dtype(dtype):
            return value
        return _typed(self._op("Cast", value, to=int(_onnx_dtype(dtype))), value.shape or (), dtype)

    def translate(self, node: Node) -> None:
        op, (args, kwargs) = node.op, replaced((node.args, node.kwargs), Value, self._operand)
        if op is aten._to_copy.default:
            results = onnx.Cast(args[0], to=int(_onnx_dtype(node.outputs[0].dtype)))
        else:
            if torch.Tag.pointwise in op.tags or op.overloadpacket in (aten.cat, aten.stack, aten.sum, aten.cumsum):
                op, args = self._promoted(node, args)
            kwargs = {name: value for name, value in kwargs.items() if name not in _WITHOUT_MEANING}
            args, kwargs = replaced((args, kwargs), torch.dtype, _onnx_dtype)
            results = (_PRECISE[op] if node.precise else _translation(op))(*args, **kwargs)
        for value, result in zip(node.outputs, found_in(results, ir.Value), strict=True):
            result = result if result.dtype is None else self._op("Identity", result)  # it is an operand
            self._made[value] = self._shaped[value, value.shape] = _typed(result, value.shape, value.dtype)

    def _promoted(self, node: Node, args: Sequence[Any]) -> tuple[Any, list[Any]]:
        """ONNX has no type promotion, and takes numbers as tensors."""
        op, dtype = node.op, node.outputs[0].dtype
        if op.overloadpacket in _COMPARISONS:
            dtype = torch.result_type(*replaced(node.args, Value, lambda value: value.example))
        elif dtype is torch.bool:  # a test, or logic
            dtype = next(node.operands()).dtype if op.overloadpacket is not aten.where else dtype
        arguments = schema_of(op).arguments
        if len(arguments) > 1 and arguments[1].name == "other":
            op = getattr(op.overloadpacket, "Tensor", op) if op.__name__.endswith(".Scalar") else op
        promoted = []
        for argument, arg in zip(schema_of(op).arguments, args):
            if isinstance(arg, (int, float)) and isinstance(argument.type, torch.TensorType):
                arg = self._constant(torch.tensor(arg, dtype=dtype))
            elif argument.name not in _CONDITIONS:
                arg = replaced(arg, ir.Value, lambda value: self._cast(value, dtype))
            promoted.append(arg)
        return op, promoted

    def model(self, outputs: dict[str, Value]) -> Any:
        named = [self._made[value] for value in outputs.values()]
        for name, value in zip(outputs, named):
            value.name = name
        graph = ir.Graph(self._inputs, named, nodes=self._tape.nodes, opset_imports={"": _OPSET}, name="call")
        return ir.to_proto(ir.Model(graph, ir_version=10))


def _translation(op: Any) -> Callable[..., Any]:
    if op in _OWN:
        return _OWN[op]
    return registration.default_registry[f"aten::{op.__name__.removesuffix('.default')}"].overloads[0]


def _slice(x: Any, dim: int, start: int, stop: int) -> Any:
    return onnx.Slice(x, [start], [stop], [dim])


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return onnx.Softplus(x) if beta == 1 and threshold >= 20 else ops.nn.aten_softplus(x, beta, threshold)


def _in_double(name: str) -> Callable[[Any], Any]:
    return lambda x: onnx.CastLike(getattr(onnx, name)(onnx.Cast(x, to=int(ir.DataType.DOUBLE))), x)


_PRECISE = {aten.tanh.default: _in_double("Tanh"), aten.sigmoid.default: lambda x: onnx.Reciprocal(onnx.Exp(-x) + 1)}
# Where the library has none, or one of many nodes. Only `Memory` makes slices.
_OWN: dict[Any, Callable[..., Any]] = {
    aten.slice.Tensor: _slice,
    aten.softplus.default: _softplus,
    aten.rsub.Tensor: lambda x, other, alpha=1: other - (x if alpha == 1 else x * alpha),
    aten._is_all_true.default: ops.core.aten_all,
    aten._is_any_true.default: ops.core.aten_any,
}
