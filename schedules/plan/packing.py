"""The `pack` directive: a stage reads an operand through a copy that is laid out for its loops.

The copy holds the whole operand, so conversions, offsets and padding are paid for once rather than at every use.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.dsl.analysis import Analysis, codes_in, has_fixed_sizes, is_plain
from tilewright.dsl.conditions import all_of, conjuncts, inside
from tilewright.dsl.editing import swap_nodes
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import (
    Array,
    Axis,
    Fail,
    Read,
    Reduce,
    can_fail,
    const,
    fresh_axes,
    select,
    substitute,
    transform,
    walk,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Cond, Index, fresh_var, maximum
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reference import evaluate_stages
from tilewright.dsl.simplify import simplify, simplify_cond, simplify_index
from tilewright.dsl.stages import Gather, Stage, Total, plain_gather
from tilewright.dsl.tensors import Constant
from tilewright.runtime.targets import CACHE_LINE
from tilewright.schedules.directives import Pack
from tilewright.schedules.plan.arrays import Local, Packed
from tilewright.schedules.plan.loops import Loop, Loops
from tilewright.schedules.plan.regions import Use, touched

Namer = Callable[[str], str]


def _operands(stage: Stage, read: Read, allowed: Callable[[Expr], bool]) -> list[Expr]:
    """The largest expressions that are functions of `read` and of the leaves that `allowed` accepts."""
    roots = (*stage.expressions, *stage.at)
    pure: dict[Expr, bool] = {read: True}  # whether each contains the read
    largest: dict[Expr, None] = {}
    for node in walk(*roots):
        if node is read:
            continue
        if isinstance(node, Index | Cond | Read):
            absorbed = allowed(node)
        else:
            absorbed = not isinstance(node, Reduce | Total | Fail) and all(operand in pure for operand in node.operands)
        if absorbed:
            pure[node] = any(pure.get(operand) for operand in node.operands)
        else:
            largest.update({operand: None for operand in node.operands if pure.get(operand)})
    largest.update({root: None for root in roots if pure.get(root)})
    return list(largest)


def _static_reads(stage: Stage, array: Array) -> list[Read]:
    """Reads at loaded indices keep going to the tensor itself."""
    found = [read for read in stage.reads if read.array is array]
    if found and all(read.static is None for read in found):
        raise ScheduleError(f"cannot pack {array.name}, which is read at indices loaded from a tensor")
    return [read for read in found if read.static is not None]


def guarded_reads(expr: Expr) -> Expr:
    """`expr`, reading zero wherever a read lies outside."""

    def guard(node: Expr) -> Expr:
        if isinstance(node, Read) and node.static is not None:
            return select(inside(node.static, node.array.shape), node, const(0, node.dtype))
        return node

    return transform(expr, guard)


def _copy_of(array: Array, shape: tuple[Index, ...], value: Expr, name: Namer) -> Local:
    """Rows that lie a multiple of 1 KB apart compete for a few cache sets, so those get one more line each."""
    row = shape[-1] * value.dtype.itemsize if len(shape) > 1 and not isinstance(array, Constant) else ZERO
    if row.constant and row.offset % 1024 == 0:
        shape = (*shape[:-1], shape[-1] + CACHE_LINE // value.dtype.itemsize)
    return Local(name(f"{array.name}_packed"), shape, value.dtype, True)


def pack_with_padding(
    stage: Stage, loops: Loops, array: Array, pack: Pack, outer: list[Loop], name: Namer
) -> tuple[Stage, list[Gather]]:
    """A copy with the tensor's own axes, extended to all that the loops reach. `stage` is in terms of its axes."""
    found = _static_reads(stage, array)
    if not found:
        return stage, []
    rank = len(array.shape)
    if not -1 <= pack.last < rank:
        raise ScheduleError(f"`last` counts the {rank} axes of {array.name} from 0, so it cannot be {pack.last}")
    order = sorted(range(rank), key=lambda dim: dim == pack.last)
    nested, sizes = dict(stage.nested_axes), loops.facts
    axes = [fresh_var(f"i{dim}") for dim in range(len(array.shape))]
    element = Read(array, tuple(var.index for var in axes))
    by_value: dict[Expr, dict[Expr, Read]] = {}
    for read in found:
        terms = [axis for axis in (*stage.reduce_axes, *stage.nested_axes) if axis.var in read.variables]
        facts = loops.facts.over([*stage.axes, *terms])
        edges = set(conjuncts(simplify_cond(inside(read.static or (), array.shape), facts)))

        def is_edge(node: Expr, edges: set[Cond] = edges, facts: Facts = facts) -> bool:
            if isinstance(node, Cond):
                return not node.variables or set(conjuncts(simplify_cond(node, facts))) == edges
            return isinstance(node, Index) and not node.terms

        for operand in [read] if pack.narrow else _operands(stage, read, is_edge):
            tests = [node for node in walk(operand) if isinstance(node, Cond) and node.variables]
            moved: dict[Expr, Expr] = {test: inside(element.static or (), array.shape) for test in tests}
            by_value.setdefault(swap(operand, {read: element, **moved}), {})[operand] = read
    around = {loop.var: loop.extent for loop in outer + loops.order} | nested
    copies: list[Gather] = []
    swaps: dict[Expr, Expr] = {}
    for value, operands in by_value.items():
        in_loops = [substitute(read, loops.values) for read in operands.values()]
        in_loops = [simplify(read, loops.facts_for(read)) for read in in_loops]
        uses = [Use(read, around) for read in in_loops if isinstance(read, Read)]
        spans = [touched(uses, dim, sizes) for dim in range(len(axes))]
        known = [each for each in spans if each]
        if len(known) < len(spans) or not all(var.is_size for each in known for end in each for var in end.variables):
            raise ScheduleError(f"cannot pack {array.name}: the range of its indices is unknown; give a `layout`")
        shape = tuple(simplify_index(maximum(hi - lo + 1, 0), sizes) for lo, hi in [known[dim] for dim in order])
        copy = _copy_of(array, shape, value, name)
        body = substitute(guarded_reads(value), {var: var.index + lo for var, (lo, _) in zip(axes, known, strict=True)})
        own = [axes[dim] for dim in order]
        copies.append(plain_gather([copy], map(Axis, own, shape), [body]))
        for operand, read in operands.items():
            swaps[operand] = Read(copy, tuple((read.static or ())[dim] - known[dim].lo for dim in order))
    return swap_nodes(stage, swaps), copies


def loop_operands(stage: Stage, array: Array, loaded: bool = False, narrow: bool = False) -> list[Expr]:
    """What a copy by loops holds: each read of `array`, with all around it that moves with the same loops.

    With `loaded`, a tensor that is read at loaded indices alone is copied too, for the loops that choose them.
    """
    found: list[Expr] = []
    own = [read for read in stage.reads if read.array is array]
    is_chosen = loaded and all(read.static is None and is_plain(read) for read in own)
    copied = own if is_chosen else _static_reads(stage, array)
    if copied and not any(map(stage.has_loops_for, copied)):
        raise ScheduleError(f"cannot copy {array.name} by loops: it is read inside a reduction that has none")
    for read in filter(stage.has_loops_for, copied):

        def moves_along(node: Expr, read: Read = read) -> bool:
            constant = not isinstance(node, Read) or isinstance(node.array, Constant) and node.static is not None
            constant = constant or node in walk(*read.indices)
            return constant and all(var.is_size or var in read.variables for var in node.variables)

        found += [read] if narrow else _operands(stage, read, moves_along)
    return found


def pack_by_loops(
    stage: Stage,
    loops: Loops,
    array: Array,
    pack: Pack,
    fixed: list[Loop],
    around: list[Loop],
    name: Namer,
    unpacks: bool,
) -> tuple[Stage, list[Gather]]:
    """A copy with an axis for each loop that the operand moves with, of `around` and of its own beyond `fixed`.

    If the stage `unpacks` its weights, a copy of their integers holds the floats that it makes of them.
    """
    if pack.last != -1:
        raise ScheduleError("give a pack either `layout` or `last`: the layout already says what lies innermost")
    layout = [loops.find(each) for each in pack.layout]
    for loop in layout:
        if loop in fixed or layout.count(loop) > 1:
            raise ScheduleError(f"the layout names each loop once, from those inside `at`, but has {loop.name!r}")
    moving = around + [loop for loop in loops.order if loop not in fixed and loop not in layout] + layout
    copies: list[Gather] = []
    swaps: dict[Expr, Expr] = {}
    factors = Analysis(stage).factors if unpacks and not pack.narrow else None
    unpacked = [each for each in factors or () if (codes := codes_in(each)) and codes.array is array]
    for operand in unpacked or loop_operands(stage, array, loaded=True, narrow=pack.narrow):
        used = [loop for loop in moving if loop.var in operand.variables]
        if endless := next((loop for loop in used if loop.open), None):
            raise ScheduleError(f"cannot copy {array.name} along {endless.name!r}, whose length depends on data")
        axes, values = fresh_axes([loop.axis for loop in used])
        copy = _copy_of(array, tuple(loop.extent for loop in used), operand, name)
        copies.append(plain_gather([copy], axes, [substitute(guarded_reads(operand), values)]))
        swaps[operand] = Read(copy, tuple(loop.var.index for loop in used))
    return swap_nodes(stage, swaps), copies


def precompute(copy: Gather) -> Packed | None:
    """The copy itself, if it can be made when compiling."""
    array, own = copy.array, {axis.var for axis in copy.axes}
    has_gaps = any(isinstance(source, Packed) and source.strides for source in copy.producers)
    known = all(isinstance(source, Constant) for source in copy.producers) and not has_gaps
    is_whole = array.shape == tuple(axis.extent for axis in copy.axes)
    if known and copy.epilogue[0].variables <= own and has_fixed_sizes(copy) and is_whole:
        return Packed(array.name, array.shape, array.dtype, evaluate_stages([copy], [array])[0])
    return None


def pad_reduction_tails(stage: Stage, loops: Loops) -> Stage:
    """In a sum of products, a padded tail multiplies zero by zero instead of being skipped."""
    tails = [guard for guard in loops.guards if guard.padded and guard.of_terms]
    factors = Analysis(stage).factors
    if stage.reduction is None or not tails or not factors or can_fail(stage.reduction):
        return stage
    loops.guards = [guard for guard in loops.guards if guard not in tails]
    counted = all_of(guard.cond for guard in tails)
    term = stage.reduction.terms[0].rebuild([select(counted, factor, const(0, factor.dtype)) for factor in factors])
    return replace(stage, reduction=stage.reduction.having(terms=(term,)))
