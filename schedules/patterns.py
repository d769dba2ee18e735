"""How a stage walks memory: what the default scheduler reads instead of an op's name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dsl.cached import cached_property
from tilewright.dsl.conditions import comparisons
from tilewright.dsl.expr import Array, Axis, Call, Read, reads, walk
from tilewright.dsl.index import ZERO, Cond, Index, Max, Min, Var, product
from tilewright.dsl.names import is_phase_name
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Graph, Stage
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import estimate, operations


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
        return all(not axis.extent.terms for axis in self.axes)


def size_of(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


class Pattern:
    def __init__(self, stage: Stage, graph: Graph) -> None:
        self.stage, self.graph = stage, graph
        self.store = Read(stage.array, stage.at)
        # The leading size of an image is its batch, which is often 1: threads and tiles must not count on it.
        batches = [var.name for x in graph.inputs if len(x.shape) >= 4 for var in x.shape[0].variables]
        self.typical = {**dict.fromkeys(batches, 1), **graph.typical}

    def _dims(self, axes: Sequence[Axis]) -> list[Dim]:
        return [Dim((axis,), max(estimate(axis.extent, self.typical), 1)) for axis in axes if axis.extent.constant != 1]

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
        if not self.graph.dense or both & self.tested or both & self.counted:
            return False
        length = product(axis.extent for axis in inner.axes)
        moving = [read for read in self.stage.reads if both & read.variables]
        if packing and outer.fixed and inner.fixed and all(is_constant(read) for read in moving):
            moving = []
        for access in [self.store, *moving]:
            steps = [_step(access, var) for var in (outer.var, inner.var)]
            if steps[0] is None or steps[1] is None or steps[0] is not steps[1] * length:
                return False
        return True

    def stride(self, access: Read, dim: Dim) -> int | None:
        """Elements between neighbours along `dim`, or None if that varies."""
        step = _step(access, dim.var)
        return step if step is None else step.offset if not step.terms else max(estimate(step, self.typical), 2)

    @cached_property
    def _leaves(self) -> list[Expr]:
        return [node for node in walk(self.stage.body, self.stage.domain) if isinstance(node, Index | Cond)]

    @cached_property
    def tested(self) -> set[Var]:
        """Axes with borders: some condition or clamp moves with them."""
        found = {var for leaf in self._leaves if isinstance(leaf, Cond) for var in leaf.variables}
        atoms = [atom for leaf in self._leaves if isinstance(leaf, Index) for atom in leaf.atoms()]
        return found | {var for atom in atoms if isinstance(atom, Min | Max) for var in atom.variables}

    @cached_property
    def counted(self) -> set[Var]:
        """Axes whose value is computed with, rather than only used to index."""
        users = [node for node in walk(self.stage.body) if not isinstance(node, Read)]
        return {
            var
            for node in users
            for operand in node.operands
            if isinstance(operand, Index)
            for var in operand.variables
        }

    @cached_property
    def phases(self) -> list[Dim]:
        """The short minor axes that a phase split made."""
        minor: set[object] = set()
        for position in self.stage.at:
            if isinstance(position, Index) and len(position.variables) > 1:
                minor |= {atom for atom, k in position.terms if k < max(k for _, k in position.terms)}
            elif isinstance(position, Index):
                minor |= {var for var in position.variables if is_phase_name(var.name)}
        return [dim for dim in self.spatial if dim.var in minor and dim.size <= 16]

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

    @cached_property
    def _term_tests(self) -> list[Cond]:
        where = self.stage.reduction.where if self.stage.reduction else ZERO
        return [part for node in walk(where) if isinstance(node, Cond) for part in comparisons(node)]

    def guards_together(self, *dims: Dim) -> bool:
        """Whether one condition of the reduction involves all of `dims`."""
        return any(all(dim.var in cond.variables for dim in dims) for cond in self._term_tests)

    @cached_property
    def factors(self) -> tuple[Expr, Expr] | None:
        """The two operands of a sum of products, if each comes from one tensor."""
        reduction = self.stage.reduction
        if (
            not reduction
            or reduction.kind != "sum"
            or not isinstance(reduction.term, Call)
            or reduction.term.op != "mul"
        ):
            return None
        left, right = reduction.term.args
        sources = [main_read(left), main_read(right)]
        plain = all(read and read.static is not None and self.stage.has_loops_for(read) for read in sources)
        return (left, right) if plain else None

    @cached_property
    def work(self) -> float:
        """Operations on single elements, in all."""
        term = operations(self.stage.reduction) if self.stage.reduction else 0
        rest = operations(self.stage.body) - term + 1
        return size_of(self.spatial) * (size_of(self.reducing) * term + rest)

    def elements(self, array: Array) -> int:
        return math.prod(estimate(extent, self.typical) for extent in array.shape)

    def bytes(self, array: Array) -> int:
        return self.elements(array) * array.dtype.itemsize


def is_constant(read: Read) -> bool:
    return isinstance(read.array, Constant) and read.static is not None


def main_read(operand: Expr) -> Read | None:
    """The read that an operand is a function of; any other reads are constants that move along with it."""
    found = sorted(reads(operand), key=lambda read: (isinstance(read.array, Constant), -len(read.variables)))
    alone = all(isinstance(read.array, Constant) and read.variables <= found[0].variables for read in found[1:])
    return found[0] if found and alone else None


def _step(access: Read, var: Var) -> Index | None:
    total = ZERO
    for dim, index in enumerate(access.indices):
        if var in index.variables:
            step = _step_inside(index, var) if isinstance(index, Index) else None
            if step is None:
                return None
            total += product(access.array.shape[dim + 1 :]) * step
    return total


def _step_inside(index: Index, var: Var) -> int | None:
    """The step of `index` away from the borders where it is clamped."""
    total = 0
    for atom, k in index.terms:
        moving = [part for part in atom.parts if var in part.variables]
        step = _step_inside(moving[0], var) if isinstance(atom, Min | Max) and len(moving) == 1 else None
        if moving and step is None:
            return None
        total += k * (step or atom is var)
    return total
