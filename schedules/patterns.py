"""A stage's analysis with sizes put to it: what the sketches weigh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dsl.analysis import Analysis, Factors, Role, codes_in, is_constant, motion, step_from_loaded_start
from tilewright.dsl.cached import cached_property
from tilewright.dsl.expr import OPEN, Array, Axis, Read, substitute
from tilewright.dsl.index import Index, Var, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Graph, Stage
from tilewright.dsl.work import estimate, operations, points


@dataclass(frozen=True)
class Dim:
    """One axis, or a run of axes that memory treats as one."""

    axes: tuple[Axis, ...]
    size: int  # a guess, if the extent is symbolic

    @property
    def var(self) -> Var:
        """The innermost axis, whose step is the step of the whole."""
        return self.axes[-1].var

    @property
    def names(self) -> list[str]:
        return [axis.var.name for axis in self.axes]

    @cached_property
    def fixed(self) -> bool:
        return all(not extent.terms and extent is not OPEN for _, extent in self.axes)


def size_of(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


class Pattern:
    def __init__(self, stage: Stage, graph: Graph) -> None:
        self.stage, self.graph, self.analysis = stage, graph, Analysis(stage)
        self.store = Read(stage.array, stage.at)
        # The leading size of an image is its batch, which is often 1: threads and tiles must not count on it.
        batches = [var.name for x in graph.inputs if len(x.shape) >= 4 for var in x.shape[0].variables]
        self.typical = {**dict.fromkeys(batches, 1), **graph.typical}

    def _dims(self, axes: Sequence[Axis]) -> list[Dim]:
        return [Dim((axis,), max(self._length(axis), 1)) for axis in axes if axis.extent.constant != 1]

    def _length(self, axis: Axis) -> int:
        """Runs of loaded length that start at loaded places are taken to tile the tensor that they walk through."""
        for read in self.stage.reads if axis.extent is OPEN else ():
            for index, extent in zip(read.indices, read.array.shape, strict=True):
                runs = [each for each in self.stage.axes if each.var in index.variables and each.extent is not OPEN]
                if runs and not extent.terms and step_from_loaded_start(index, axis.var):
                    return extent.offset // max(points(runs, self.typical), 1)
        return estimate(axis.extent, self.typical)

    @cached_property
    def spatial(self) -> list[Dim]:
        """In the output's memory order, without axes of extent 1."""
        return self._dims(self.stage.axes)

    @cached_property
    def reducing(self) -> list[Dim]:
        return self._dims(self.stage.reduce_axes)

    def merged(self, dims: Sequence[Dim], packing: bool = False) -> list[Dim]:
        """`dims`, with neighbours joined wherever every access steps through both as through one.

        With `packing`, dims that only constants move with are joined regardless: those can be laid out to suit.
        """
        result: list[Dim] = []
        for dim in dims:
            if result and self._continues(result[-1], dim, packing):
                result[-1] = Dim(result[-1].axes + dim.axes, result[-1].size * dim.size)
            else:
                result.append(dim)
        return result

    def _continues(self, outer: Dim, inner: Dim, packing: bool) -> bool:
        both = {outer.var, inner.var}
        if not self.graph.dense or both & self.analysis.tested or both & self.analysis.counted:
            return False
        length = product(axis.extent for axis in inner.axes)
        moving = [read for read in self.stage.reads if both & read.variables]
        if packing and outer.fixed and inner.fixed and all(is_constant(read) for read in moving):
            moving = []
        for access in [self.store, *moving]:
            steps = [motion(access, var).step for var in (outer.var, inner.var)]
            if steps[0] is None or steps[1] is None or steps[0] is not steps[1] * length:
                return False
        return True

    def stride(self, access: Read, dim: Dim) -> int | None:
        """Elements between neighbours along `dim`, or None if that varies."""
        step = motion(access, dim.var).step
        return step if step is None else step.offset if not step.terms else max(estimate(step, self.typical), 2)

    @cached_property
    def phases(self) -> list[Dim]:
        """The short minor axes that a phase split made."""
        return [dim for dim in self.spatial if self.analysis.roles[dim.var] is Role.PHASE and dim.size <= 16]

    @cached_property
    def taps(self) -> list[Dim]:
        """Reduction axes that slide a window: they share an index with an output axis."""
        spatial = {dim.var for dim in self.spatial if dim not in self.phases}
        indices = [index for read in self.stage.reads for index in read.indices]
        sliding = {var for index in indices if index.variables & spatial for var in index.variables}
        return [
            dim for dim in self.reducing if dim.var in sliding and dim.fixed and dim.size <= 32 and self._slides(dim)
        ]

    def _slides(self, dim: Dim) -> bool:
        """Whether some output axis steps over fewer elements than a window holds, or windows are small."""
        indices = [
            i for read in self.stage.reads for i in read.indices if isinstance(i, Index) and dim.var in i.variables
        ]
        return any(abs(k) <= 8 for index in indices for atom, k in index.terms if atom is not dim.var)

    def overlaps(self, dim: Dim) -> bool:
        """Whether neighbours along `dim` read some of the same elements."""
        indices = [index for read in self.stage.reads for index in read.static or () if dim.var in index.variables]
        slides = [(tap, index) for index in indices for tap in self.taps if tap.var in index.variables]
        return any(tap.size > abs(index.coefficient(dim.var)) for tap, index in slides)

    def shares_reads(self, dim: Dim) -> bool:
        """Like `overlaps`, and also where the window is written out, as in `x[i] + x[i + 1]`."""
        moving = {read for read in self.stage.reads if dim.var in read.variables}
        return self.overlaps(dim) or any(substitute(read, {dim.var: dim.var.index + 1}) in moving for read in moving)

    def guards_together(self, *dims: Dim) -> bool:
        """Whether one condition of the reduction involves all of `dims`."""
        return any(all(dim.var in cond.variables for dim in dims) for cond in self.analysis.term_tests)

    @property
    def factors(self) -> Factors | None:
        """Those of a contraction."""
        return self.analysis.factors if self.analysis.operands else None

    @cached_property
    def unpacked(self) -> Expr | None:
        """The factor that is made of weights which are to stay narrow in memory."""
        if self.stage.name not in self.graph.rewrites.narrow_weights:
            return None
        codes = {factor: read for factor in self.analysis.factors or () if (read := codes_in(factor))}
        return max(codes, key=lambda factor: is_constant(codes[factor]), default=None)

    @cached_property
    def work(self) -> float:
        """Operations on single elements, in all."""
        term = operations(self.stage.reduction) if self.stage.reduction else 0
        rest = operations(*self.stage.expressions) - term + 1
        return size_of(self.spatial) * (size_of(self.reducing) * term + rest)

    def elements(self, array: Array) -> int:
        return math.prod(estimate(extent, self.typical) for extent in array.shape)

    def bytes(self, array: Array) -> int:
        return self.elements(array) * array.dtype.itemsize
