"""The stages that take the place of a sum of products with sliding windows.

    out_input[point, tile, i]    = the image's patch under each tile, transformed
    out_weights[point, i, c]     = the taps, transformed
    out_products[tile, point, c] = sum(out_input[point, tile, i] * out_weights[point, i, c] for i)
    out[tile's outputs, c]       = the products, transformed, and then the stage's own epilogue

Each transform is a chain of stages, one for each window. Tiles are numbered by `group` and `row`, and output channels
by `panel` and `lane`, so that the arrays lie as a register tile reads them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction

from tilewright.dsl.conditions import all_of, any_of, is_zero, less, negate
from tilewright.dsl.dtypes import FLOAT64, DType
from tilewright.dsl.editing import name_axes, redirect, simplify_stage, substitute_axes
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import (
    Array,
    Axis,
    Read,
    Reduce,
    call,
    cast,
    const,
    fresh_axes,
    reads,
    select,
    substitute,
    substitute_cond,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.formulas import Matrix
from tilewright.dsl.index import ONE, ZERO, Cond, Index, Var, as_index, ceil_div, product
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import adding
from tilewright.dsl.reference import evaluate_stages
from tilewright.dsl.stages import Gather, Graph, plain_gather, positions, totals_of
from tilewright.dsl.tensors import Constant
from tilewright.schedules.directives import Winograd
from tilewright.schedules.plan.packing import guarded_reads
from tilewright.schedules.winograd.tiling import Tiling

_WIDEST = 1024  # rows in a group, or channels in a panel


def has_constant_weights(tiling: Tiling) -> bool:
    """Whether they can be transformed when compiling."""
    weights, axes = tiling.sliding.weights, [*tiling.shared, *tiling.channels, tiling.channel, *tiling.depths]
    used = [weights, tiling.on_weights, tiling.depth.extent, *[axis.extent for axis in axes]]
    is_fixed = not any(var.is_size for each in used for var in each.variables)
    return is_fixed and all(isinstance(read.array, Constant) for read in reads(weights))


class Rewritten:
    """The new stages, and the axes that their schedules speak of. In each chain the last stage holds the result."""

    def __init__(self, tiling: Tiling, directive: Winograd, graph: Graph) -> None:
        if not 1 <= directive.rows <= _WIDEST or not 0 <= directive.panel <= _WIDEST:
            raise ScheduleError(f"winograd takes 1 to {_WIDEST} rows, and a panel of 0 to {_WIDEST} channels")
        self.tiling, self._facts, self._stage = tiling, graph.facts, tiling.sliding.stage
        self._dtype = tiling.sliding.image.dtype
        self._names = Names(array.name for array in [*graph.declared, *graph.stage_of])
        tiles, channels = product(axis.extent for axis in tiling.pixels), tiling.channel.extent
        self.group = tiling.axis("group", ceil_div(tiles, directive.rows))
        self.row = tiling.axis("row", as_index(directive.rows))
        self.panel = tiling.axis("panel", ceil_div(channels, directive.panel) if directive.panel else ONE)
        self.lane = tiling.axis("lane", as_index(directive.panel) if directive.panel else channels)
        tile = self.group.var.index * directive.rows + self.row.var.index
        channel = self.panel.var.index * directive.panel + self.lane.var.index
        self._is_tile, self._is_channel = less(tile, tiles), less(channel, channels)
        self._values = {**_digits(tile, tiling.pixels), tiling.channel.var: channel}
        self.is_constant = has_constant_weights(tiling)
        self.inputs, self.weights = self._inputs(), self._weights()
        self.products = self._products()
        self.outputs = self._outputs()

    def stages(self) -> list[Gather]:
        """Producers first, with constant weights evaluated."""
        if not self.is_constant:
            return [*self.weights, *self.inputs, self.products, *self.outputs]
        array = self.weights[-1].array
        known = Constant(array.name, array.shape, array.dtype, evaluate_stages(self.weights, [array])[0])
        return [*self.inputs, redirect(self.products, {array: known}), *self.outputs]

    def _points(self, counts: Iterable[int]) -> list[Axis]:
        return [Axis(cut.point, as_index(count)) for cut, count in zip(self.tiling.cuts, counts, strict=True)]

    def _finished(self, stage: Gather) -> Gather:
        """With axes of its own."""
        return name_axes(simplify_stage(substitute_axes(stage, *fresh_axes(stage.axes)), self._facts))

    def _gather(self, suffix: str, axes: Sequence[Axis], value: Expr) -> Gather:
        array = Array(
            self._names.fresh(f"{self._stage.name}_{suffix}"), tuple(each.extent for each in axes), value.dtype
        )
        return plain_gather([array], axes, [value])

    def _masked(self, factor: Expr, cond: Cond, is_real: Cond, values: dict[Var, Index]) -> Expr:
        value = substitute(
            substitute(select(cond, guarded_reads(factor), const(0, factor.dtype)), values), self._values
        )
        return select(is_real, value, const(0, factor.dtype))

    def _chain(self, first: Gather, matrices: Sequence[Matrix], suffix: str, dtype: DType) -> list[Gather]:
        """`first`, and a stage that applies each matrix along the points of its window."""
        chain = [first]
        for cut, matrix in zip(self.tiling.cuts, matrices, strict=False):
            axes = [Axis(var, as_index(len(matrix)) if var is cut.point else extent) for var, extent in chain[-1].axes]
            value = _applied(matrix, chain[-1], cut.point)
            if len(chain) == len(self.tiling.cuts):
                chain.append(self._gather(suffix, axes, cast(value, dtype)))
            else:
                chain.append(self._gather(f"{suffix}{len(chain)}", axes, value))
        return chain

    def _inputs(self) -> list[Gather]:
        of = self.tiling
        points = self._points(cut.points for cut in of.cuts)
        axes = [*of.shared, *points, self.group, *of.depths, self.row, of.depth]
        patches = self._gather("input0", axes, self._masked(of.sliding.image, of.on_image, self._is_tile, of.as_image))
        return list(
            map(self._finished, self._chain(patches, [c.matrices.input for c in of.cuts], "input", self._dtype))
        )

    def _weights(self) -> list[Gather]:
        of = self.tiling
        points = self._points(cut.taps for cut in of.cuts)
        axes = [*of.shared, *of.channels, self.panel, *points, *of.depths, of.depth, self.lane]
        value = self._masked(of.sliding.weights, of.on_weights, self._is_channel, of.as_weights)
        taps = self._gather("weights0", axes, cast(value, FLOAT64) if self.is_constant else value)
        chain = self._chain(taps, [cut.matrices.weights for cut in of.cuts], "weights", self._dtype)
        return list(map(self._finished, chain))

    def _product_axes(self) -> list[Axis]:
        of = self.tiling
        points = self._points(cut.points for cut in of.cuts)
        return [*of.shared, *of.channels, self.panel, self.group, self.row, *points, self.lane]

    def _products(self) -> Gather:
        of, axes = self.tiling, self._product_axes()
        summed, _ = fresh_axes([*of.depths, of.depth])
        named = {axis.var.name: axis.var.index for axis in [*axes, *summed]}
        factors = [Read(x.array, tuple(named[a.var.name] for a in x.axes)) for x in (self.inputs[-1], self.weights[-1])]
        # A phase that lacks its first or last tap has zeros for the weights of its first or last product.
        counted = all_of(
            any_of([negate(is_zero(cut.point.index - point)), substitute_cond(of.tap_tests(cut), {cut.point: tap})])
            for cut in of.cuts
            for point, tap in [(0, ZERO), (cut.points - 1, as_index(cut.taps - 1))]
        )
        counted = substitute_cond(counted, {axis.var: named[axis.var.name] for axis in of.depths})
        reducer = adding(self._dtype)
        total = Reduce(reducer, summed, (call("mul", *factors),), counted, reducer.init)
        return self._finished(replace(self._gather("products", axes, totals_of(total)[0]), reduction=total))

    def _outputs(self) -> list[Gather]:
        of, stage, (*others, last) = self.tiling, self._stage, self.tiling.cuts
        assert stage.reduction is not None
        products = replace(self.products, axes=tuple(self._product_axes()))
        chain = self._chain(products, [cut.matrices.output for cut in others], "output", self._dtype)
        zero = const(0, self._dtype)
        total = select(of.sliding.on_output, _applied(last.matrices.output, chain[-1], last.point), zero)
        total = total if stage.reduction.init[0] is zero else call("add", stage.reduction.init[0], total)
        epilogue = tuple(swap(value, {totals_of(stage.reduction)[0]: total}) for value in stage.epilogue)
        axes = [Axis(var, as_index(last.tile) if var is last.point else extent) for var, extent in chain[-1].axes]
        result = substitute_axes(Gather(stage.arrays, stage.axes, stage.at, epilogue, of.domain), axes, of.as_output)
        result = substitute_axes(result, axes, self._values)
        result = replace(result, domain=all_of([self._is_tile, self._is_channel, result.domain]))
        return list(map(self._finished, [*chain[1:], result]))


def _digits(number: Index, axes: Sequence[Axis]) -> dict[Var, Index]:
    """The point of `axes` that has this number, with the last axis running fastest."""
    values: dict[Var, Index] = {}
    for var, extent in reversed(axes[1:]):
        values[var], number = number % extent, number // extent
    return values | {axis.var: number for axis in axes[:1]}


def _applied(matrix: Matrix, source: Gather, point: Var) -> Expr:
    """Row `point` of `matrix`, times `source` along that axis. Where the axis is unrolled, only one row remains."""
    element = Read(source.array, positions(source.axes))
    column = [substitute(element, {point: as_index(k)}) for k in range(len(matrix[0]))]
    *rows, value = [_combination(row, column) for row in matrix]
    for number, row in reversed(list(enumerate(rows))):
        value = select(is_zero(point.index - number), row, value)
    return value


def _combination(row: Sequence[Fraction], values: Sequence[Expr]) -> Expr:
    """Terms that are simply added come first, so that the sum need not start with a negation."""

    def scaled(k: Fraction, value: Expr) -> Expr:
        return value if k == 1 else call("mul", value, const(float(k), value.dtype))

    def joined(total: Expr, term: tuple[Fraction, Expr]) -> Expr:
        return call("sub", total, term[1]) if term[0] == -1 else call("add", total, scaled(*term))

    first, *rest = sorted([term for term in zip(row, values, strict=True) if term[0]], key=lambda term: term[0] != 1)
    return functools.reduce(joined, rest, scaled(*first))
