"""A function that takes the frame of `runtime.artifact`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.codegen import ir
from tilewright.codegen.legalise import Legaliser
from tilewright.codegen.llvm.values import I1, I32, I64, POINTER, Builder, Value
from tilewright.codegen.lower.indices import Speller
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Index, Var
from tilewright.runtime.artifact import FRAME_VERSION
from tilewright.runtime.targets import CpuTarget

_POINTERS = ("buffers", "sizes", "strides", "scratch", "parallel_for", "pool")
_VERSION, _BAD_VALUE, _FIELDS = 6, 7, 8  # in units of eight bytes
_FRAME = Value(POINTER, "%frame")


class Entry(Builder):
    def __init__(self, target: CpuTarget, declarations: dict[str, None], sizes: Sequence[tuple[Var, ir.Temp]]) -> None:
        super().__init__(target, declarations)
        self._legal, self._speller = Legaliser(target), Speller(narrow=False)
        self.frame = {name: self.element(_FRAME, number, "ptr") for number, name in enumerate(_POINTERS)}
        for number, (var, temp) in enumerate(sizes):
            self.values[temp] = self.define(var, self.element(self.frame["sizes"], number, "i64"))

    def define(self, var: Var, value: Value) -> Value:
        self.values[self._speller.define(var)] = value
        return value

    def evaluate(self, index: Index) -> Value:
        return self.value(self._legal(self._speller.index(index, Facts())))

    def place(self, array: Value, number: int) -> Value:
        return self.make(POINTER, f"getelementptr i64, {array}, i64 {number}")

    def element(self, array: Value, number: int, kind: str) -> Value:
        return self.make(POINTER.of(kind), f"load {kind}, {self.place(array, number)}")

    def buffer(self, position: int) -> Value:
        return self.element(self.frame["buffers"], position, "ptr")

    def in_scratch(self, offset: Index) -> Value:
        return self.make(POINTER, f"getelementptr i8, {self.frame['scratch']}, {self.evaluate(offset)}")

    def start_of(self, buffer: ir.Buffer, position: Index) -> Value:
        return self.in_scratch(position) if buffer.memory in ("scratch", "worker") else self.buffer(position.offset)

    def on_stack(self, values: Sequence[Value]) -> Value:
        """Each takes eight bytes."""
        array = Value(POINTER, self.fresh("stack"))
        self.lines.insert(0, f"  {array.name} = alloca [{len(values)} x i64]")
        for number, value in enumerate(values):
            self.do(f"store {value}, {self.place(array, number)}")
        return array

    def inner_frame(self, changes: Mapping[str, Value]) -> Value:
        """For another function, with room for the value of a failed check."""
        header = Value(I64, str(FRAME_VERSION | 8 * _FIELDS << 32))
        return self.on_stack([*{**self.frame, **changes}.values(), header, Value(I64, "0")])

    def bad_value_in(self, frame: Value) -> Value:
        return self.place(frame, _BAD_VALUE)

    def read_clock(self, position: int, number: int) -> None:
        table = self.buffer(position)
        function, clock = self.element(table, 0, "ptr"), self.element(table, 1, "i32")
        self.make(I32, f"call i32 {function.name}({clock}, {self.place(table, 2 + 2 * number)})")

    def report_value(self, failed: Value, place: Value) -> None:
        """Copy the value of the check that failed into the frame, unless that is of version 1 and has no room."""
        report, copy, end = self.fresh("report"), self.fresh("copy"), self.fresh("reported")
        self.do(f"br {failed}, label {report}, label {end}")
        self.start(report)
        has_room = self.make(I1, f"icmp sgt {self.element(_FRAME, _VERSION, 'i32')}, 1")
        self.do(f"br {has_room}, label {copy}, label {end}")
        self.start(copy)
        self.do(f"store {self.make(I64, f'load i64, {place}')}, {self.bad_value_in(_FRAME)}")
        self.do(f"br label {end}")
        self.start(end)

    def finish(self, heading: str, result: Value) -> str:
        return "\n".join([f"define {heading} #0 {{", "entry:", *self.lines, f"  ret {result}", "}"])
