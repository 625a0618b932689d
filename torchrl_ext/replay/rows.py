"""Arrays as one row of bytes a step: comparing rows, and hashing them."""

from __future__ import annotations

import hashlib
from functools import cache

import numpy as np

_WORDS = (np.uint32, np.uint8, np.uint16, np.uint8)  # by a row's length modulo 4
_SMALL_BYTES = 2**17  # below this, the cost of a numpy call counts for more than its speed


def as_bytes(array: np.ndarray) -> np.ndarray:
    """`[steps, bytes]`, a view where possible."""
    rows = array if array.ndim == 2 else array.reshape(len(array), array.size // max(len(array), 1))
    return (rows if rows.strides[1] == rows.itemsize else rows.copy()).view(np.uint8)


def is_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether all steps are the same in both, bit for bit."""
    return a.tobytes() == b.tobytes() if a.nbytes < _SMALL_BYTES else bool(same_bytes(a, b).all())


def same_bytes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each step, whether it is the same in both bit for bit: NaN equals NaN, and -0.0 is not 0.0."""
    same = np.empty(len(a), bool)
    same.fill(True)
    if a.nbytes < _SMALL_BYTES and a.tobytes() == b.tobytes():
        return same
    a, b = as_bytes(a), as_bytes(b)
    word = f"u{np.gcd(a.shape[1], 8)}"
    a, b = a.view(word), b.view(word)
    if a.shape[1] < 64:  # numpy reduces short rows slowly
        same[(a != b).reshape(-1).nonzero()[0] // a.shape[1]] = False
        return same
    return (a == b).all(1)


def digest(rows: np.ndarray) -> np.ndarray:
    """An int64 for each row of `[steps, bytes]`: the multilinear hash, which is part of the format.

    Two rows that differ collide with a chance of about 2 ** -32 at worst. zlib would need a call for each row, and
    hand the GIL over in each.
    """
    words: np.ndarray = rows.view(_WORDS[rows.shape[1] % 4])
    factors = _factors(words.shape[1])
    return words.dot(factors) if rows.size < _SMALL_BYTES else np.einsum("ij,j->i", words, factors)


@cache
def _factors(count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(b"torchrl_ext").digest(8 * count), "<i8") | 1
