"""The private TorchRL names that replay uses."""

from __future__ import annotations

from typing import Any

import torch


def skip_collation(buffer: Any) -> None:
    """Give a buffer under construction the identity collate function, unless the user chose one."""
    if buffer._init_collate_fn is None:
        buffer._init_collate_fn = _identity


def _identity(data: Any) -> Any:
    return data


def generator_of(sampler: Any) -> torch.Generator | None:
    """The generator that the sampler's buffer was given."""
    return sampler._rng


def count_sample(buffer: Any, windows: int) -> None:
    """Keep the sampling figures of `buffer.stats()`."""
    buffer._sample_call_count_value += 1
    buffer._sampled_item_count_value += windows
