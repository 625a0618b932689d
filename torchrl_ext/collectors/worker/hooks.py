"""The keys that a post-collect hook adds to a worker's rows."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch
from tensordict import TensorDictBase

from torchrl_ext.batch import Key
from torchrl_ext.collectors.protocol.record import Field, Layout
from torchrl_ext.collectors.step import leaves


def added_fields(layout: Layout, given: Collection[Key], data: TensorDictBase, may_add: bool) -> Layout:
    """The layout with room for the keys of `data` beyond those that the hook was `given`."""
    new = {key: value for key, value in leaves(data).items() if key not in given and not Field(key, (), None).private}
    for key, value in new.items():
        if not may_add or not isinstance(value, torch.Tensor):
            raise ValueError(
                f"post_collect_hook added the key {key}. It can add tensors only, in its first call, and only where "
                "no row can be short; add the key with postproc instead"
            )
    fields = [Field(key, tuple(value.shape[data.ndim :]), value.dtype) for key, value in sorted(new.items())]
    return replace(layout, fields=(*layout.fields, *fields), added=tuple(sorted(new))) if new else layout
