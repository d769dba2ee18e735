"""A stage that holds one factor of an integer sum with several of its terms in each word.

The stage keeps the dimensions of the tensor that the factor reads, so windows that overlap share their words. It also
covers the padding, which leaves the sum itself without borders.

    x.get((y + t - 1, 4 * i + j), 0) for j in range(4)    becomes    x_words[y + t, i]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tilewright.dsl.analysis import is_constant, main_read
from tilewright.dsl.bounds import span
from tilewright.dsl.dtypes import INT16, INT32
from tilewright.dsl.editing import simplify_stage
from tilewright.dsl.expr import Array, Axis, Read, call, cast, const, fresh_axes, substitute
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Index, Var, fresh_var, maximum
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify, simplify_index
from tilewright.dsl.stages import Gather, plain_gather
from tilewright.dsl.work import estimate, points
from tilewright.schedules.plan.packing import guarded_reads


class _Dimension(NamedTuple):
    axis: Axis
    position: Index  # at which the sum reads it


def words_stage(name: str, parts: Sequence[Expr], bits: int, axes: Sequence[Axis], facts: Facts) -> tuple[Gather, Expr]:
    """The stage, and the int32 that reads it. `parts` are functions of `axes` that fit in `bits`, lowest first."""
    fields = [call("and", part, const((1 << bits) - 1, INT32)) for part in parts]
    word = reduce(lambda high, low: call("or", call("shl", high, const(bits, INT32)), low), reversed(fields))
    word = cast(word, INT16) if bits * len(parts) == 16 else word
    source = main_read(parts[0])
    left = dict(axes)
    dimensions: list[_Dimension] = []
    for index in source.indices if source else ():
        moving = [var for var in left if var in index.variables]
        is_shared = source and isinstance(index, Index) and moving and not is_constant(source)
        if is_shared and (merged := _merged(word, index, {var: left[var] for var in moving}, facts)):
            word = merged[0]
            dimensions.append(merged[1])
        else:
            dimensions += [_Dimension(Axis(var, left[var]), var.index) for var in moving]
        left = {var: extent for var, extent in left.items() if var not in moving}
    dimensions += [_Dimension(Axis(var, extent), var.index) for var, extent in left.items() if var in word.variables]
    own, values = fresh_axes([each.axis for each in dimensions])
    array = Array(name, tuple(axis.extent for axis in own), word.dtype)
    stage = simplify_stage(plain_gather([array], own, [guarded_reads(substitute(word, values))]), facts)
    return stage, cast(Read(array, tuple(each.position for each in dimensions)), INT32)


def _merged(word: Expr, index: Expr, moving: dict[Var, Index], facts: Facts) -> tuple[Expr, _Dimension] | None:
    """`word` with one axis in place of all that are `moving`, if it depends on them only through `index`."""
    if not isinstance(index, Index) or not all(var.is_size or var in moving for var in index.variables):
        return None
    step = math.gcd(*[k for _, k in index.terms])
    steps = Index(tuple((atom, k // step) for atom, k in index.terms), 0)
    solved = next((var for var in moving if steps.stride(var) in (1, -1)), None)
    reach = span(steps, moving, facts)
    if solved is None or reach is None:
        return None
    axis = Axis(fresh_var(next(iter(moving)).name), simplify_index(maximum(reach.hi - reach.lo + 1, 0), facts))
    if estimate(axis.extent) > points(Axis(*each) for each in moving.items()):  # most of it would never be read
        return None
    position = steps - reach.lo
    changed = substitute(word, {solved: solved.index + (axis.var.index - position) * steps.coefficient(solved)})
    changed = simplify(changed, facts)
    return (changed, _Dimension(axis, position)) if changed.variables.isdisjoint(moving) else None
