"""From a loop nest to loop IR: unrolled loops are written out, and vector loops become lanes and masks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import assert_never

from tilewright.codegen import ir
from tilewright.codegen.lower.access import Accesses
from tilewright.codegen.lower.checks import Failure, checks_of
from tilewright.codegen.lower.indices import ONE_LANE, Lanes, Speller, lanewise, logic, spread
from tilewright.codegen.lower.loaded import LoadedAccess
from tilewright.codegen.lower.overlapped import lower_overlapped
from tilewright.codegen.lower.shuffles import pick
from tilewright.codegen.lower.storage import Memory
from tilewright.codegen.nest import (
    Arrive,
    Assign,
    AsyncCopy,
    Barrier,
    Declare,
    Fetch,
    Hint,
    Intrinsic,
    Let,
    Multiply,
    Nest,
    Publish,
    Repeat,
    Settle,
    Update,
    Wait,
    When,
    evaluated,
    nodes,
)
from tilewright.dsl.analysis import summed_factors
from tilewright.dsl.conditions import FALSE, TRUE, all_of, conjuncts, negate
from tilewright.dsl.dtypes import BOOL, FLOAT32, FLOAT64, INT64, is_float, is_integer
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import (
    Axis,
    Below,
    Call,
    Cast,
    Const,
    Fail,
    Read,
    Reducer,
    Select,
    can_fail,
    cast,
    const,
    row_major,
    split_condition,
    substitute,
    substitute_cond,
)
from tilewright.dsl.facts import Facts
from tilewright.dsl.handles import in_range
from tilewright.dsl.index import ONE, Cond, Index, Var, as_index, fresh_var, product, substitute_index
from tilewright.dsl.limits import MAX_UNROLLED_STATEMENTS
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import greatest, reads_totals, slot_values
from tilewright.dsl.simplify import simplify, simplify_cond, simplify_index
from tilewright.dsl.work import CHAINS, is_one_chain
from tilewright.runtime.capabilities import Capabilities


@dataclass(frozen=True)
class Context:
    facts: Facts
    unrolled: Mapping[Var, Index] = field(default_factory=dict)
    lanes: Lanes = ONE_LANE
    mask: Expr = TRUE
    threaded: bool = False
    speculative: bool = False  # statements run even where the guards that they were simplified under fail

    def known(self, expr: Expr) -> Expr:
        return simplify(substitute(expr, self.unrolled), self.facts)

    def index(self, index: Index) -> Index:
        return simplify_index(substitute_index(index, self.unrolled), self.facts)


class Vectoriser:
    """Lowers the steps of one module."""

    def __init__(self, memory: Memory, speller: Speller, can: Capabilities) -> None:
        self.memory, self.speller, self.can = memory, speller, can
        self.failures: dict[Failure, int] = {}
        self.code = Accesses(speller, can)
        self._grid: dict[str, Axis] = {}
        self._written = 0

    def step(self, name: str, nest: Nest, facts: Facts, launch: tuple[Index, int] | None) -> ir.Step:
        """`launch` is the number of work-groups and their size, on OpenCL."""
        grid, self._written = None, 0
        if launch:
            self._grid = {
                "group": Axis(fresh_var("group"), launch[0]),
                "item": Axis(fresh_var("item"), ONE * launch[1]),
            }
            facts = facts.over(self._grid.values())
            if self.speller.reach:
                loops = [Axis(node.var, node.extent) for node in nodes(nest) if isinstance(node, Repeat | Let)]
                self.speller.reach.count([*self._grid.values(), *loops])
            counters = [self.speller.define(var, self.speller.dtype_for(n, facts)) for var, n in self._grid.values()]
            grid = ir.Grid(*launch, *counters)
        return ir.Step(name, self._block(lambda: self.run(nest, Context(facts))), grid)

    def _block(self, fill: Callable[[], None]) -> ir.Block:
        self.code.flush()
        outer, self.code = self.code, Accesses(self.speller, self.can)
        fill()
        block, self.code = self.code.finish(), outer
        return block

    def run(self, nest: Nest, context: Context) -> None:
        for node in nest:
            match node:
                case Assign():
                    self._assign(node, context)
                case Update():
                    self._update(node, context)
                case When():
                    self._when(node, context)
                case Repeat(kind="serial"):
                    self._serial(node, context)
                case Repeat(kind="unroll"):
                    for step in range(context.index(node.start).offset, context.index(node.stop).offset):
                        self.run(node.body, replace(context, unrolled={**context.unrolled, node.var: as_index(step)}))
                case Repeat(kind="vector"):
                    self._vector(node, context)
                case Let():
                    self._let(node, context)
                case Barrier():
                    self.code.add(ir.Barrier(node.in_warp))
                case Intrinsic():
                    self._intrinsic(node, context)
                case Repeat():
                    self._spread(node, context)
                case Declare():
                    self._declare(node, context)
                case Hint(array, at):
                    self.code.prefetch(self.memory[array], [*map(context.index, at)], context.facts, context.lanes)
                case Fetch() | Arrive() | Publish() | Multiply() | Settle():
                    self.code.add(lower_overlapped(node, _Operands(self, context)))
                case AsyncCopy() | Wait():
                    raise AssertionError("copies have become fetches, or go through registers")
                case _:
                    assert_never(node)

    def _declare(self, node: Declare, context: Context) -> None:
        grid = list(self._grid.values())
        items, item = product(axis.extent for axis in grid), row_major(grid)
        buffer = self.memory.declare(node.array, context.threaded, items, item).buffer
        if buffer.memory in ("private", "local"):
            self.code.statements.append(ir.Allocate(buffer))

    def _serial(self, loop: Repeat, context: Context) -> None:
        start, stop = context.index(loop.start), context.index(loop.stop)
        if context.facts.non_negative(start - stop):
            return
        dtype = self.speller.dtype_for(loop.extent + 1, context.facts)
        if INT64 in (self.speller.dtype_for(end, context.facts) for end in (start, stop)):
            dtype = INT64
        ends = [self.speller.index(end, context.facts, dtype=dtype) for end in (start, stop)]
        counter = self.speller.define(loop.var, dtype)
        facts = context.facts.over([Axis(loop.var, loop.extent)]).assume(substitute_cond(loop.bounds, context.unrolled))
        body = self._block(lambda: self.run(loop.body, replace(context, facts=facts)))
        self.code.add(ir.For(counter, ends[0], ends[1], body, interruptible=loop.open))

    def _let(self, node: Let, context: Context) -> None:
        value = self.value(context.known(node.value), context)
        with self.speller.rebound(node.var, value):
            self.run(node.body, replace(context, facts=context.facts.over([Axis(node.var, node.extent)])))
            self.code.flush()

    def _intrinsic(self, node: Intrinsic, context: Context) -> None:
        for results, operands in node.issues:
            result = Call(node.op, tuple(map(_Operands(self, context).vector, operands)))
            for lane, place in enumerate(results):
                at = [context.index(index) for index in place.static or ()]
                self.code.store(self.memory[place.array], at, pick([(result, lane)]), TRUE, context.facts, ONE_LANE)

    def _spread(self, first: Repeat, context: Context) -> None:
        """Adjacent parallel loops share one counter, as do those bound to work-groups or to work-items."""
        chain = _chain(first)
        count = product(loop.extent for loop in chain)
        task = self._grid.get(first.kind) or Axis(fresh_var("task"), count)
        facts = context.facts.over([task, *[Axis(loop.var, loop.extent) for loop in chain]])

        def fill() -> None:
            remaining = task.var.index
            for loop in reversed(chain):
                value = simplify_index(remaining if loop is first else remaining % loop.extent, facts)
                remaining //= loop.extent
                spelled = cast(self.speller.index(value, facts), self.speller.dtype_for(loop.extent, facts))
                self.code.statements.append(ir.Let(self.speller.define(loop.var, spelled.dtype), spelled))
            self.run(chain[-1].body, replace(context, facts=facts, threaded=first.kind == "parallel"))

        if first.kind != "parallel":
            fill()
            return
        counter = self.speller.define(task.var)
        stop = self.speller.index(count, context.facts)
        self.code.add(ir.For(counter, const(0, INT64), stop, self._block(fill), count.constant != 1))

    def _vector(self, first: Repeat, context: Context) -> None:
        chain = _chain(first)
        body = chain[-1].body
        points = list(itertools.product(*[range(loop.extent.offset) for loop in chain]))
        meets = any(isinstance(node, Update) and _lanes_meet(node, chain) for node in body)
        width = first.lanes if first.lanes and not meets else max(len(points), 1)
        if any(isinstance(node, Assign | Update) and is_one_chain(*evaluated(node)) for node in nodes(body)):
            width *= CHAINS  # LLVM then issues each operation for several registers in a row
        facts = context.facts.over(Axis(loop.var, loop.extent) for loop in chain)
        for start in range(0, len(points), width):
            chunk = points[start : start + width]
            tables = dict(zip([loop.var for loop in chain], zip(*chunk, strict=True), strict=True))
            fixed = {var: as_index(table[0]) for var, table in tables.items() if len(set(table)) == 1}
            lanes = Lanes(len(chunk), {var: table for var, table in tables.items() if var not in fixed})
            self.run(body, replace(context, facts=facts, unrolled={**context.unrolled, **fixed}, lanes=lanes))

    def _when(self, node: When, context: Context) -> None:
        static, data = split_condition(context.known(node.cond))
        uniform = all_of(part for part in conjuncts(static) if part.variables.isdisjoint(context.lanes.tables))
        # On a GPU, masks let the loads of an unrolled loop overlap, which branches would not.
        predicated = self.can.free_predicates and bool(context.unrolled) and _is_straight((node,))
        if predicated and uniform not in (TRUE, FALSE):
            uniform, context = TRUE, replace(context, speculative=True)
        varying = all_of(part for part in conjuncts(static) if part not in conjuncts(uniform))

        def masked(inner: Context) -> None:
            inner = replace(
                inner, mask=logic("and", inner.mask, self.speller.condition(varying, inner.facts, inner.lanes))
            )
            if inner.mask is FALSE:
                return
            test = self.value(data, inner)
            branches = not predicated and (inner.lanes.count == 1 or not self.can.free_predicates)
            if test.lanes == 1 and test is not TRUE and branches:
                self.code.add(ir.If(test, self._block(lambda: self.run(node.body, inner))))
            else:
                self.run(node.body, replace(inner, mask=logic("and", inner.mask, test)))

        assert not node.otherwise or varying is TRUE and data is TRUE
        if uniform is TRUE:
            masked(context)
        elif uniform is FALSE:
            self.run(node.otherwise, context)
        else:
            then = self._block(lambda: masked(replace(context, facts=context.facts.assume(uniform))))
            other = replace(context, facts=context.facts.assume(simplify_cond(negate(uniform), context.facts)))
            otherwise = self._block(lambda: self.run(node.otherwise, other))
            self.code.add(ir.If(self.speller.condition(uniform, context.facts), then, otherwise))

    def _count_statement(self) -> None:
        self._written += 1
        if self._written > MAX_UNROLLED_STATEMENTS:
            raise ScheduleError(f"unrolling gives more than {MAX_UNROLLED_STATEMENTS} statements: unroll fewer loops")

    def _assign(self, node: Assign, context: Context) -> None:
        self._count_statement()
        at = tuple(map(context.known, node.at))
        self._store(Read(node.array, at), self.value(context.known(node.value), context), context)

    def _update(self, node: Update, context: Context) -> None:
        self._count_statement()
        at, reducer = tuple(map(context.known, node.at)), node.reducer
        places = [Read(array, at) for array in node.arrays]
        terms = [self.value(context.known(term), context) for term in node.terms]
        if node.atomic:
            self._update_atomically(places[0], reducer, terms[0], context)
            return
        storage, static, lanes = self.memory[node.arrays[0]], places[0].static, context.lanes
        if static is not None and storage.covers_loops and lanes.count > 1:
            table = spread(simplify_index(storage.offset(static), context.facts), lanes).table
            if table and len(set(table)) < lanes.count:
                terms, lanes = self._fold(reducer, terms, table, context)
                context = replace(context, lanes=lanes, mask=TRUE)
        totals = [self._load(place, context) for place in places] if reads_totals(reducer) else []
        known = slot_values(totals, terms)

        def stepped(position: int, step: Expr, term: Expr) -> Expr:
            if step.dtype in (FLOAT32, FLOAT64) and (factors := summed_factors(reducer, term, position)):
                return lanewise("fma", *factors, totals[position])
            if self.can.peaks and reducer is greatest(step.dtype) and is_float(step.dtype) and step.dtype != FLOAT64:
                return lanewise("peak", totals[position], term)  # its terms have no order, so either zero may win
            return self._evaluate(step, context, known)

        values = [stepped(at, *pair) for at, pair in enumerate(zip(reducer.step, itertools.cycle(terms)))]
        for place, value in zip(places, values, strict=True):
            self._store(place, value, context)

    def _update_atomically(self, place: Read, reducer: Reducer, term: Expr, context: Context) -> None:
        at = [index if isinstance(index, Index) else self.value(index, context) for index in place.indices]
        address = self.code.scattered_address(self.memory[place.array], at, context.facts, context.lanes)
        for lane in range(context.lanes.count):
            base, value, mask = (pick([(x, lane)]) if x.lanes > 1 else x for x in (address.base, term, context.mask))
            self.code.add(ir.Atomic(reducer.operation() or "", replace(address, base=base), value, mask))

    def _fold(
        self, reducer: Reducer, terms: list[Expr], table: tuple[int, ...], context: Context
    ) -> tuple[list[Expr], Lanes]:
        """Merge, by halves, the terms of the lanes that go to the same element."""
        assert reducer.merge is not None
        count, lanes = len(reducer.merge), context.lanes
        groups: dict[int, list[int]] = {}
        for lane, offset in enumerate(table):
            groups.setdefault(offset, []).append(lane)
        counted = [ir.choose(context.mask, *pair) for pair in zip(terms[:count], reducer.init, strict=False)]
        whole = [ir.splat(term, lanes.count) for term in counted + terms[count:]]
        rows = [[(whole, lane) for lane in row] for row in zip(*groups.values(), strict=True)]

        def picked(part: list[list[tuple[list[Expr], int]]]) -> list[Expr]:
            return [pick([(values[n], lane) for row in part for values, lane in row]) for n in range(len(terms))]

        while len(rows) > 1:
            half = len(rows) // 2
            first, second = picked(rows[:half]), picked(rows[half : 2 * half])
            known = slot_values(first, second)
            merged = [ir.splat(self._evaluate(x, context, known), half * len(groups)) for x in reducer.merge]
            joined = [[(merged + first[count:], n * len(groups) + g) for g in range(len(groups))] for n in range(half)]
            rows = joined + rows[2 * half :]
        return picked(rows), lanes.pick([group[0] for group in groups.values()])

    def _load(self, place: Read, context: Context) -> Expr:
        """An element that the statement's own guards keep inside."""
        if place.static is None:
            at = [index if isinstance(index, Index) else self.value(index, context) for index in place.indices]
            return self._loaded(place, context).load(at, context.mask)
        return self.code.load(self.memory[place.array], place.static, context.facts, context.lanes)

    def _store(self, place: Read, value: Expr, context: Context) -> None:
        if place.static is None:
            at = [index if isinstance(index, Index) else self.value(index, context) for index in place.indices]
            self._loaded(place, context).store(at, value, context.mask)
        else:
            self.code.store(self.memory[place.array], place.static, value, context.mask, context.facts, context.lanes)

    def _loaded(self, place: Read, context: Context) -> LoadedAccess:
        return LoadedAccess(self.code, self.memory[place.array], context.facts, context.lanes)

    def value(self, root: Expr, context: Context) -> Expr:
        """`root` in each lane, or as a scalar if the lanes agree. Its checks are made where the mask holds."""
        done: dict[Expr, Expr] = {}

        def evaluate(node: Expr) -> Expr:
            return self._evaluate(context.known(node), context, done)

        # Checks come first: their branches would otherwise part the loads from the arithmetic.
        for check in checks_of(root, context.mask, evaluate, self.failures) if can_fail(root) else ():
            self.code.check(check)
        return self._evaluate(root, context, done)

    def _evaluate(self, node: Expr, context: Context, done: dict[Expr, Expr]) -> Expr:
        if node not in done:
            done[node] = self._evaluate_new(node, context, done)
        return done[node]

    def _evaluate_new(self, node: Expr, context: Context, done: dict[Expr, Expr]) -> Expr:
        facts, lanes = context.facts, context.lanes
        match node:
            case Const():
                return node
            case Fail():
                return const(0, node.dtype)
            case Index():
                return cast(self.speller.index(node, facts, lanes), INT64)
            case Cond():
                return self.speller.condition(node, facts, lanes)
            case Below(index, limit):
                return lanewise("lt", self._evaluate(index, context, done), self._evaluate(limit, context, done))
            case Cast(Index() as index, dtype):
                return cast(self.speller.index(index, facts, lanes), dtype)
            case Read(array) if node.static is not None:
                storage = replace(self.memory[array], covers_loops=False) if context.speculative else self.memory[array]
                return self.code.load(storage, node.static, facts, lanes)
            case Read(array, indices):
                valid = context.known(in_range(list(zip(indices, array.shape, strict=True))))
                access, mask = self._loaded(node, context), self._evaluate(valid, context, done)
                if access.is_one_run(node):
                    start = {var: as_index(table[0]) for var, table in lanes.tables.items()}
                    corner = [substitute(index, start) for index in indices]
                    at = [i if isinstance(i, Index) else self._evaluate(i, context, done) for i in corner]
                    return access.load_run(at, mask)
                at = [index if isinstance(index, Index) else self._evaluate(index, context, done) for index in indices]
                return access.load(at, mask)
            # The call fails where they differ. Any read is safe, and only an integer could keep a loop going.
            case Select(_, then, Fail()) if isinstance(then, Read) or not is_integer(then.dtype):
                return [self._evaluate(operand, context, done) for operand in node.operands][1]
            case Select(cond, then, otherwise):
                test = self._evaluate(cond, context, done)
                if test in (TRUE, FALSE):
                    return self._evaluate(then if test is TRUE else otherwise, context, done)
                first, second = self._evaluate(then, context, done), self._evaluate(otherwise, context, done)
                zeroed = self.code.masks.get(first) is test and second is const(0, second.dtype)
                return first if zeroed else ir.choose(test, first, second)
        operands = [self._evaluate(operand, context, done) for operand in node.operands]
        if isinstance(node, Call):
            is_logic = node.op in ("and", "or") and node.dtype == BOOL
            return logic(node.op, *operands) if is_logic else lanewise(node.op, *operands)
        return node.rebuild(operands)


@dataclass(frozen=True)
class _Operands:
    """The values and addresses of one statement."""

    vectoriser: Vectoriser
    context: Context

    def vector(self, values: Sequence[Expr]) -> Expr:
        return pick([(self.vectoriser.value(self.context.known(x), self.context), 0) for x in values])

    def address(self, element: Read) -> ir.Address:
        storage = self.vectoriser.memory[element.array]
        offset = self.context.index(storage.offset(element.static or ()))
        return self.vectoriser.code.address(storage, offset, 0, self.context.facts)


def _is_straight(nest: Nest) -> bool:
    return all(
        isinstance(node, Assign | Update)
        or isinstance(node, Repeat)
        and node.kind in ("unroll", "vector")
        or isinstance(node, When)
        and not node.otherwise
        for node in nodes(nest)
    )


def _chain(first: Repeat) -> list[Repeat]:
    chain = [first]
    while len(body := chain[-1].body) == 1 and isinstance(body[0], Repeat) and body[0].kind == first.kind:
        chain.append(body[0])
    return chain


def _lanes_meet(node: Update, chain: list[Repeat]) -> bool:
    """Whether this statement adds up the lanes of an inner accumulator."""
    used = frozenset().union(*[index.variables for index in node.at])
    return any(loop.var not in used and loop.extent.offset > 1 for loop in chain)
