"""Several buffers for the tiles of a reduction loop, so that copies run ahead of the computing. An iteration is:

    start copying my part
    compute the iteration that was copied `lag` ago, from its buffer
    wait for my part of the next one; barrier

Computing late needs no look-ahead, so it works across any nest of guarded reduction loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.codegen.gpu.together import BARRIER
from tilewright.codegen.nest import Assign, AsyncCopy, Declare, Let, Nest, Repeat, Settle, Wait, When, in_loops
from tilewright.dsl.analysis import Role
from tilewright.dsl.dtypes import INT32, INT64, DType
from tilewright.dsl.expr import Read, call, cast, const, select
from tilewright.dsl.index import ZERO, Index, Var, as_index, fresh_var
from tilewright.dsl.nodes import Expr
from tilewright.schedules.plan.arrays import Local
from tilewright.schedules.plan.loops import Loop

MOST_BUFFERS = 16


@dataclass(frozen=True)
class Steps:
    """What each iteration does. `settle` follows its computing and copying, and `publish` its wait."""

    copies: tuple[AsyncCopy, ...]
    compute: Nest
    settle: Settle | None = None
    publish: Nest = ()

    @property
    def settled(self) -> Nest:
        """After this, no product is under way."""
        return (Settle(self.settle.totals),) if self.settle else ()


@dataclass(frozen=True)
class Ring:
    buffers: int
    _read: Var = field(default_factory=lambda: fresh_var("buffer"))
    _filled: Var = field(default_factory=lambda: fresh_var("filling"))

    @property
    def reading(self) -> Index:
        return self._read.index if self.buffers > 1 else ZERO

    @property
    def filling(self) -> Index:
        return self._filled.index if self.buffers > 1 else ZERO

    def single(self, steps: Steps) -> Nest:
        """An iteration with one buffer. It needs a barrier after it."""
        return (*steps.copies, Wait(steps.copies), *steps.publish, BARRIER, *steps.compute, *steps.settled)

    def overlapped(self, loops: Sequence[Repeat], steps: Steps) -> tuple[Nest, Nest, Nest]:
        """What comes before `loops`, the body of the innermost, and what comes after them.

        If products stay under way through the next iteration, their buffer is left alone for that long.
        """
        lag, one = self.buffers - 1 - (steps.settle.pending if steps.settle else 0), const(1, INT32)
        kept = {
            loop.var: [
                Local(f"last_{loop.var.name}{age or ''}", (), counter_dtype(loop.extent), True) for age in range(lag)
            ]
            for loop in loops
        }
        turn, copied = (Local(name, (), INT32, True) for name in ("turn", "copied"))  # a bit for each of the last turns

        compute = steps.compute
        for loop in loops:
            compute = (Let(loop.var, loop.extent, Read(kept[loop.var][-1], ()), compute),)
        is_due = call("ne", call("and", Read(copied, ()), const(1 << lag - 1, INT32)), const(0, INT32))
        late = When(is_due, (self._at(self._read, Read(turn, ()), -lag, compute),))

        def iteration(is_new: bool) -> Nest:
            copies = steps.copies if is_new else ()
            ages = [(kept[var][age], Read(kept[var][age - 1], ())) for var in kept for age in range(lag - 1, 0, -1)]
            news = [(kept[var][0], cast(var.index, kept[var][0].dtype)) for var in kept if is_new]
            moved = call("or", call("shl", Read(copied, ()), one), const(is_new, INT32))
            # Products that run beside the items are started first, so that the copying hides behind them.
            work: Nest = (late, *copies, steps.settle) if steps.settle else (*copies, late)
            wait = Wait(copies if is_new else tuple(each for each in steps.copies if each.fetch), lag - 1)
            return (
                self._at(self._filled, Read(turn, ()), 0, (*work, wait)),
                *[Assign(array, (), value) for array, value in [*ages, *news]],
                Assign(copied, (), moved),
                Assign(turn, (), self._turned(Read(turn, ()), 1)),
                *steps.publish,
                BARRIER,
            )

        state = [turn, copied, *[array for arrays in kept.values() for array in arrays]]
        before: Nest = (*map(Declare, state), *[Assign(array, (), const(0, array.dtype)) for array in state])
        draining = Loop(fresh_var("draining"), as_index(lag), Role.TERM, ())
        after = in_loops([draining], iteration(False)) if lag > 1 else (late,)
        return before, iteration(True), (*after, *steps.settled)

    def _turned(self, turn: Expr, by: int) -> Expr:
        moved = call("add", turn, const(by % self.buffers, INT32))
        count = const(self.buffers, INT32)
        return select(call("lt", moved, count), moved, call("sub", moved, count)) if by else turn

    def _at(self, var: Var, turn: Expr, by: int, body: Nest) -> Let:
        return Let(var, as_index(self.buffers), self._turned(turn, by), body)


def counter_dtype(extent: Index) -> DType:
    return INT64 if extent.terms or extent.offset >= 2**30 else INT32
