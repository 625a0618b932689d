"""What a worker tells the parent about its envs and episodes, beyond the steps themselves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from torchrl_ext.batch import Key


@dataclass(frozen=True)
class Traits:
    """Sent before `Hello`."""

    end_flags: frozenset[Key]  # that transforms add beside the done flags, such as "end-of-life"
    exploration: frozenset[str]  # the buffers of TorchRL's exploration modules
    small_buffers: Mapping[str, bytes]  # those, and all others with at most one value an env


@dataclass(frozen=True)
class Ended:
    """Episodes whose last steps the worker writes to the replay itself, as rows of return and length."""

    episodes: np.ndarray
