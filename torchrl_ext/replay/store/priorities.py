"""Priorities: a sum tree over the log's slots, and the arithmetic that turns errors into its weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

FAN_OUT = 32
LEAST_PRIORITY = 1e-12  # stands in for zero, since a weight of zero means that no window starts here
MOST_WEIGHT = 1e290  # leaves room for the sums
_ONES = np.ones(FAN_OUT)  # a product with these is three times as fast as a sum of short rows


@cache
def level_sizes(slots: int) -> list[int]:
    """The lengths of the tree's levels, leaves first. The last level is one node."""
    sizes = [-(-slots // FAN_OUT) * FAN_OUT]
    return sizes if slots <= FAN_OUT else sizes + level_sizes(sizes[0] // FAN_OUT)


class SumTree:
    """Sums are always recomputed from their children, so they cannot drift."""

    def __init__(self, levels: Sequence[np.ndarray]) -> None:
        self.leaves = levels[0]
        self._levels = levels
        self._nodes = [level.reshape(-1, FAN_OUT) for level in levels]

    def refresh(self, slots: slice | np.ndarray) -> None:
        """Bring the sums up to date after a change to these leaves, or to others of the same nodes."""
        if not isinstance(slots, slice) and len(slots) == 1:  # three times as fast
            slots = slice(int(slots[0]), int(slots[0]) + 1)
        for nodes, sums in zip(self._nodes, self._levels[1:]):
            if not isinstance(slots, slice) and len(slots) < len(nodes):
                slots = slots // FAN_OUT
                sums[slots] = nodes.take(slots, 0).dot(_ONES)
            else:
                span = slots if isinstance(slots, slice) else slice(0, nodes.size)
                slots = slice(span.start // FAN_OUT, -(-span.stop // FAN_OUT))
                nodes[slots].dot(_ONES, sums[slots])

    def rebuild(self) -> None:
        for sums in self._levels[1:]:
            sums[:] = 0
        self.refresh(slice(0, len(self.leaves)))

    def is_consistent(self) -> bool:
        pairs = zip(self._nodes, self._levels[1:])
        return all(np.allclose(sums[: len(nodes)], nodes.sum(1), atol=0) for nodes, sums in pairs)

    def is_empty(self) -> bool:
        return not np.count_nonzero(self._levels[-1])

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """Slots in proportion to their weights, from `[levels, count, 1]` numbers in [0, 1).

        Each level has numbers of its own, so rounding never picks a weight of zero.
        """
        top = sum(len(level) > FAN_OUT * uniforms.shape[1] for level in self._levels)  # the cheapest to search whole
        sums = self._levels[top].cumsum()
        at = sums.searchsorted(uniforms[0, :, 0] * sums[-1], "right")
        for nodes, uniform in zip(reversed(self._nodes[:top]), uniforms[1:]):
            sums = nodes.take(at, 0).cumsum(1)
            at = at * FAN_OUT + (sums > uniform * sums[:, -1:]).argmax(1)
        return at


def check_priorities(values: np.ndarray, alpha: float, name: str) -> None:
    """Refuse what would poison the tree."""
    most = MOST_WEIGHT ** (1 / max(alpha, 1))
    if values.size and not (values.min() >= 0 and float(values.max()) <= most):
        bad = next(value for value in values.reshape(-1).tolist() if not 0 <= value <= most)
        raise ValueError(f"{name} must be finite and not negative, got {bad}. Nothing was changed.")


def to_weights(priorities: np.ndarray, alpha: float) -> np.ndarray:
    return np.maximum(priorities**alpha, max(LEAST_PRIORITY**alpha, 1 / MOST_WEIGHT))


def mix(errors: np.ndarray, mask: np.ndarray, eta: float) -> np.ndarray:
    """`eta * max + (1 - eta) * mean` of each row of `[windows, time]` errors, over the masked steps."""
    errors = np.where(mask, errors, 0)
    return eta * errors.max(1) + (1 - eta) * errors.sum(1) / np.maximum(mask.sum(1), 1)
