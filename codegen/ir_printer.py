"""The loop IR as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from dataclasses import fields

from tilewright.codegen import ir
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.expr import Bitcast, Call, Cast, Select
from tilewright.dsl.nodes import Expr

_OPERATORS = {
    "add": "+",
    "offset_add": "+",
    "sub": "-",
    "mul": "*",
    "offset_mul": "*",
    "div": "/",
    "shl": "<<",
    "shr": ">>",
    "floordiv": "//",
    "quot": "//",
    "mod": "%",
    "rem": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}
_LONGEST_INLINE = 60  # a longer value gets a name, so the text grows with the nodes and not with the paths to them


def print_module(module: ir.Module) -> str:
    return "\n\n".join("\n".join(_Printer(step).lines) for step in module.steps) + "\n"


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text


class _Printer:
    def __init__(self, step: ir.Step) -> None:
        self.lines: list[str] = []
        self._indent = ""
        self._texts: dict[Expr, str] = {}
        self._names: dict[object, str] = {}
        self._uses: Counter[str] = Counter()
        header = f"def {self._name(step.name, step.name)}():"
        self._uses.clear()
        if grid := step.grid:
            header += f"  # {self._value(grid.group)} < {grid.groups}, {self._value(grid.item)} < {grid.group_size}"
        self._block(header, step.body)

    def _name(self, thing: object, wanted: str) -> str:
        if thing not in self._names:
            name = wanted if wanted.replace(".", "_").isidentifier() else repr(wanted)
            self._uses[name] += 1
            self._names[thing] = name if self._uses[name] == 1 else f"{name}'{self._uses[name]}"
        return self._names[thing]

    def _line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def _block(self, header: str, block: ir.Block) -> None:
        self._line(header)
        self._indent += "    "
        with ir.scope(self._texts):
            for statement in block:
                self._statement(statement)
        if not block:
            self._line("pass")
        self._indent = self._indent[4:]

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(target, value):
                self._line(f"{self._value(target)} = {self._value(value)}")
            case ir.Load(target, address, mask):
                self._line(f"{self._value(target)} = {self._address(address, target.lanes)}{self._mask(mask)}")
            case ir.Store(address, value, mask):
                self._line(f"{self._address(address, value.lanes)} = {self._value(value)}{self._mask(mask)}")
            case ir.For(counter, start, stop, body, parallel):
                bounds = f"{self._value(start)}, {self._value(stop)}".removeprefix("0, ")
                self._block(f"for {self._value(counter)} in {'parallel' if parallel else 'range'}({bounds}):", body)
            case ir.If(cond, then, otherwise):
                self._block(f"if {self._value(cond)}:", then)
                if otherwise:
                    self._block("else:", otherwise)
            case ir.Allocate(buffer):
                self._line(f"{self._name(buffer, buffer.name)} = {buffer.memory}({buffer.dtype}, {buffer.size})")
            case _:
                parts = [self._part(getattr(statement, field.name)) for field in fields(statement)]
                self._line(f"{type(statement).__name__.lower()}({', '.join(parts)})")

    def _part(self, part: object) -> str:
        if isinstance(part, tuple):  # of totals, the first and the last say enough
            listed = [*map(self._part, part)]
            return f"[{', '.join([listed[0], '...', listed[-1]] if len(part) > 4 else listed)}]"
        if isinstance(part, ir.Product | ir.Panel):
            return f"({', '.join(self._part(getattr(part, field.name)) for field in fields(part))})"
        if isinstance(part, ir.Address):
            return self._address(part, 1)
        return self._value(part) if isinstance(part, Expr) else str(part)

    def _mask(self, mask: Expr | None) -> str:
        return "" if mask is None else f" where {self._value(mask)}"

    def _address(self, address: ir.Address, lanes: int) -> str:
        place, step = self._value(address.base), address.displacement
        if step:
            place = str(step) if place == "0" else f"{place} {'+' if step > 0 else '-'} {abs(step)}"
        if address.origin is not None:
            place = f"{self._value(address.origin)} + {place}"
        span = f" : +{lanes}" if lanes > address.base.lanes else ""
        return f"{self._name(address.buffer, address.buffer.name)}[{place}{span}]"

    def _value(self, value: Expr) -> str:
        return _bare(ir.fold(value, self._texts, self._short))

    def _short(self, node: Expr, operands: list[str]) -> str:
        text = self._spell(node, operands)
        if len(text) <= _LONGEST_INLINE or isinstance(node, ir.Temp):
            return text
        name = self._name(node, "value")
        self._line(f"{name} = {_bare(text)}")
        return name

    def _spell(self, node: Expr, operands: list[str]) -> str:
        listed = ", ".join(map(_bare, operands))
        match node:
            case ir.Temp():
                return self._name(node, node.name)
            case Call(op) if op in _OPERATORS:
                left, right = operands
                first = node.args[0]
                if op == "offset_add" and isinstance(first, Call) and first.op in (op, "offset_mul"):
                    left = _bare(left)
                return f"({left} {_OPERATORS[op]} {right})"
            case Call(op):
                return f"{op}({listed})"
            case Select():
                return "({1} if {0} else {2})".format(*operands)
            case Cast():
                return f"{node.dtype}({listed})"
            case Bitcast():
                return f"bitcast({listed}, {node.dtype})"
            case ir.Shuffle(sources, picks):
                if len(sources) == 1 == sources[0].lanes:
                    return f"broadcast({listed}, {node.lanes})"
                return f"shuffle({listed}, {list(picks)})"
        known = ir.constant_lanes(node)
        assert known, node
        numbers = [str(node.dtype.type(number) if is_float(node.dtype) else number) for number in known]
        if len(set(numbers)) == 1 < len(numbers):
            return f"broadcast({numbers[0]}, {node.lanes})"
        return numbers[0] if len(numbers) == 1 else f"[{', '.join(numbers)}]"
