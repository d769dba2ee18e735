"""The arrays that planning and lowering add."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dsl.expr import Array
from tilewright.dsl.index import Index, product
from tilewright.dsl.tensors import Constant


@dataclass(eq=False, repr=False)
class Local(Array):
    """Storage for a copy, a region or totals. If `covers_loops`, no iteration can index outside it, guarded or not."""

    covers_loops: bool


class Spilled(Local):
    """A work-item's own storage that is used too seldom to be worth its registers."""


class Shared(Local):
    """Storage in a work-group's local memory."""


@dataclass(eq=False, repr=False)
class Swizzled(Shared):
    """Within each row of `row_bytes`, pieces of 16 bytes change places, so that a column meets every bank."""

    row_bytes: int


@dataclass(eq=False, repr=False)
class Packed(Constant):
    """A packed constant, which no iteration can index outside of. With `strides`, `data` has gaps."""

    strides: tuple[Index, ...] = ()


class Image(Packed):
    """A packed constant that an OpenCL kernel gets as an image2d_t."""


def dense_strides(shape: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))
