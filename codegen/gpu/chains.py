"""The `tile_chain` directive: a work-group takes a chain through its keys a tile at a time. A step is

    dots = queries . keys                          each item for its rows and a share of the keys
    weights = what the stage makes of the dots     relative to the peak so far, if there is one
    totals = totals * rescaling + weights . values

Steps in which no term counts are left out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.codegen.gpu.chain_products import (
    GroupProducts,
    PlainProducts,
    Products,
    Tiling,
    add_up,
    assign,
    declare,
    registers,
)
from tilewright.codegen.gpu.points import count_of, counting
from tilewright.codegen.gpu.ring import MOST_BUFFERS, Ring, Steps, counter_dtype
from tilewright.codegen.gpu.tiles import check_local_memory, expand_copies
from tilewright.codegen.gpu.together import BARRIER, combine_across
from tilewright.codegen.nest import Let, Nest, Publish, Repeat, Update, Wait, When, guarded, in_loops
from tilewright.dsl.bounds import span
from tilewright.dsl.chains import LOWEST, ZERO, chain_in, shift_for
from tilewright.dsl.conditions import FALSE, TRUE, NonNegative, all_of, conjuncts, non_negative
from tilewright.dsl.dtypes import FLOAT32, INT32
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Read, Reducer, call, cast, const, select, split_condition, substitute
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import Cond, as_index
from tilewright.dsl.limits import MOST_ROUNDINGS
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import adding, compensated, greatest
from tilewright.runtime.capabilities import WGMMA
from tilewright.runtime.targets import Target
from tilewright.schedules.plan.arrays import Spilled
from tilewright.schedules.plan.loops import Loop
from tilewright.schedules.plan.plans import Plan

_ONE = const(1, FLOAT32)


def _tiling(plan: Plan, target: Target, visible: Cond) -> tuple[Loop, Tiling]:
    """The loop over steps, and the roles of the others."""
    assert plan.chain is not None
    chain, order = chain_in(plan.stage.reduction), plan.loops.order
    if chain is None or plan.shares or plan.attached or plan.loops.across:
        raise ScheduleError("tile_chain takes a stage that fuse_chain has made, with nothing else shared or inside it")
    items, step = [loop for loop in order if loop.kind == "item"], plan.loops.find(plan.chain.at)
    _, *inner = order[order.index(step) :]
    is_outermost = all(loop.kind in ("group", "item") for loop in order[: order.index(step)])
    if not is_outermost or not step.reduces or step.kind != "serial" or not inner or not inner[0].reduces:
        raise ScheduleError("tile_chain needs a loop over steps of the keys just inside the items, and then its keys")
    keys, *held = inner
    across = next((loop for loop in items if loop.var in chain.value.variables), None)
    if across is None or keys.extent.terms or not count_of(items) or keys.extent.offset % across.extent.offset:
        raise ScheduleError("one work-item loop has to count columns, and its extent must divide the keys of a step")
    assert plan.stage.reduction is not None
    weighing = frozenset().union(
        *[x.variables for x in (chain.weight, *chain.others, plan.stage.reduction.where, visible)]
    )
    shared = chain.key.variables | chain.value.variables
    columns = [loop for loop in held if loop.var not in weighing and loop.var in chain.value.variables]
    rows = [loop for loop in held if loop not in columns]
    is_apart = across.var not in weighing and shared.isdisjoint(x.var for x in [*rows, *items] if x is not across)
    if not is_apart or any(loop.reduces or loop.kind != "unroll" for loop in held) or not count_of([keys, *held]):
        raise ScheduleError(
            "in a tiled chain, one work-item loop counts columns, the others rows, and those inside the keys are "
            "unrolled rows or columns"
        )
    if not 1 <= plan.chain.buffers <= MOST_BUFFERS:
        raise ScheduleError(f"a chain has from 1 to {MOST_BUFFERS} buffers, not {plan.chain.buffers}")
    lines = {loop.var for loop in [*rows, *items]}
    is_key = all_of(cond for cond in conjuncts(visible) if lines.isdisjoint(cond.variables))
    own, ring = counting("key", keys.extent.offset // across.extent.offset), Ring(plan.chain.buffers)
    return step, Tiling(chain, items, across, keys, rows, columns, own, is_key, ring, plan.loops.inside, target.can)


class TiledChain:
    """`nest` leaves `totals`, which move with the loops of `tile`, as the stage's reduction has them."""

    def __init__(self, plan: Plan, target: Target, tf32: bool) -> None:
        where = plan.stage.reduction.where if plan.stage.reduction else TRUE
        static, self._data = split_condition(where)
        self._static = all_of([static, *[guard.cond for guard in plan.loops.guards if guard.of_terms]])
        self._step, self._of = _tiling(plan, target, self._static)
        self._target, of = target, self._of
        self._weight, self._scale = of.chain.scaled  # the peak is kept without that factor too
        if (cores := plan.tensor_cores) and (cores.at != self._step.name or cores.warps != WGMMA.warps):
            raise ScheduleError(
                f"a chain uses tensor cores at its steps, {self._step.name!r}, with warps = {WGMMA.warps}"
            )
        if cores and of.chain.operand_dtype == FLOAT32 and not tf32:
            raise ScheduleError('tensor cores round float32 operands to 10 bits: allow that with precision="tf32"')
        unit = target.can.group_unit if cores else None
        self._on_unit = unit is not None
        self._products: Products = GroupProducts(of, unit) if unit else PlainProducts(of)
        self.tile = [*of.rows, *of.columns]
        self._total = registers("total", self.tile)
        self._sums = [registers(f"total_{n + 1}", of.rows) for n in range(len(of.chain.others))]
        self._peak, self._seen, self._kept = (registers(name, of.rows) for name in ("peak", "seen", "kept"))
        self.totals = [self._total, *self._sums, *([self._peak, self._seen] if of.chain.rounding else [])]
        steps = self._step.extent.constant
        is_long = not unit and (steps is None or of.keys.extent.offset + 2 * steps > MOST_ROUNDINGS)
        self._excess = {x: registers("excess", self._loops_of(x), kind=Spilled) for x in self._added if is_long}

    @property
    def _added(self) -> list[Read]:
        return [self._total, *self._sums]

    def _loops_of(self, total: Read) -> Sequence[Loop]:
        return self.tile if total is self._total else self._of.rows

    def nest(self) -> Nest:
        of = self._of
        starts = {self._peak: LOWEST, self._seen: ZERO, self._kept: _ONE}
        before: Nest = (*declare(*self._added, *self._excess.values(), *starts), *self._cleared(self._added))
        before += tuple(node for each, start in starts.items() for node in assign(of.rows, each, start))
        after = [self._across(each, adding(FLOAT32)) for each in self._sums]
        after += [self._across(self._seen, greatest(FLOAT32))] if of.chain.rounding else []
        nest = (*before, *self._products.start, *self._steps(), *[x for each in after for x in each], *self._repair())
        nest += assign(of.rows, self._peak, call("mul", self._peak, const(self._scale, FLOAT32)))
        check_local_memory(nest, self._target)
        return expand_copies(nest)

    def in_groups(self, order: Sequence[Loop], body: Nest) -> Nest:
        """Where later groups see more keys, they start first. The short ones then fill the end of the launch."""
        limits = [cond.index for cond in conjuncts(self._static) if isinstance(cond, NonNegative)]
        limits = [index for index in limits if (index.stride(self._step.var) or 0) < 0]
        loops = [loop for loop in order if loop.kind in ("group", "item")]
        for at, loop in enumerate(loops):
            if loop.kind == "group" and any((index.stride(loop.var) or 0) > 0 for index in limits):
                loops[at] = replace(loop, var=loop.var.fresh())
                place = cast(loop.extent - 1 - loops[at].var.index, counter_dtype(loop.extent))
                body = (Let(loop.var, loop.extent, place, body),)
        return in_loops(loops, body)

    def _cleared(self, totals: Sequence[Read]) -> Nest:
        pairs = [(total, each) for total in totals for each in (total, self._excess.get(total)) if each]
        return tuple(node for total, each in pairs for node in assign(self._loops_of(total), each, ZERO))

    def _across(self, total: Read, reducer: Reducer) -> Nest:
        of = self._of
        return combine_across([total], reducer, (), of.rows, of.across, of.items, of.can.warp_size)

    def _throughout(self, everywhere: bool) -> Cond:
        """That all the positions of a group's step count; or, without `everywhere`, that some of them may."""
        of = self._of
        extents, found = {loop.var: loop.extent for loop in [*of.items, *of.rows, of.keys]}, []
        for part in conjuncts(self._static):
            ends = span(part.index, extents, of.facts) if isinstance(part, NonNegative) else None
            found.append(non_negative(ends.lo if everywhere else ends.hi) if ends else FALSE if everywhere else TRUE)
        return all_of(found)

    def _steps(self) -> Nest:
        of, step = self._of, self._step
        steps = Steps(self._products.copies, self._compute(), publish=(Publish(),) * self._on_unit)
        loop = Repeat(step.var, step.extent, "serial", (), as_index(0), step.extent)
        single: tuple[Nest, Nest, Nest] = (), (*of.ring.single(steps), BARRIER), ()
        before, body, after = of.ring.overlapped([loop], steps) if of.ring.buffers > 1 else single
        is_needed = self._throughout(everywhere=False)
        fetched = tuple(copy for copy in steps.copies if copy.fetch)  # with no step, the queries are still under way
        return (*before, replace(loop, body=guarded(is_needed, body)), *after, Wait(fetched))

    def _compute(self) -> Nest:
        of, chain = self._of, self._of.chain
        each, at = [*of.rows, of.own_keys], {of.keys.var: self._products.key}
        dots, weights = registers("dots", each), registers("weights", each)

        def own(expr: Expr) -> Expr:
            return substitute(swap(expr, {chain.inner: dots}), at)

        visible = own(call("and", self._static, self._data))
        # The same for the whole group, since PoCL 3.1 can get this branch wrong where items differ.
        is_whole = self._throughout(everywhere=True) if self._data is TRUE else FALSE
        seeing = Update((self._seen.array,), self._seen.indices, (select(visible, _ONE, ZERO),), greatest(FLOAT32))
        masking = assign(each, weights, select(visible, weights, LOWEST if chain.rounding else ZERO))
        nest: Nest = (
            *declare(dots, weights),
            *self._products.first(dots),
            *assign(each, weights, own(self._weight)),
            When(is_whole, assign(of.rows, self._seen, _ONE), (*masking, *in_loops(each, (seeing,)))),
            *(self._exponentials(weights) if chain.rounding else ()),
        )
        for total, term in zip(self._sums, chain.others, strict=True):
            weighted = call("mul", weights, own(term)) if chain.rounding else own(term)
            counted = weights if term is (_ONE if chain.rounding else chain.weight) else select(visible, weighted, ZERO)
            part = registers("part", of.rows)
            nest += (
                *declare(part),
                *assign(of.rows, part, ZERO),
                *add_up(each, part, counted),
                *self._add(total, part),
            )
        if self._on_unit:
            rescaled = assign(self.tile, self._total, call("mul", self._total, self._kept)) if chain.rounding else ()
            return (*nest, *rescaled, *self._products.second(weights, self._total))
        part = registers("part", self.tile)
        nest += (*assign(each, weights, self._rounded(weights)), *declare(part), *assign(self.tile, part, ZERO))
        return (*nest, *self._products.second(weights, part), *self._add(self._total, part))

    def _rounded(self, weight: Expr) -> Expr:
        return cast(cast(weight, self._of.chain.rounding or FLOAT32), FLOAT32)

    def _exponential(self, score: Expr, peak: Expr) -> Expr:
        op, unit = ("quick_exp2", math.log2(math.e)) if self._of.can.quick_exp2 else ("exp", 1)
        return call(op, call("mul", call("sub", score, shift_for(peak)), const(self._scale * unit, FLOAT32)))

    def _exponentials(self, weights: Read) -> Nest:
        """Raises the peak, and turns scores into weights."""
        of = self._of
        each, top = [*of.rows, of.own_keys], registers("top", of.rows)
        return (
            *declare(top),
            *assign(of.rows, top, self._peak),
            *in_loops(each, (Update((top.array,), top.indices, (weights,), greatest(FLOAT32)),)),
            *self._across(top, greatest(FLOAT32)),
            *assign(of.rows, self._kept, self._exponential(self._peak, top)),
            *assign(of.rows, self._peak, top),
            *assign(each, weights, self._exponential(weights, top)),
        )

    def _add(self, total: Read, part: Read) -> Nest:
        """Rescales the total, and adds a step's part. A long sum carries along what rounding has added to it."""
        loops, excess = self._loops_of(total), self._excess.get(total)
        if excess is None:
            return assign(loops, total, call("fma", total, self._kept, part))
        rescaled = [node for each in (total, excess) for node in assign((), each, call("mul", each, self._kept))]
        added = Update((total.array, excess.array), total.indices, (part,), compensated(adding(FLOAT32)))
        return in_loops(loops, (*rescaled, added))

    def _repair(self) -> Nest:
        """A masked term has a weight of 0, which a value that is not finite turns into NaN.

        That is rare, so an item that finds a NaN which its scores do not explain takes its terms again one by one.
        """
        of, chain, total = self._of, self._of.chain, self._total
        if self._data is TRUE and self._static is of.is_key:
            return ()
        spoilt, dot, weight = registers("spoilt", (), INT32), registers("dot", of.rows), registers("weight", of.rows)
        is_spoilt = call("and", call("ne", total, total), call("lt", self._peak, call("neg", LOWEST)))
        part, keys = registers("part", self.tile), replace(of.keys, kind="serial")
        feature = Loop(*chain.inner.axes[0], keys.role, ())
        value = swap(self._weight, {chain.inner: dot})
        if chain.rounding:
            value = self._rounded(self._exponential(value, self._peak))
        term = select(call("and", self._static, self._data), call("mul", weight, chain.value), ZERO)
        one_key = (
            *assign(of.rows, dot, ZERO),
            *add_up([feature, *of.rows], dot, chain.inner.terms[0]),
            *assign(of.rows, weight, value),
            *add_up(self.tile, part, term),
        )
        one_step = (*assign(self.tile, part, ZERO), *in_loops([keys], one_key), *self._add(total, part))
        again = (*declare(dot, weight, part), *self._cleared([total]), *assign(of.rows, self._kept, _ONE))
        return (
            *declare(spoilt),
            *assign((), spoilt, const(0, INT32)),
            *assign(self.tile, spoilt, call("or", spoilt, cast(is_spoilt, INT32))),
            When(call("ne", spoilt, const(0, INT32)), (*again, *in_loops([self._step], one_step))),
        )
