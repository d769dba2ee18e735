"""A scan along the dense axis, with its lanes across rows: each block of steps is transposed on its way in and out.

    for row in unrolled: for step in lanes:  x_turned[step, row] = x[row, step]
    for step in unrolled: for row in lanes:  state = ...;  out_turned[step, row] = state
    for row in unrolled: for step in lanes:  out[row, step] = out_turned[step, row]

Stores that leave gaps are merged into whole vectors by shuffles (`access`), so each transposition is written as such.
"""

from __future__ import annotations

from collections.abc import Collection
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
    return access.static is not None and along in (ONE, -ONE) and across.walk not in (Walk.INVARIANT, Walk.DENSE)


def transposable_block(
    stage: Scan, plan: Plan, loops: list[Loop], guards: list[Guard], stored: Collection[Array]
) -> list[Loop] | None:
    """The last two of `loops`, if they are unrolled steps around lanes that a transposition would serve."""
    if [(loop.role, loop.kind) for loop in loops[-2:]] != [(Role.STEP, "unroll"), (Role.POINT, "vector")]:
        return None
    steps, lanes = loops[-2:]
    accesses = [*stage.reads, *[Read(array, stage.at) for array in stage.arrays]]
    is_plain = not (any(stage.coupled) or reductions(*stage.expressions) or can_fail(*stage.expressions))
    is_alone = not plan.attached and not plan.prefetches and all(x.array not in stored for x in accesses)
    # The block is computed whole, so what lies past its end must be of no further use.
    overshoots = all(g.padded for g in guards if g.cond.variables & {steps.var, lanes.var}) and not plan.place
    is_served = 1 < steps.extent.offset <= MAX_VECTOR_LANES and any(_runs_along(x, steps, lanes) for x in accesses)
    return [steps, lanes] if is_plain and is_alone and overshoots and is_served else None


def transposed_steps(stage: Scan, states: States, wrap: Wrap, block: list[Loop], guards: list[Guard]) -> Nest:
    steps, lanes = block
    turned = [replace(lanes, kind="unroll"), replace(steps, kind="vector")]
    at, shape = (steps.var.index, lanes.var.index), (steps.extent, lanes.extent)
    before: list[Node] = []
    swaps: dict[Expr, Expr] = {}
    for read in reads(*stage.epilogue, *[state.next for state in stage.states]):
        if isinstance(read.array, Previous):
            swaps[read] = states.read(read)
        elif _runs_along(read, steps, lanes):
            tile = Local(f"{read.array.name}_turned", shape, read.dtype, True)
            before += [Declare(tile), *wrap(turned, [], (Assign(tile, at, guarded_reads(read)),))]
            swaps[read] = Read(tile, at)
    inside: list[Node] = []
    after: list[Node] = []
    needed = [*guards, Guard(stage.stored)]
    for array, value in zip(stage.arrays, stage.epilogue, strict=True):
        if not _runs_along(Read(array, stage.at), steps, lanes):
            inside += guarded(all_of(guard.cond for guard in needed), (Assign(array, stage.at, swap(value, swaps)),))
            continue
        tile, rows = (
            Local(f"{array.name}_{x}", n, array.dtype, True) for x, n in (("turned", shape), ("rows", shape[::-1]))
        )
        before += [Declare(tile), Declare(rows)]
        inside.append(Assign(tile, at, swap(value, swaps)))
        after += wrap(block, [], (Assign(rows, at[::-1], Read(tile, at)),))
        after += wrap(turned, needed, (Assign(array, stage.at, Read(rows, at[::-1])),))
    inside += states.advance([swap(state.next, swaps) for state in stage.states])
    return (*before, *wrap(block, [], tuple(inside)), *after)
