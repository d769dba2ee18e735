"""Dot products of the narrow integers inside two int32 words. Rewrites bring these in; no op is written with them.

The first integer is a word's lowest. The sum wraps like any other in int32, and never saturates.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Field(NamedTuple):
    """What each integer in a word may be."""

    bits: int
    least: int
    greatest: int

    @property
    def is_signed(self) -> bool:
        return self.least < 0


class Dot(NamedTuple):
    terms: int
    left: Field
    right: Field


_U8, _S8, _S16 = Field(8, 0, 255), Field(8, -128, 127), Field(16, -(2**15), 2**15 - 1)

# By the operation of a `Call`.
DOTS = {
    "dot_u8s8": Dot(4, _U8, _S8),
    "dot_u8s7": Dot(4, _U8, Field(8, -64, 64)),  # two such products always fit in 16 bits
    "dot_s8s8": Dot(4, _S8, _S8),
    "dot_u8u8": Dot(4, _U8, _U8),
    "dot_s16s16": Dot(2, _S16, _S16),
}
# These make a word of two 16-bit integers from the two lowest bytes of another, so that weights can stay bytes.
WIDENINGS = {"widen_s8": _S8, "widen_u8": _U8}


def _part(word: Any, field: Field, position: int) -> Any:
    narrow = np.dtype(f"{'i' if field.is_signed else 'u'}{field.bits // 8}")
    return np.asarray(word >> field.bits * position).astype(narrow).astype(np.int64)


def evaluate_on_words(op: str, *words: Any) -> Any:
    """One of `DOTS` or `WIDENINGS`, in NumPy."""
    if op in WIDENINGS:
        low, high = (_part(words[0], WIDENINGS[op], n) for n in range(2))
        return np.asarray(high << 16 | low & 0xFFFF).astype(np.int32)
    dot = DOTS[op]
    total = sum(_part(words[0], dot.left, n) * _part(words[1], dot.right, n) for n in range(dot.terms))
    return np.asarray(total).astype(np.int32)
