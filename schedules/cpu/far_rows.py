"""Rows of a large table that are chosen by loaded indices. No hardware prefetcher foresees them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.dsl.expr import Read
from tilewright.dsl.index import Index
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.directives import Prefetch
from tilewright.schedules.patterns import Dim, Pattern

_ROWS_AHEAD = 16  # about as many misses as a core keeps in flight


def rows_ahead(
    pattern: Pattern, target: CpuTarget, accesses: Sequence[Read], around: Sequence[Dim], row: Dim, loops: Sequence[str]
) -> Iterator[Prefetch]:
    """For the accesses whose rows lie along `row`, and are chosen by dims of `around` that are still `loops`."""
    for array, access in {each.array: each for each in accesses}.items():
        chosen_by = {var for index in access.indices if not isinstance(index, Index) for var in index.variables}
        dims = [dim for dim in around if dim.var in chosen_by and dim.var.name in loops]
        if not dims or pattern.stride(access, row) != 1 or pattern.bytes(array) < target.l2_bytes:
            continue
        at = dims[-1]
        # Along a short loop, the first rows of every run would come unannounced.
        if len(dims) > 1 and at.fixed and at.size <= 4 * _ROWS_AHEAD:
            yield Prefetch(array.name, at.var.name, -(-_ROWS_AHEAD // at.size), dims[-2].var.name)
        else:
            yield Prefetch(array.name, at.var.name, _ROWS_AHEAD)
