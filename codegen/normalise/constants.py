"""Evaluate, once and when compiling, the stages that depend on constants alone."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilewright.codegen.normalise.rewrite import redirect
from tilewright.dsl.expr import Array, Reduce, walk
from tilewright.dsl.index import product
from tilewright.dsl.reference import evaluate_arrays
from tilewright.dsl.stages import Stage
from tilewright.dsl.tensors import Compute, Constant, Scatter, expressions, producers

# A constant that is broadcast or padded far beyond its sources is cheaper to recompute than to store.
_GROWTH, _ALWAYS_SMALL = 8, 4096


def has_fixed_sizes(array: Array) -> bool:
    roots = expressions(array)
    used = [*array.shape, *roots, *[axis.extent for axis in (array.over if isinstance(array, Scatter) else ())]]
    used += [axis.extent for node in walk(*roots) if isinstance(node, Reduce) for axis in node.axes]
    return not any(var.is_size for expr in used for var in expr.variables)


def as_constants(arrays: Sequence[Array]) -> list[Constant]:
    values = evaluate_arrays(arrays)
    return [Constant(array.name, array.shape, array.dtype, data) for array, data in zip(arrays, values, strict=True)]


def fold_constants(stages: list[Stage], kept: Collection[Array]) -> list[Stage]:
    known: set[Array] = set()
    for stage in stages:
        array, sources = stage.array, producers(stage.array)
        if array in kept or not all(isinstance(source, Constant) or source in known for source in sources):
            continue
        room = max([_ALWAYS_SMALL, *[_GROWTH * product(source.shape).offset for source in sources]])
        if isinstance(array, Compute | Scatter) and has_fixed_sizes(array) and product(array.shape).offset <= room:
            known.add(array)
    left = [stage for stage in stages if stage.array not in known]
    needed = list(dict.fromkeys(array for stage in left for array in stage.producers if array in known))
    if not needed:
        return left
    folded: dict[Array, Array] = dict(zip(needed, as_constants(needed), strict=True))
    return [redirect(stage, folded) for stage in left]
