"""Loop nests and stages as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tilewright.codegen.lower.nest import Assign, Declare, Hint, Nest, Repeat, Shared, Special, When
from tilewright.dsl.expr import Array, Bitcast, Call, Cast, Const, Fail, Read, Select, walk
from tilewright.dsl.index import ZERO, Cond, Index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Graph

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "lt": "<", "le": "<="}
_INFIX |= {"eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_LOOPS = {"serial": "range", "unroll": "unrolled", "vector": "lanes", "parallel": "parallel"}
_LOOPS |= {"group": "groups", "item": "items"}
_UPDATES = {"sum": "+=", "prod": "*=", "max": "max=", "min": "min="}
_LONGEST_REPEAT = 40  # characters; a longer expression that is used twice gets a name


def _spell(root: Expr, lines: list[str]) -> str:
    uses = Counter(operand for node in walk(root) for operand in node.operands)
    text: dict[Expr, str] = {}
    for node in walk(root):
        parts = [text[operand] for operand in node.operands]
        grouped = [f"({text[each]})" if _is_compound(each, text[each]) else text[each] for each in node.operands]
        match node:
            case Const():
                text[node] = str(node.dtype.type(node.value))
            case Read(array):
                text[node] = f"{array.name}[{', '.join(parts)}]" if parts else array.name
            case Call(op):
                text[node] = f" {_INFIX[op]} ".join(grouped) if op in _INFIX else f"{op}({', '.join(parts)})"
            case Cast() | Bitcast():
                text[node] = f"{'bits_as_' * isinstance(node, Bitcast)}{node.dtype}({parts[0]})"
            case Select():
                text[node] = f"{grouped[1]} if {parts[0]} else {grouped[2]}"
            case Fail():
                text[node] = "fail()"
            case _:
                text[node] = str(node)
        if uses[node] > 1 and len(text[node]) > _LONGEST_REPEAT:
            lines.append(f"t{len(lines)} = {text[node]}")
            text[node] = f"t{len(lines) - 1}"
    return text[root]


def _is_compound(node: Expr, text: str) -> bool:
    return " " in text and (isinstance(node, Select | Index | Cond) or isinstance(node, Call) and node.op in _INFIX)


def declaration(array: Array) -> str:
    function = "allocate_local" if isinstance(array, Shared) else "allocate"
    return f"{array.name} = {function}({array.dtype}, [{', '.join(map(str, array.shape))}])"


def nest_lines(nest: Nest) -> Iterator[str]:
    for node in nest:
        shared: list[str] = []
        match node:
            case Repeat(var, _, "recalled", body):
                yield from (f"with {var} = {_spell(node.source, shared)}:", *_indented(body))
            case Special(text):
                yield text
            case Repeat(var, _, kind, body, start, stop):
                yield f"for {var} in {_LOOPS[kind]}({stop if start is ZERO else f'{start}, {stop}'}):"
                yield from _indented(body)
            case When(cond, body, otherwise):
                test = _spell(cond, shared)
                yield from (*shared, f"if {test}:", *_indented(body))
                yield from ("else:", *_indented(otherwise)) if otherwise else ()
            case Assign(array, at, value, combine):
                sides = _spell(Read(array, at), shared), _spell(value, shared)
                yield from (*shared, f" {_UPDATES.get(combine or '', '=')} ".join(sides))
            case Declare(array):
                yield declaration(array)
            case Hint(array, at):
                yield f"prefetch({_spell(Read(array, at), shared)})"


def _indented(nest: Nest) -> list[str]:
    return [f"    {line}" for line in nest_lines(nest)] or ["    pass"]


def print_axes(graph: Graph) -> str:
    """The names that a schedule can use."""
    lines = []
    for stage in graph.stages:
        lines.append(f"stage {stage.name}{' (scatter)' if stage.combine else ''}")
        for label, axes in (("axes", stage.axes), ("reduction axes", stage.reduce_axes)):
            lines += [f"    {label}: " + ", ".join(f"{var} ({extent})" for var, extent in axes)] if axes else []
        lines += [f"    reads: {', '.join(array.name for array in stage.producers)}"] if stage.producers else []
    if graph.absorbed:
        lines.append(f"fused or precomputed, unless a schedule names them: {', '.join(sorted(graph.absorbed))}")
    return "\n".join(lines) + "\n"
