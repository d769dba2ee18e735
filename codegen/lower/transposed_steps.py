"""A scan along the dense axis, with its lanes across rows: each block of steps is transposed on its way in and out.

    for row in unrolled: for step in lanes:  x_turned[step, row] = x[row, step]
    for step in unrolled: for row in lanes:  state = ...;  out_turned[step, row] = state
    for row in unrolled: for step in lanes:  out[row, step] = out_turned[step, row]

Stores that leave gaps are merged into whole vectors by shuffles (`access`), so each transposition is written as such.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.codegen.lower.accumulation import Wrap
from tilewright.codegen.lower.states import States
from tilewright.codegen.nest import Assign, Declare, Nest, Node, guarded
from tilewright.dsl.analysis import Role, Walk, motion
from tilewright.dsl.conditions import all_of
from tilewright.dsl.expr import Array, Read, can_fail, reads, reductions
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import ONE
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Scan
from tilewright.dsl.tensors import Previous
from tilewright.schedules.plan.arrays import Local
from tilewright.schedules.plan.loops import Guard, Loop
from tilewright.schedules.plan.packing import guarded_reads
from tilewright.schedules.plan.plans import Plan


def _runs_along(access: Read, steps: Loop, lanes: Loop) -> bool:
    """Whether memory is dense along the steps, and not along the lanes."""
    along, across = motion(access, steps.var).step, motion(access, lanes.var)
    return along in (ONE, -ONE) and across.walk not in (Walk.INVARIANT, Walk.DENSE)


def transposable_block(stage: Scan, plan: Plan, loops: list[Loop], guards: list[Guard]) -> list[Loop] | None:
    """The last two of `loops`, if they are unrolled steps around lanes that a transposition would serve."""
    if [(loop.role, loop.kind) for loop in loops[-2:]] != [(Role.STEP, "unroll"), (Role.POINT, "vector")]:
        return None
    steps, lanes = loops[-2:]
    accesses = [*stage.reads, *[Read(array, stage.at) for array in stage.arrays]]
    is_plain = not (any(stage.coupled) or reductions(*stage.expressions) or can_fail(*stage.expressions))
    is_plain &= all(access.static is not None for access in accesses)
    hosts = [*[each.place.loop for each in plan.attached if each.place], *[each.at for each in plan.prefetches]]
    is_alone = not plan.resumes and all(loop.var not in (steps.var, lanes.var) for loop in hosts)
    # The block is computed whole, so what lies past its end must be of no further use.
    overshoots = all(guard.padded for guard in guards if steps.var in guard.cond.variables)
    is_served = 1 < steps.extent.offset <= MAX_VECTOR_LANES and any(_runs_along(x, steps, lanes) for x in accesses)
    return [steps, lanes] if is_plain and is_alone and overshoots and is_served else None


def transposed_steps(
    stage: Scan, states: States, wrap: Wrap, localise: Callable[[Expr], Expr], block: list[Loop], guards: list[Guard]
) -> Nest:
    """`localise` gives the place where a read finds its element."""

    def store(array: Array, value: Expr) -> Assign:
        place = localise(Read(array, stage.at))
        assert isinstance(place, Read)
        return Assign(place.array, place.indices, value)

    steps, lanes = block
    turned = [replace(lanes, kind="unroll"), replace(steps, kind="vector")]
    at, shape = (steps.var.index, lanes.var.index), (steps.extent, lanes.extent)
    before: list[Node] = []
    swaps: dict[Expr, Expr] = {}
    for read in reads(*stage.epilogue, *[state.next for state in stage.states]):
        swaps[read] = localise(read)
        if not isinstance(read.array, Previous) and _runs_along(read, steps, lanes):
            tile = Local(f"{read.array.name}_turned", shape, read.dtype, True)
            before += [Declare(tile), *wrap(turned, [], (Assign(tile, at, guarded_reads(swaps[read])),))]
            swaps[read] = Read(tile, at)
    inside: list[Node] = []
    after: list[Node] = []
    needed = [*guards, Guard(stage.stored)]
    for array, value in zip(stage.arrays, stage.epilogue, strict=True):
        if not _runs_along(Read(array, stage.at), steps, lanes):
            inside += guarded(all_of(guard.cond for guard in needed), (store(array, swap(value, swaps)),))
            continue
        tile, rows = (
            Local(f"{array.name}_{x}", n, array.dtype, True) for x, n in (("turned", shape), ("rows", shape[::-1]))
        )
        before += [Declare(tile), Declare(rows)]
        inside.append(Assign(tile, at, swap(value, swaps)))
        after += wrap(block, [], (Assign(rows, at[::-1], Read(tile, at)),))
        after += wrap(turned, needed, (store(array, Read(rows, at[::-1])),))
    inside += states.advance([swap(state.next, swaps) for state in stage.states])
    return (*before, *wrap(block, [], tuple(inside)), *after)
