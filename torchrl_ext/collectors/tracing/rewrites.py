"""Operators that are recorded as several simpler ones. Each draws the same random numbers as the original.

A rewrite that returns `NotImplemented` leaves the operator as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchrl_ext._private import decomposition_of, schema_of, unrecorded
from torchrl_ext.collectors.tracing.graph import aten


def rewrite_of(op: Any) -> Callable[..., Any]:
    """By default, torch's own for an operator that is only a composition of others."""
    name = op.overloadpacket.__name__
    if name.startswith("_foreach_"):
        return partial(_for_each, name.removeprefix("_foreach_"))
    if op in _RESAMPLERS:
        return partial(_resample, op)
    return decomposition_of(op) if op in _DECOMPOSED else _REWRITES.get(op, op.decompose)


def _require(condition: torch.Tensor, message: str) -> None:
    """A check that the original makes inside. It becomes a guard."""
    if not condition.all():
        raise RuntimeError(message)


def _multinomial(probs: torch.Tensor, samples: int, replacement: bool = False, **options: Any) -> Any:
    if samples != 1 or options.get("generator"):
        return NotImplemented
    shares = probs / probs.sum(-1, keepdim=True).abs()  # NaN if the sum is zero or infinite
    _require(shares >= 0, "probability tensor contains either `inf`, `nan` or element < 0")
    return (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)


def _normal(mean: Any, std: Any = 1.0, **options: Any) -> torch.Tensor:
    if torch.is_tensor(std):
        _require(std >= 0, "normal expects all elements of std >= 0.0")
    like = torch.broadcast_tensors(*filter(torch.is_tensor, (mean, std)))[0]
    return like.new_empty(like.shape).normal_(**options) * std + mean


def _filled(method: str, like: bool, *args: Any, **options: Any) -> torch.Tensor:
    """A function such as `rand` or `randn_like`, as a draw in place, which needs no new tensor at each call."""
    if like:
        return getattr(torch.empty_like(args[0], **options), method)()
    return getattr(torch.empty(args[-1], **options), method)(*args[:-1])


def _randint(*args: Any, **options: Any) -> torch.Tensor:
    return _filled("random_", False, *(0, *args)[-3:], **{"dtype": torch.int64, **options})


def _put_where(target: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False) -> Any:
    """`target[mask] = number`, which has a fixed shape although a mask selects."""
    mask = indices[0]
    if accumulate or len(indices) > 1 or mask.dtype is not torch.bool or values.numel() > 1:
        return NotImplemented
    mask = mask.reshape((*mask.shape, *[1] * (target.ndim - mask.ndim)))
    return target.copy_(torch.where(mask, values.reshape(()), target))


def _for_each(name: str, *args: Any, **kwargs: Any) -> Any:
    """Arithmetic on tensordicts comes as one operator over lists."""
    if not hasattr(aten, name):
        return NotImplemented
    columns = [arg if isinstance(arg, (list, tuple)) else [arg] * len(args[0]) for arg in args]
    results = [getattr(aten, name)(*row, **kwargs) for row in zip(*columns)]
    return None if name.endswith("_") else results


def _resample(op: Any, image: torch.Tensor, size: Any, *args: Any, **kwargs: Any) -> Any:
    """Resizing is linear along each axis. Two matrix products are several times quicker than either library's."""
    named = dict(zip((argument.name for argument in schema_of(op).arguments[2:]), args), **kwargs)
    if not image.is_floating_point() or named.get("scales_h") or named.get("scales_w"):
        return NotImplemented
    height, width = image.shape[-2:]
    with unrecorded():
        rows = op(torch.eye(height, dtype=image.dtype)[None, None], [size[0], height], *args, **kwargs)[0, 0]
        columns = op(torch.eye(width, dtype=image.dtype)[None, None], [width, size[1]], *args, **kwargs)[0, 0]
    return aten.lift_fresh(rows) @ (image @ aten.lift_fresh(columns))


def one_hot(index: torch.Tensor, num_classes: int = -1) -> Any:
    """Torch's own reads the least and the greatest index into Python."""
    if num_classes < 0 or index.dtype is not torch.int64:
        return NotImplemented
    _require((index >= 0) & (index < num_classes), "Class values must be non-negative and smaller than num_classes.")
    return (index.unsqueeze(-1) == torch.arange(num_classes)).long()


_RESAMPLERS = (aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)
# It changes its running statistics, which its schema does not say.
_DECOMPOSED = (aten.native_batch_norm.default,)
_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.multinomial.default: _multinomial,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.float_Tensor: _normal,
    aten.rand.default: partial(_filled, "uniform_", False),
    aten.randn.default: partial(_filled, "normal_", False),
    aten.rand_like.default: partial(_filled, "uniform_", True),
    aten.randn_like.default: partial(_filled, "normal_", True),
    aten.randint.default: _randint,
    aten.randint.low: _randint,
    aten.index_put_.default: _put_where,
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten._assert_async.default: lambda condition: _require(condition, "Expected Tensor with single nonzero value"),
    aten._assert_async.msg: _require,
}
