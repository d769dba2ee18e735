"""From a loop nest to loop IR: unrolled loops are written out, and vector loops become lanes and masks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.codegen import ir
from tilewright.codegen.lower.access import Accesses
from tilewright.codegen.lower.indices import ONE_LANE, Lanes, Speller, lanewise, logic, spread
from tilewright.codegen.lower.nest import Assign, Declare, Hint, Nest, Repeat, Special, When, nodes
from tilewright.codegen.lower.shuffles import pick
from tilewright.codegen.lower.storage import Memory
from tilewright.dsl.conditions import FALSE, TRUE, all_of, conjuncts, negate
from tilewright.dsl.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import (
    Axis,
    Call,
    Cast,
    Const,
    Fail,
    Read,
    ReduceKind,
    Select,
    cast,
    combine,
    const,
    identity,
    reached,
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
from tilewright.dsl.simplify import simplify, simplify_cond, simplify_index
from tilewright.runtime.targets import Target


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

    def __init__(self, memory: Memory, speller: Speller, target: Target) -> None:
        self.memory, self.speller, self.target = memory, speller, target
        self.failures: dict[str, int] = {}
        self.code = Accesses(speller, target)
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
            counters = [self.speller.define(var, self.speller.dtype_for(n, facts)) for var, n in self._grid.values()]
            grid = ir.Grid(*launch, *counters)
        return ir.Step(name, self._block(lambda: self.run(nest, Context(facts))), grid)

    def _block(self, fill: Callable[[], None]) -> ir.Block:
        self.code.flush()
        outer, self.code = self.code, Accesses(self.speller, self.target)
        fill()
        block, self.code = self.code.finish(), outer
        return block

    def run(self, nest: Nest, context: Context) -> None:
        for node in nest:
            match node:
                case Assign():
                    self._assign(node, context)
                case When():
                    self._when(node, context)
                case Repeat(kind="serial"):
                    self._serial(node, context)
                case Repeat(kind="unroll"):
                    for step in range(node.extent.offset):
                        self.run(node.body, replace(context, unrolled={**context.unrolled, node.var: as_index(step)}))
                case Repeat(kind="vector"):
                    self._vector(node, context)
                case Repeat(kind="recalled"):
                    self._recall(node, context)
                case Special():
                    node.emit(self, context)
                case Repeat():
                    self._spread(node, context)
                case Declare():
                    self._declare(node, context)
                case Hint(array, at):
                    offset = context.index(self.memory[array].offset(at))
                    self.code.prefetch(self.memory[array], offset, context.facts, context.lanes)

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
        self.code.add(ir.For(counter, ends[0], ends[1], body))

    def _recall(self, loop: Repeat, context: Context) -> None:
        value = self.value(loop.source, context)
        with self.speller.rebound(loop.var, value):
            self.run(loop.body, replace(context, facts=context.facts.over([Axis(loop.var, loop.extent)])))
            self.code.flush()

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
        meets = any(isinstance(node, Assign) and _lanes_meet(node, chain) for node in body)
        width = first.lanes if first.lanes and not meets else max(len(points), 1)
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
        predicated = bool(self._grid and context.unrolled) and _is_straight((node,))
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
            if test.lanes == 1 and test is not TRUE and inner.lanes.count == 1 and not predicated:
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

    def _assign(self, node: Assign, context: Context) -> None:
        self._written += 1
        if self._written > MAX_UNROLLED_STATEMENTS:
            raise ScheduleError(f"unrolling gives more than {MAX_UNROLLED_STATEMENTS} statements: unroll fewer loops")
        storage, facts, lanes, mask = self.memory[node.array], context.facts, context.lanes, context.mask
        place = Read(node.array, tuple(map(context.known, node.at)))
        value = self.value(context.known(node.value), context)
        if place.static is None:
            at = [index if isinstance(index, Index) else self.value(index, context) for index in place.indices]
            address = self.code.scattered_address(storage, at, facts, lanes)
            if node.combine and node.combine != "last":
                value = _update(node.combine, self.code.load_scattered(address, mask), value)
            self.code.store_scattered(address, value, mask)
            return
        table = spread(simplify_index(storage.offset(place.static), facts), lanes).table
        if node.combine and storage.covers_loops and table and len(set(table)) < lanes.count:
            value, lanes = _fold(
                node.combine, ir.choose(mask, value, identity(node.combine, value.dtype)), table, lanes
            )
            mask = TRUE
        if node.combine and node.combine != "last":
            value = _update(node.combine, self.code.load(storage, place.static, facts, lanes), value)
        self.code.store(storage, place.static, value, mask, facts, lanes)

    def value(self, root: Expr, context: Context) -> Expr:
        """`root` in each lane, or as a scalar if the lanes agree. Its checks are made where the mask holds."""
        done: dict[Expr, Expr] = {}
        result = self._evaluate(root, context, done)
        if any(isinstance(node, Fail) for node in done):
            for node, path in reached(root).items():
                if isinstance(node, Fail):
                    failed = logic("and", context.mask, self._evaluate(context.known(path), context, done))
                    code = self.failures.setdefault(node.message, len(self.failures) + 1)
                    self.code.statements.append(ir.Check(failed, code))
        return result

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
            case Cast(Index() as index, dtype):
                return cast(self.speller.index(index, facts, lanes), dtype)
            case Read(array) if node.static is not None:
                storage = replace(self.memory[array], covers_loops=False) if context.speculative else self.memory[array]
                return self.code.load(storage, node.static, facts, lanes)
            case Read(array, indices):
                valid = self._evaluate(
                    context.known(in_range(list(zip(indices, array.shape, strict=True)))), context, done
                )
                at = [index if isinstance(index, Index) else self._evaluate(index, context, done) for index in indices]
                return self.code.load_scattered(
                    self.code.scattered_address(self.memory[array], at, facts, lanes), valid
                )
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


def _is_straight(nest: Nest) -> bool:
    return all(
        isinstance(node, Assign)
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


def _lanes_meet(node: Assign, chain: list[Repeat]) -> bool:
    """Whether this statement adds up the lanes of an inner accumulator."""
    used = frozenset().union(*[index.variables for index in node.at])
    return node.combine is not None and any(loop.var not in used and loop.extent.offset > 1 for loop in chain)


def _update(kind: ReduceKind, total: Expr, term: Expr) -> Expr:
    if kind == "sum" and term.dtype in (FLOAT32, FLOAT64) and isinstance(term, Call) and term.op == "mul":
        return lanewise("fma", *term.args, total)
    lanes = max(total.lanes, term.lanes)
    return combine(kind, ir.splat(total, lanes), ir.splat(term, lanes))


def _fold(kind: ReduceKind, value: Expr, table: tuple[int, ...], lanes: Lanes) -> tuple[Expr, Lanes]:
    """Combine, by halves, the lanes that go to the same element."""
    groups: dict[int, list[int]] = {}
    for lane, offset in enumerate(table):
        groups.setdefault(offset, []).append(lane)
    value = ir.splat(value, lanes.count)
    rows = [[(value, lane) for lane in row] for row in zip(*groups.values(), strict=True)]
    while len(rows) > 1:
        half = len(rows) // 2
        halves = [pick([lane for row in part for lane in row]) for part in (rows[:half], rows[half : 2 * half])]
        value = combine(kind, *halves)
        rows = [[(value, n * len(groups) + lane) for lane in range(len(groups))] for n in range(half)] + rows[
            2 * half :
        ]
    return pick(rows[0]), lanes.pick([group[0] for group in groups.values()])
