"""Ways to record an operator with fewer nodes. In a small network each costs about as much as a layer does."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchrl_ext.collectors.tracing.graph import Graph, Node, Value, aten, replaced, reshape

_LONGEST_COLUMN = 64  # ONNX Runtime broadcasts row by row, which is 50 times slower where each has one element
_ALONG_A_DIM = (aten._softmax.default, aten._log_softmax.default, aten.logsumexp.default, aten.sum.dim_IntList)
_ALONG_A_DIM += (aten.argmax.default, aten.gather.default)  # type: ignore[assignment]


def shortened(graph: Graph, node: Node, example: torch.Tensor) -> Value:
    """The value of a node with one result."""
    op, args = node.op, node.args
    if op.overloadpacket in (aten.clone, aten._to_copy) or (op is aten.sum.dim_IntList and _keeps_all(node, example)):
        return reshape(graph.cast(args[0], example.dtype), example.shape)
    if op in (aten.cat.default, aten.stack.default) and len(args[0]) == 1:
        return reshape(args[0][0], example.shape)
    if op in (aten.addmm.default, aten.mm.default) and not node.kwargs and (weight := _transposed(args[-1])):
        node = Node(aten.linear.default, (args[-2], weight, *args[:-2]), {})
    elif torch.Tag.pointwise in op.tags and (shape := _any_shape(node, example)):
        return _in_shape(graph, node, example, shape)
    elif op in _ALONG_A_DIM and _is_along_one_row(node):
        row = replaced(args, Value, lambda own: reshape(own, (1, own.shape[-1])))
        dim = [-1] if isinstance(args[1], list) else -1
        return reshape(graph.apply(op, row[0], dim, *row[2:], **node.kwargs), example.shape)
    return graph.add(node, [example])[0]


def _keeps_all(node: Node, example: torch.Tensor) -> bool:
    return example.numel() == node.args[0].shape.numel()


def _transposed(value: Value) -> Value | None:
    node = value.node
    return node.args[0] if node and node.op is aten.permute.default else None


def _is_along_one_row(node: Node) -> bool:
    """One env's layers give a row of shape `[1, n]`, which these operators can take as it is."""
    dim = node.args[1] if len(node.args) > 1 else None
    return dim in (0, -1, [0], [-1]) and all(len(own.shape) == 1 for own in node.operands())


def _any_shape(node: Node, example: torch.Tensor) -> Sequence[int] | None:
    """Where nothing is broadcast, any shape will do. This is one that an operand has without a reshape."""
    operands, size = list(node.operands()), example.numel()
    if not example.ndim or any(own.shape.numel() != 1 and own.shape != example.shape for own in operands):
        return None
    made = [own.root for own in operands if own.root.node and not own.root.node.random and own.shape == example.shape]
    if made and made[0].shape and (made[0].shape[-1] > 1 or size <= _LONGEST_COLUMN):
        return made[0].shape
    return (1, size) if example.ndim == 1 or made else None


def _in_shape(graph: Graph, node: Node, example: torch.Tensor, shape: Sequence[int]) -> Value:
    def fitted(own: Value) -> Value:
        if own.shape == example.shape:
            return reshape(own, shape)
        return own if not own.shape else reshape(own, [1] * len(shape))  # torch promotes a scalar differently

    node.args, node.kwargs = replaced((node.args, node.kwargs), Value, fitted)
    return reshape(graph.add(node, [example.reshape(tuple(shape))])[0], example.shape)
