"""Stages, their bounds and loop nests as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import assert_never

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
)
from tilewright.dsl.conditions import TRUE
from tilewright.dsl.expr import (
    OPEN,
    Array,
    Below,
    Bitcast,
    Call,
    Cast,
    Const,
    Fail,
    Part,
    Read,
    Reduce,
    Select,
    reads,
    substitute,
    walk,
)
from tilewright.dsl.index import ZERO, Cond, Index, Var, product
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import reads_totals
from tilewright.dsl.stages import Graph, Scan, Scatter, Stage, Total
from tilewright.schedules.plan.arrays import Shared
from tilewright.schedules.plan.plans import Plan

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "lt": "<", "le": "<="}
_INFIX |= {"eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_LOOPS = {"serial": "range", "unroll": "unrolled", "vector": "lanes", "parallel": "parallel"}
_LOOPS |= {"group": "groups", "item": "items"}
_UPDATES = {"add": "+=", "mul": "*=", "maximum": "max=", "minimum": "min="}
_LONGEST_REPEAT = 40  # characters; a longer expression that is used twice gets a name


class _Speller:
    """Gives each counter a name that no counter around it has."""

    def __init__(self, around: Iterable[Var] = ()) -> None:
        self._names = Names(var.name for var in around)
        self._around: dict[Var, Index] = {}
        self.lines: list[str] = []

    def inside(self, variables: Iterable[Var]) -> _Speller:
        inner = _Speller()
        inner._names, inner._around = Names(self._names), dict(self._around)
        for var in variables:
            name = inner._names.fresh(var.name)
            inner._around.pop(var, None)
            if name != var.name:
                inner._around[var] = Var(name, var.serial).index
        return inner

    def __call__(self, root: Expr) -> str:
        uses = Counter(operand for node in walk(root) for operand in node.operands)
        text: dict[Expr, str] = {}
        for node in walk(root):
            text[node] = self._node(node, text)
            if uses[node] > 1 and len(text[node]) > _LONGEST_REPEAT and not isinstance(node, Index | Cond | Reduce):
                self.lines.append(f"t{len(self.lines)} = {text[node]}")
                text[node] = f"t{len(self.lines) - 1}"
        return text[root]

    def _node(self, node: Expr, text: Mapping[Expr, str]) -> str:
        parts = [text[operand] for operand in node.operands]
        grouped = [f"({text[each]})" if _is_compound(each, text[each]) else text[each] for each in node.operands]
        match node:
            case Const():
                return str(node.dtype.type(node.value))
            case Read(array):
                return f"{array.name}[{', '.join(parts)}]" if parts else array.name
            case Call(op):
                return f" {_INFIX[op]} ".join(grouped) if op in _INFIX else f"{op}({', '.join(parts)})"
            case Cast():
                return f"{node.dtype}({parts[0]})"
            case Bitcast():
                return f"bits_as_{node.dtype}({parts[0]})"
            case Select():
                return f"{grouped[1]} if {parts[0]} else {grouped[2]}"
            case Fail():
                return "fail()"
            case Reduce(reducer, axes, terms, where):
                loops = "".join(f" for {var} in range({extent})" for var, extent in axes)
                counted = "" if where is TRUE else f" if {text[where]}"
                return f"{reducer.name}({', '.join(parts[: len(terms)])}{loops}{counted})"
            case Below():
                return f"({parts[0]} < {grouped[1]})"
            case Part(_, position):
                return f"{parts[0]}[{position}]"
            case Total(position):
                return f"totals[{position}]"
        return str(substitute(node, self._around))

    def before(self, *lines: str) -> list[str]:
        """`lines`, after those that name what they repeat."""
        named, self.lines = self.lines, []
        return [*named, *lines]


def _is_compound(node: Expr, text: str) -> bool:
    return " " in text and (isinstance(node, Select | Index | Cond) or isinstance(node, Call) and node.op in _INFIX)


def declaration(array: Array) -> str:
    function = "allocate_local" if isinstance(array, Shared) else "allocate"
    return f"{array.name} = {function}({array.dtype}, [{', '.join(map(str, array.shape))}])"


def nest_lines(nest: Nest, spell: _Speller | None = None) -> Iterator[str]:
    spell = spell or _Speller()
    for node in nest:
        match node:
            case Repeat(var, _, kind, body, start, stop):
                inner, ends = spell.inside([var]), spell(stop) if start is ZERO else f"{spell(start)}, {spell(stop)}"
                yield from (f"for {inner(var.index)} in {_LOOPS[kind]}({ends}):", *_indented(body, inner))
            case Let(var, _, value, body):
                inner = spell.inside([var])
                yield from (*spell.before(f"with {inner(var.index)} = {spell(value)}:"), *_indented(body, inner))
            case When(cond, body, otherwise):
                yield from (*spell.before(f"if {spell(cond)}:"), *_indented(body, spell))
                yield from ("else:", *_indented(otherwise, spell)) if otherwise else ()
            case Assign(array, at, value):
                yield from spell.before(f"{spell(Read(array, at))} = {spell(value)}")
            case Update():
                yield from spell.before(_update(node, spell))
            case Declare(array):
                yield declaration(array)
            case Hint(array, at):
                yield f"prefetch({spell(Read(array, at))})"
            case Barrier():
                yield "warp_barrier()" if node.in_warp else "barrier()"
            case Intrinsic(op, issues):
                operands = dict.fromkeys(read.array.name for read in reads(*evaluated(node)))
                yield f"{issues[0].results[0].array.name} = {op}({', '.join(operands)})  # {len(issues)} times"
            case AsyncCopy():
                yield from spell.before(f"start_copy({spell(node.source)}, to={spell(node.target)})")
            case Fetch(source, target, count, exists):
                condition = "" if exists is TRUE else f" if {spell(exists)} else 0"
                yield from spell.before(f"fetch({spell(source)}{condition}, to={spell(target)}, count={count})")
            case Arrive(pending):
                yield f"wait_for_fetches(pending={pending})"
            case Publish():
                yield "publish()"
            case Multiply(products):
                operands = dict.fromkeys(read.array.name for read in reads(*evaluated(node)))
                yield f"start_products({', '.join(operands)})  # {len(products)} of them"
            case Settle(_, pending):
                yield f"wait_for_products(pending={pending})"
            case Wait(copies):
                yield f"wait({', '.join(copy.target.array.name for copy in copies)})"
            case _:
                assert_never(node)


def _update(node: Update, spell: _Speller) -> str:
    totals = ", ".join(spell(Read(array, node.at)) for array in node.arrays)
    terms = ", ".join(map(spell, node.terms))
    if not reads_totals(node.reducer):
        return f"{totals} = {terms}"
    operations = {node.reducer.operation(position) for position in range(len(node.arrays))}
    if len(operations) == 1 and (sign := _UPDATES.get(operations.pop() or "")):
        return f"{totals} {sign} {terms}"
    return f"{totals} = {node.reducer.name}_step({totals}, {terms})"


def _indented(nest: Nest, spell: _Speller) -> list[str]:
    return [f"    {line}" for line in nest_lines(nest, spell)] or ["    pass"]


def print_nests(graph: Graph, plans: Sequence[Plan], nests: Sequence[Nest]) -> str:
    lines: list[str] = []
    sizes = {var for array in graph.declared for extent in array.shape for var in extent.variables}
    for plan, nest in zip(plans, nests, strict=True):
        if not isinstance(plan.stage, Scatter):
            lines += [declaration(array) for array in plan.stage.arrays if array not in graph.outputs]
        lines += nest_lines(nest, _Speller(sizes))
    return "\n".join(lines) + "\n"


def print_stages(graph: Graph) -> str:
    """What each stage computes."""
    lines: list[str] = []
    for stage in graph.stages:
        for part in (stage.fill, stage) if isinstance(stage, Scatter) else (stage,):
            spell = _Speller()
            places = ", ".join(spell(Read(array, part.at)) for array in part.arrays)
            if isinstance(part, Scatter):
                update = _update(Update(part.arrays, part.at, part.terms, part.reducer), spell)
                body = [update if part.where is TRUE else f"if {spell(part.where)}: {update}"]
            else:
                body = [f"totals = {spell(part.reduction)}"] if part.reduction else []
                for state in part.states if isinstance(part, Scan) else ():
                    body.append(f"{state.previous.name} = {spell(state.next)}  # at first {spell(state.start)}")
                body.append(f"{places} = {', '.join(map(spell, part.epilogue))}")
            axes = ", ".join(f"{var} < {extent}" for var, extent in part.axes)
            lines.append(f"{type(part).__name__} over ({axes}){'' if part.domain is TRUE else f' if {part.domain}'}:")
            lines += [f"    {line}" for line in spell.before(*body)]
    return "\n".join(lines) + "\n"


def print_bounds(graph: Graph, plans: Sequence[Plan]) -> str:
    """For each stage, the region that it computes, its extent and its storage."""
    lines: list[str] = []

    def describe(plan: Plan) -> None:
        for each in reversed(plan.attached):
            describe(each)
        stage, window, place = plan.stage, plan.window, plan.place
        shape = window.shape if window else stage.array.shape
        where = f"in each iteration of {place.host.stage.name}.{place.loop.name}" if place else "whole"
        pairs = zip(window.region if window else [None] * len(shape), stage.array.shape, strict=True)
        region = ", ".join(f"{each.lo} .. {each.hi}" if each else f"0 .. {extent - 1}" for each, extent in pairs)
        size = product(shape) * sum(array.dtype.itemsize for array in stage.arrays)
        start = f" from [{', '.join(map(str, window.origin))}]" if window else ""
        kept = "in the caller's array" if graph.is_result(stage) else "in scratch"
        lines.append(f"stage {stage.name}: {where}")
        lines.append(f"    region: [{region}]")
        lines.append(f"    extent: [{', '.join(map(str, shape))}]")
        if window and place and (fold := window.fold):
            start += f", folded along dimension {fold.dim}"
            lines.append(f"    slides: {fold.new} new in each iteration, from {place.loop.name} = {-fold.lead}")
        lines.append(f"    storage: {size} bytes of {stage.array.dtype}{start}, {kept}")

    filled = {plan.stage.array for plan in plans if isinstance(plan.stage, Scatter)}
    for plan in plans:
        if isinstance(plan.stage, Scatter) or plan.stage.array not in filled:
            describe(plan)
    return "\n".join(lines) + "\n"


def _kind(stage: Stage) -> str:
    if isinstance(stage, Scan):
        return f" (scan along {stage.step})"
    return " (scatter)" if isinstance(stage, Scatter) else ""


def print_axes(graph: Graph) -> str:
    """The names that a schedule can use."""
    lines = []
    for stage in graph.stages:
        lines.append(f"stage {stage.name}{_kind(stage)}")
        for label, axes in (("axes", stage.axes), ("reduction axes", stage.reduce_axes)):
            lines += (
                [
                    f"    {label}: "
                    + ", ".join(f"{var} ({'from data' if extent is OPEN else extent})" for var, extent in axes)
                ]
                if axes
                else []
            )
        lines += [f"    reads: {', '.join(array.name for array in stage.producers)}"] if stage.producers else []
    if graph.absorbed:
        lines.append(f"fused or precomputed, unless a schedule names them: {', '.join(sorted(graph.absorbed))}")
    return "\n".join(lines) + "\n"
