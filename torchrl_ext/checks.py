"""Numeric arguments, however they are written: 1e6, or a numpy or torch scalar."""

from __future__ import annotations

import math
from typing import Any


def real(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """`value` as a finite float within the bounds."""
    if isinstance(value, str) or not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        bounds = f"finite and at least {least}" if most == math.inf else f"between {least} and {most}"
        raise ValueError(f"{name} must be {bounds}, got {value!r}")
    return float(value)


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """`value` as an int within the bounds."""
    if not real(name, value, least, most).is_integer():
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)
