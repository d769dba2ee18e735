"""What a stage is, as data: the role of each axis, how each read moves, and whether it sums products.

Rewrites, schedulers and lowering all ask here, so that they agree, and so that none needs to know an op by name.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tilewright.dsl.cached import cached_property
from tilewright.dsl.conditions import TRUE, Comparison, comparisons
from tilewright.dsl.dots import DOTS
from tilewright.dsl.dtypes import FLOAT16, FLOAT32, INT32, INT64, DType, is_float, is_narrow_float
from tilewright.dsl.expr import (
    Call,
    Cast,
    Const,
    Fail,
    Read,
    Reduce,
    Reducer,
    Select,
    can_fail,
    cast,
    reads,
    reductions,
    select,
    walk,
)
from tilewright.dsl.index import ONE, ZERO, Cond, Index, Max, Min, Phase, Var, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import adding, greatest, least
from tilewright.dsl.stages import Scan, Scatter, Stage, Total
from tilewright.dsl.tensors import Constant, Previous
from tilewright.dsl.work import estimate

_SHORT_AXIS = 4  # such as the channels of a pixel
_FAR_STEP = 16  # elements; shuffles sort out nearer ones


class Role(Enum):
    POINT = auto()  # its values write different elements
    PHASE = auto()  # likewise, as the minor digit of an axis that was split by its period
    TERM = auto()  # its values update the same element: a reduction's axis, or a scatter's whose targets may meet
    STEP = auto()  # of a scan: its values run in order
    COUPLED = auto()  # of a scan: its values read each other's state, so all finish a step before any starts the next


class Walk(Enum):
    INVARIANT = auto()
    DENSE = auto()
    STRIDED = auto()
    IRREGULAR = auto()  # by steps that vary
    LOADED = auto()  # the axis decides an index that depends on data


class Motion(NamedTuple):
    """How an access moves along an axis, away from the borders where it is clamped."""

    walk: Walk
    step: Index | None = None  # in elements, unless it varies


class Factors(NamedTuple):
    """The two sides of a product that is summed."""

    left: Expr
    right: Expr

    @property
    def sources(self) -> tuple[Read, Read] | None:
        """The read that each is a function of, if each comes from one tensor."""
        left, right = map(main_read, self)
        return (left, right) if left and right else None

    def both_ways(self) -> list[tuple[Expr, Expr]]:
        return [(self.left, self.right), (self.right, self.left)]


def summed_factors(reducer: Reducer, term: Expr, position: int = 0) -> Factors | None:
    """The factors of `term`, if it is a product and total `position` of `reducer` adds it up."""
    if reducer.operation(position) == "add" and isinstance(term, Call) and term.op == "mul":
        return Factors(*term.args)
    return None


def factors_in(reduction: Reduce | None) -> Factors | None:
    """Those of a reduction that is one sum of products."""
    return summed_factors(reduction.reducer, reduction.terms[0]) if reduction and len(reduction.terms) == 1 else None


def main_read(operand: Expr) -> Read | None:
    """The read that an operand is a function of; any other reads are constants that move along with it."""
    choosing = {each for read in reads(operand) for each in reads(*read.indices)}  # these only say where it lies
    found = [read for read in reads(operand) if read not in choosing]
    found.sort(key=lambda read: (isinstance(read.array, Constant), -len(read.variables)))
    alone = all(isinstance(read.array, Constant) and read.variables <= found[0].variables for read in found[1:])
    return found[0] if found and alone else None


def codes_in(factor: Expr) -> Read | None:
    """The integers that a float is unpacked from; any other reads, such as scales, move along with them."""
    found = reads(factor)
    if not is_float(factor.dtype) or can_fail(factor) or reductions(factor) or any(x.static is None for x in found):
        return None
    integers = [read for read in found if read.dtype.kind in "iu"]
    codes = max(integers, key=lambda read: estimate(product(read.array.shape)), default=None)
    return codes if codes and all(read.variables <= codes.variables for read in found) else None


def is_plain(read: Read) -> bool:
    """Whether it can be made anywhere: its indices need no check, no reduction and no state of a scan."""
    if any(isinstance(each.array, Previous) for each in reads(*read.indices)):
        return False
    return not any(isinstance(node, Fail | Reduce | Total) for node in walk(*read.indices))


def is_constant(read: Read) -> bool:
    return isinstance(read.array, Constant) and read.static is not None


def indices_in(*roots: Expr) -> list[Index]:
    """Those in conditions too."""
    found: list[Index] = []
    for node in walk(*roots):
        if isinstance(node, Index):
            found.append(node)
        elif isinstance(node, Cond):
            found += [part.index for part in comparisons(node)]
    return found


def has_fixed_sizes(stage: Stage) -> bool:
    used = [*stage.array.shape, *stage.expressions, *[extent for _, extent in stage.axes]]
    fixed = not any(var.is_size for expr in used for var in expr.variables)
    return fixed and (not isinstance(stage, Scatter) or has_fixed_sizes(stage.fill))


def motion(access: Read, var: Var) -> Motion:
    total = ZERO
    for dim, index in enumerate(access.indices):
        if var not in index.variables:
            continue
        step = _step_between_clamps(index, var) if isinstance(index, Index) else step_from_loaded_start(index, var)
        if step is None:
            return Motion(Walk.IRREGULAR if isinstance(index, Index) else Walk.LOADED)
        total += product(access.array.shape[dim + 1 :]) * step
    return Motion(Walk.INVARIANT if total is ZERO else Walk.DENSE if total is ONE else Walk.STRIDED, total)


def step_from_loaded_start(index: Expr, var: Var) -> int | None:
    """What a step of `var` adds to an index such as `start[i] + r`, until it wraps."""
    return _wrapping_step(index.value if isinstance(index, Cast) and index.value.dtype == INT32 else index, var)


def _wrapping_step(value: Expr, var: Var) -> int | None:
    match value:
        case _ if var not in value.variables:
            return 0
        case Index():
            return value.stride(var)
        case Cast(wide) if wide.dtype == INT64 and value.dtype == INT32:
            return _wrapping_step(wide, var)
        case Call("xor", (counter, Const(value=0))):  # an open axis, as `counter_of` hands it out
            return _wrapping_step(counter, var)
        case Call("add" | "sub" as op, (left, right)):
            first, second = _wrapping_step(left, var), _wrapping_step(right, var)
            return None if first is None or second is None else first + second if op == "add" else first - second
    return None


def _step_between_clamps(index: Index, var: Var) -> int | None:
    total = 0
    for atom, k in index.terms:
        moving = [part for part in atom.parts if var in part.variables]
        if atom is var:
            total += k
        elif moving:
            step = _step_between_clamps(moving[0], var) if isinstance(atom, Min | Max) and len(moving) == 1 else None
            if step is None:
                return None
            total += k * step
    return total


@dataclass(frozen=True)
class Analysis:
    stage: Stage

    @cached_property
    def roles(self) -> dict[Var, Role]:
        stage = self.stage
        apart = self._deciding_targets() if isinstance(stage, Scatter) else dict(stage.axes)
        roles = {
            var: Role.TERM if var not in apart else Role.PHASE if isinstance(var, Phase) else Role.POINT
            for var, _ in stage.axes + stage.reduce_axes
        }
        if isinstance(stage, Scan):
            coupled = itertools.compress(stage.cells, stage.coupled)
            roles |= {var: Role.COUPLED for cell in coupled for var in cell.variables}
            roles |= dict.fromkeys(stage.step.variables, Role.STEP)
        return roles

    @cached_property
    def running_total(self) -> tuple[Reducer, Expr] | None:
        """For a scan that only adds a term to its one state, or keeps the extreme: the reducer, and that term."""
        stage = self.stage
        if not isinstance(stage, Scan) or len(stage.states) > 1 or any(stage.coupled) or stage.reduction:
            return None
        previous, _, step = stage.states[0]
        reducers = {"add": adding, "maximum": greatest, "minimum": least}
        if not isinstance(step, Call) or step.op not in reducers:
            return None
        for total, term in step.args, step.args[::-1]:
            is_state = isinstance(total, Read) and total.array is previous
            if is_state and all(read.array is not previous for read in reads(term)):
                return reducers[step.op](step.dtype), term
        return None

    def _deciding_targets(self) -> set[Var]:
        """The axes that each decide one index of the target alone."""
        found: set[Var] = set()
        for position in self.stage.at:
            moving = [var for var in position.variables if not var.is_size]
            if isinstance(position, Index) and len(moving) == 1 and position.stride(moving[0]):
                found.add(moving[0])
        return found

    @cached_property
    def independent(self) -> set[Var]:
        """The axes whose values may run in any order, or at once."""
        return {var for var, role in self.roles.items() if role in (Role.POINT, Role.PHASE)}

    @property
    def reducer(self) -> Reducer | None:
        """What combines the terms along the axes that have that role."""
        if isinstance(self.stage, Scatter):
            return self.stage.reducer
        return self.stage.reduction.reducer if self.stage.reduction else None

    @property
    def is_ordered(self) -> bool:
        """Whether the result depends on the order of the terms, beyond rounding."""
        return self.reducer is not None and self.reducer.is_ordered

    @cached_property
    def dot(self) -> Call | None:
        """The term, if it is a dot product of words."""
        term = self.stage.reduction.terms[0] if self.stage.reduction else None
        return term if isinstance(term, Call) and term.op in DOTS else None

    @cached_property
    def factors(self) -> Factors | None:
        return Factors(*self.dot.args) if self.dot else factors_in(self.stage.reduction)

    @cached_property
    def operands(self) -> tuple[Read, Read] | None:
        """The two tensors of a sum of products that the stage's own loops walk through: a contraction."""
        left, right = [main_read(each) or codes_in(each) for each in self.factors] if self.factors else (None, None)
        sources = (left, right) if left and right else None
        plain = all(is_plain(read) and self.stage.has_loops_for(read) for read in sources or ())
        return sources if plain else None

    @cached_property
    def tested(self) -> set[Var]:
        """Axes with borders: some condition or clamp moves with them."""
        nodes = list(walk(*self.stage.expressions, self.stage.domain))
        atoms = [atom for node in nodes if isinstance(node, Index) for atom in node.atoms()]
        found = {var for node in nodes if isinstance(node, Cond) for var in node.variables}
        return found | {var for atom in atoms if isinstance(atom, Min | Max) for var in atom.variables}

    @cached_property
    def transposes(self) -> bool:
        """Whether it has no reduction, and its rows run across those of a tensor that it reads."""
        long = [var for var, extent in self.stage.axes if estimate(extent) > _SHORT_AXIS]
        steps = [motion(read, var).step for read in self.stage.reads for var in long[-1:]]
        crosses = any(step is not None and estimate(step) + estimate(-step) > _FAR_STEP for step in steps)
        return crosses and not reductions(*self.stage.expressions)

    @cached_property
    def counted(self) -> set[Var]:
        """Axes whose value is computed with, rather than only used to index."""
        users = [node for node in walk(*self.stage.expressions) if not isinstance(node, Read)]
        return {var for node in users for each in node.operands if isinstance(each, Index) for var in each.variables}

    @cached_property
    def term_tests(self) -> list[Comparison]:
        """The comparisons of indices that decide which terms of the reduction count."""
        where = self.stage.reduction.where if self.stage.reduction else TRUE
        return [part for node in walk(where) if isinstance(node, Cond) for part in comparisons(node)]


def narrowed(value: Expr, dtype: DType) -> Expr | None:
    """The expression in `dtype`, a float of 16 bits, that the float32 `value` merely widens, if there is one."""
    match value:
        case _ if value.dtype != FLOAT32:
            return None
        case Cast(narrow) if narrow.dtype == dtype:
            return narrow
        case Const() if value.value == 0:
            return cast(value, dtype)
        case Select(cond, then, other) if (first := narrowed(then, dtype)) and (second := narrowed(other, dtype)):
            return select(cond, first, second)
        case Read(Constant(data=data)):
            with np.errstate(over="ignore"):
                return Cast(value, dtype) if np.array_equal(data.astype(dtype), data, equal_nan=True) else None
    return None


def narrowest_float(*values: Expr) -> DType:
    """The dtype of which all the float32 `values` are widenings, or else float32."""
    seen = [node.dtype for node in walk(*values) if is_narrow_float(node.dtype)]
    return next((x for x in dict.fromkeys([*seen, FLOAT16]) if all(narrowed(v, x) for v in values)), FLOAT32)
