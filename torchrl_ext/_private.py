"""Every use of a private TorchRL or tensordict name. Check this file first after an upgrade."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict


def unchecked_tensordict(
    entries: dict[str, Any],
    batch_size: torch.Size,
    names: Sequence[str | None] | None = None,
    device: torch.device | None = None,
) -> TensorDict:
    """Build one level of a tensordict without validating it, about ten times faster than the constructor."""
    return TensorDict._new_unsafe(entries, batch_size, device, names, False, False, False)
