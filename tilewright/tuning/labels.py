"""Plausible values for an integer input that names positions, such as the indices that pooling hands to unpooling.

Random numbers would fail the op's checks. But an op that asks `indices[...] == position` says what it expects.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.dsl.conditions import all_of, within
from tilewright.dsl.dtypes import INT64, is_integer
from tilewright.dsl.expr import Axis, Call, Read, call, can_fail, cast, const, reached, reads
from tilewright.dsl.index import Index, as_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import greatest
from tilewright.dsl.reference import evaluate
from tilewright.dsl.stages import Stage
from tilewright.dsl.tensors import Constant, Input, Program, Scattered
from tilewright.runtime.memory import HostArray, aligned_copy

_LOTS = 4093


def _lands(stage: Stage) -> Expr:
    """Where the stage's point is inside its array."""
    targets = zip(stage.at, stage.array.shape, strict=True)
    return all_of(within(at, extent) for at, extent in targets if isinstance(at, Index))


def _comparisons(stages: Sequence[Stage]) -> Iterator[tuple[Read, Expr, Expr, tuple[Axis, ...]]]:
    """Each read of an input that is compared with a position; that position; when it is asked; and the loops around."""
    for stage in stages:
        for node, path in (pair for root in stage.expressions for pair in reached(root).items()):
            if isinstance(node, Call) and node.op == "eq" and len(found := reads(node)) == 1 and not can_fail(node):
                read, position = found[0], min(node.operands, key=lambda side: len(reads(side)))
                if (
                    isinstance(read.array, Input)
                    and is_integer(read.dtype)
                    and position.variables
                    and not reads(position)
                ):
                    yield read, position, _lands(stage) if reads(path) or can_fail(path) else path, stage.axes


def expected_labels(program: Program, stages: Sequence[Stage], sizes: Mapping[str, int]) -> dict[str, HostArray]:
    """For each such input, every element drawn from the positions that it is compared with."""
    # Each position gets a lot in its upper 32 bits, and the highest lot wins.
    lots = Constant("lots", (as_index(_LOTS),), INT64, np.random.default_rng(0).integers(0, 2**30, _LOTS) << 32)
    draws = {}
    for read, position, path, axes in _comparisons(stages):
        mixed = sum((axis.var.index * (131 * number + 17) for number, axis in enumerate(axes)), as_index(0)) % _LOTS
        value, array = call("add", Read(lots, (mixed,)), cast(position, INT64)), read.array
        highest, none = greatest(INT64), const(0, INT64)
        draws[array] = Scattered(array.name, array.shape, INT64, axes, read.indices, value, path, highest, none)
    if not draws:
        return {}
    drawn = evaluate(dataclasses.replace(program, inputs=(), outputs=tuple(draws.values())), [], sizes)
    return {
        array.name: aligned_copy(values.astype(np.int32).astype(array.dtype))
        for array, values in zip(draws, drawn, strict=True)
    }
