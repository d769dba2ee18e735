"""Accesses at loaded indices. If the lanes share those, they are scalars, and the access is as dense as any other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from tilewright.codegen import ir
from tilewright.codegen.lower.access import Accesses
from tilewright.codegen.lower.indices import ONE_LANE, Lanes, lanewise, logic, spread
from tilewright.codegen.lower.storage import Storage
from tilewright.codegen.nest import Hint, Let, Nest
from tilewright.dsl.analysis import is_plain, step_from_loaded_start
from tilewright.dsl.dtypes import INT64
from tilewright.dsl.expr import Axis, Fail, Read, Select, cast, const, select, transform
from tilewright.dsl.facts import Facts
from tilewright.dsl.handles import in_range
from tilewright.dsl.index import ONE, ZERO, Index, fresh_var, linear, maximum
from tilewright.dsl.nodes import Expr
from tilewright.schedules.plan.loops import Loop


@dataclass(frozen=True)
class LoadedAccess:
    """In a position, the indices that were loaded are loop IR values already. Where a mask holds, it lies inside."""

    code: Accesses
    storage: Storage
    facts: Facts
    lanes: Lanes

    def load(self, at: Sequence[Expr], mask: Expr) -> Expr:
        """Lanes that lie outside have unspecified values."""
        if not self._is_shared(at):
            return self.code.load_scattered(self._scattered(at), mask)
        with self._named(at) as (indices, facts):
            return self.code.load(replace(self.storage, covers_loops=False), indices, facts, self.lanes)

    def is_one_run(self, read: Read) -> bool:
        """Whether the lanes read neighbours from a loaded start on. Any that wrap are negative, and so are masked."""
        *outer, last = read.indices
        if self.code.can.work_groups or self.lanes.count == 1 or isinstance(last, Index):
            return False
        steps = {var: step_from_loaded_start(last, var) for var in self.lanes.tables}
        if None in steps.values() or any(not index.variables.isdisjoint(steps) for index in outer):
            return False
        moved = spread(linear((var, step or 0) for var, step in steps.items()), self.lanes).table or ()
        return moved == tuple(range(moved[0], moved[0] + len(moved))) and self.storage.strides[-1] is ONE

    def load_run(self, first: Sequence[Expr], mask: Expr) -> Expr:
        """`first` is the position of the first lane, which may itself lie outside."""
        address = self.code.scattered_address(self.storage, first, self.facts, ONE_LANE, INT64)
        return self.code.load_at(address, self.lanes.count, mask)

    def store(self, at: Sequence[Expr], value: Expr, mask: Expr) -> None:
        if not self._is_shared(at):
            self.code.store_scattered(self._scattered(at), value, mask)
            return
        with self._named(at) as (indices, facts):
            self.code.store(self.storage, indices, value, mask, facts, self.lanes)
            self.code.flush()

    def _is_shared(self, at: Sequence[Expr]) -> bool:
        return self.lanes.count > 1 and all(isinstance(index, Index) or index.lanes == 1 for index in at)

    def _scattered(self, at: Sequence[Expr]) -> ir.Address:
        return self.code.scattered_address(self.storage, at, self.facts, self.lanes)

    @contextmanager
    def _named(self, at: Sequence[Expr]) -> Iterator[tuple[list[Index], Facts]]:
        """The position with a counter for each loaded index. One that lies outside counts as 0, and needs no mask."""
        speller, zero = self.code.speller, const(0, INT64)
        indices: list[Index] = []
        axes: list[Axis] = []
        with ExitStack() as bound:
            for index, extent in zip(at, self.storage.shape, strict=True):
                if isinstance(index, Index):
                    indices.append(index)
                    continue
                limit = cast(speller.index(extent, self.facts), INT64)
                is_inside = logic("and", lanewise("le", zero, index), lanewise("lt", index, limit))
                axes.append(Axis(fresh_var("loaded"), maximum(extent, 1)))
                bound.enter_context(speller.rebound(axes[-1].var, ir.choose(is_inside, index, zero)))
                indices.append(axes[-1].var.index)
            yield indices, self.facts.over(axes)


def hint_loaded(access: Expr, tile: Sequence[Loop], wrap: Callable[[Sequence[Loop], Nest], Nest]) -> Nest:
    """Prefetch what the loops of `tile` reach of `access`, unchecked, if the lanes share its loaded indices."""
    read = transform(access, lambda x: x.then if isinstance(x, Select) and isinstance(x.otherwise, Fail) else x)
    assert isinstance(read, Read)
    lanes = [loop for loop in tile if loop.kind == "vector" and loop.var in read.variables]
    rows = [loop for loop in tile if loop.kind != "vector" and loop.var in read.variables]
    loaded = {dim: fresh_var("ahead") for dim, index in enumerate(read.indices) if not isinstance(index, Index)}
    if not is_plain(read) or any(loop.var in read.indices[dim].variables for loop in lanes for dim in loaded):
        return ()
    at = tuple(index if isinstance(index, Index) else loaded[dim].index for dim, index in enumerate(read.indices))
    body = wrap(lanes, (Hint(read.array, at),))
    for dim, var in loaded.items():
        index, extent = read.indices[dim], read.array.shape[dim]
        body = (Let(var, maximum(extent, 1), select(in_range([(index, extent)]), index, ZERO), body),)
    return wrap(rows, body)
