"""A legal module as LLVM IR text that exports the entry point described in `runtime.artifact`.

Every step, and every parallel loop's body, is an internal function whose parameters are what it turns out to use.
Names in the text are made up here, so equal steps give equal text and share one function. That is called after the
first of their stages, for tools such as perf.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple, assert_never

from tilewright.codegen import ir
from tilewright.codegen.llvm.entry import Entry
from tilewright.codegen.llvm.memory import Access
from tilewright.codegen.llvm.values import I1, I32, I64, POINTER, VOID, Builder, Value, constant, type_of, zero
from tilewright.codegen.unwritten import arrays_to_clear
from tilewright.dsl.dtypes import BOOL, INT64, UINT8
from tilewright.dsl.nodes import Expr
from tilewright.runtime.artifact import ENTRY_POINT, TIMED_ENTRY_POINT
from tilewright.runtime.targets import CpuTarget

_LONGEST_NAME = 80
_RARELY = '!0 = !{!"branch_weights", i32 1, i32 1000000}'

# Values that the entry point provides, and that functions capture like any other.
_PARALLEL_FOR, _POOL, _STATUS, _WORKER_BYTES, _BEGIN, _END = (
    ir.Temp(name, -1, INT64, 1) for name in ("parallel_for", "pool", "status", "worker_bytes", "begin", "end")
)


class Code(NamedTuple):
    """Pieces of IR text. Those of several modules can be put together, if their functions have different names."""

    definitions: tuple[str, ...]
    declarations: tuple[str, ...]


def emit_llvm(module: ir.Module, target: CpuTarget) -> str:
    unit = _Unit(target, "")
    entries = [_entry_point(module, unit, heading_of(timed), timed) for timed in (False, True)]
    return module_text(target, unit.code(entries))


def emit_part(module: ir.Module, target: CpuTarget, symbol: str) -> Code:
    """Its entry point is the internal function `symbol`, and there is no timed one."""
    unit = _Unit(target, f"{symbol}_")
    return unit.code([_entry_point(module, unit, f"internal i32 @{symbol}(ptr %frame) noinline", False)])


def heading_of(timed: bool) -> str:
    """Left unoptimised, the timed entry adds next to nothing to the time to compile."""
    return f"i32 @{TIMED_ENTRY_POINT}(ptr %frame) noinline optnone" if timed else f"i32 @{ENTRY_POINT}(ptr %frame)"


def module_text(target: CpuTarget, *codes: Code) -> str:
    bits = 8 * target.vector_bytes
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    # Without probes, a large frame on a small stack would step over the guard page into other memory.
    attributes = f'attributes #0 = {{ nounwind "probe-stack"="inline-asm" {widths} }}'
    definitions = [each for code in codes for each in code.definitions]
    declarations = dict.fromkeys(each for code in codes for each in code.declarations)
    return "\n\n".join([f'target triple = "{target.triple}"', *definitions, *declarations, attributes, _RARELY]) + "\n"


class _Unit:
    def __init__(self, target: CpuTarget, prefix: str) -> None:
        self.target, self._prefix = target, prefix
        self.declarations: dict[str, None] = {}
        self.functions: dict[str, str] = {}  # the name for each text
        self.steps: dict[int, tuple[_Function, str]] = {}  # by body
        self.last_code = 0  # of a check that has a value
        self.stage = ""  # that is being written

    def define(self, kind: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
        text = "\n".join([f"({', '.join(parameters)}) noinline #0 {{", "entry:", *lines, "  ret void", "}"])
        return self.functions.setdefault(text, f"@tw.{kind}.{self._prefix}{len(self.functions)}.{self.stage}")

    def code(self, entries: Sequence[str]) -> Code:
        functions = [f"define internal void {name}{text}" for text, name in self.functions.items()]
        return Code((*functions, *entries), tuple(self.declarations))


class _Function(Builder):
    def __init__(self, unit: _Unit, cleared: set[ir.Buffer]) -> None:
        super().__init__(unit.target, unit.declarations)
        self._unit, self._cleared = unit, cleared
        self._allocas: list[str] = []
        self._privates: dict[ir.Buffer, Value] = {}
        self._checks = False
        self.buffers: dict[object, tuple[ir.Buffer, Value]] = {}  # used here but allocated outside

    def define(self, kind: str, body: ir.Block) -> str:
        """Its parameters are `buffers`, then `captured`."""
        self._statements(body)
        if self._checks:
            self._publish_failure()
        # noalias: callers keep outputs apart from every other array, and inputs that overlap are only read.
        parameters = [f"ptr noalias {pointer.name}" for _, pointer in self.buffers.values()]
        return self._unit.define(kind, parameters + list(map(str, self.captured.values())), self._allocas + self.lines)

    def _provided_pointer(self, temp: ir.Temp) -> Value:
        return self.captured.setdefault(temp, Value(POINTER, "%" + temp.name))

    def _alloca(self, kind: str, alignment: int) -> Value:
        name = self.fresh("stack")
        self._allocas.append(f"  {name} = alloca {kind}, align {alignment}")
        return Value(POINTER, name)

    def _start_of(self, buffer: ir.Buffer) -> Value:
        if buffer in self._privates:
            return self._privates[buffer]
        place = buffer if buffer.memory == "private" else (buffer.memory, buffer.position)
        if place not in self.buffers:
            self.buffers[place] = buffer, Value(POINTER, self.fresh(buffer.memory))
        return self.buffers[place][1]

    def _access(self, address: ir.Address, lanes: int, mask: Expr | None) -> Access:
        return Access(self, self._start_of(address.buffer), address, lanes, mask)

    def _statements(self, block: ir.Block) -> None:
        with ir.scope(self.values):
            for statement in block:
                self._statement(statement)

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(target, value):
                self.values[target] = self.value(value)
            case ir.Load(target, address, mask):
                loaded = self._access(address, target.lanes, mask).load()
                as_bool = target.dtype == BOOL
                self.values[target] = self.operate("ne", UINT8, loaded, zero(loaded.type)) if as_bool else loaded
            case ir.Store(address, value, mask):
                self._access(address, value.lanes, mask).store(self.value(value))
            case ir.For(parallel=True):
                self._parallel(statement)
            case ir.For():
                self._loop(statement)
            case ir.If():
                self._branch(statement)
            case ir.Allocate(buffer):
                self._allocate(buffer)
            case ir.Prefetch(address):
                pointer = self.shuffle([self._access(address, 1, None).pointer], [0])
                read, keep, data = Value(I32, "0"), Value(I32, "3"), Value(I32, "1")
                self.call(VOID, "llvm.prefetch.p0", pointer, read, keep, data)
            case ir.Check(failed, code, value):
                if value is None:
                    self._check(self.reduce("or", self.value(failed)), code)
                else:
                    self._check_value(self.value(failed), code, value)
            case ir.Barrier() | ir.Atomic() | ir.Instruction() | ir.Multiply():
                raise AssertionError("a CPU has no work-groups")
            case _:
                assert_never(statement)

    def _allocate(self, buffer: ir.Buffer) -> None:
        count, element = buffer.size.offset, type_of(UINT8 if buffer.dtype == BOOL else buffer.dtype)
        self._privates[buffer] = start = self._alloca(f"[{count} x {element}]", self.target.vector_bytes)
        if buffer in self._cleared:
            size = constant([count * buffer.dtype.itemsize], INT64)
            self.call(VOID, "llvm.memset.p0.i64", start, constant([0], UINT8), size, zero(I1))

    def _loop(self, loop: ir.For) -> None:
        dtype = loop.counter.dtype
        start, stop = self.value(loop.start), self.value(loop.stop)
        before, body, end, following = self.block, self.fresh("loop"), self.fresh("done"), self.fresh("next")
        self.do(f"br {self.operate('lt', dtype, start, stop)}, label {body}, label {end}")
        self.start(body)
        counter = self.make(start.type, f"phi {start.type} [{start.name}, {before}], [{following}, {body}.end]")
        with ir.scope(self.values):
            self.values[loop.counter] = counter
            self._statements(loop.body)
        self.do(f"br label {body}.end")
        self.start(f"{body}.end")
        self.do(f"{following} = add nsw {counter}, 1")
        goes_on = self.operate("lt", dtype, Value(start.type, following), stop)
        if loop.interruptible and self._checks:
            passed = self.make(I1, f"icmp eq {self.make(I32, 'load i32, ptr %failure')}, 0")
            goes_on = self.operate("and", BOOL, goes_on, passed)
        self.do(f"br {goes_on}, label {body}, label {end}")
        self.start(end)

    def _branch(self, branch: ir.If) -> None:
        then, otherwise, end = self.fresh("then"), self.fresh("else"), self.fresh("joined")
        self.do(f"br {self.value(branch.cond)}, label {then}, label {otherwise}")
        for label, block in ((then, branch.then), (otherwise, branch.otherwise)):
            self.start(label)
            self._statements(block)
            self.do(f"br label {end}")
        self.start(end)

    def _check(self, failed: Value, code: int) -> None:
        """The first failure is kept in a register, so that a check neither branches nor touches memory."""
        if not self._checks:
            self._checks = True
            self._allocas += ["  %failure = alloca i32", "  store i32 0, ptr %failure"]
        earlier = self.make(I32, "load i32, ptr %failure")
        first = self.operate("and", BOOL, failed, self.make(I1, f"icmp eq {earlier}, 0"))
        self.do(f"store {self.select(first, Value(I32, str(code)), earlier)}, ptr %failure")

    def _check_value(self, failed: Value, code: int, value: Expr) -> None:
        """Each code has a place for its value after the status, so threads that race cannot mismatch the two."""
        self._unit.last_code = max(self._unit.last_code, code)
        note, end = self.fresh("note"), self.fresh("checked")
        self.do(f"br {self.reduce('or', failed)}, label {note}, label {end}, !prof !0")
        self.start(note)
        with ir.scope(self.values):
            bits = self.value(value)
        if value.lanes > 1:
            lowest = constant([-(2**63)] * value.lanes, INT64)
            bits = self.call(I64, f"llvm.vector.reduce.smax.{bits.type.suffix}", self.select(failed, bits, lowest))
        place = self.make(POINTER, f"getelementptr i64, {self._provided_pointer(_STATUS)}, i64 {code}")
        self.do(f"store atomic {bits}, {place} unordered, align 8")
        self._check(Value(I1, "true"), code)
        self.do(f"br label {end}")
        self.start(end)

    def _publish_failure(self) -> None:
        code = self.make(I32, "load i32, ptr %failure")
        self.do(f"br {self.make(I1, f'icmp ne {code}, 0')}, label %failed, label %passed")
        self.start("%failed")
        # Any failure will do when threads race, and a read-modify-write would need a library call on some Arm systems.
        status = self._provided_pointer(_STATUS)
        earlier = self.make(I32, f"load atomic i32, {status} monotonic, align 4")
        kept = self.select(self.make(I1, f"icmp eq {earlier}, 0"), code, earlier)
        self.do(f"store atomic {kept}, {status} monotonic, align 4")
        self.do("br label %passed")
        self.start("%passed")

    def _parallel(self, loop: ir.For) -> None:
        """The body becomes a function of a range; a task unpacks the closure and calls it."""
        inner = _Function(self._unit, self._cleared)
        kind = type_of(loop.counter.dtype)
        inner.captured.update({_BEGIN: Value(kind, "%begin"), _END: Value(kind, "%end")})
        body = inner.define("range", (ir.For(loop.counter, _BEGIN, _END, loop.body),))

        task = Builder(self.target, self.declarations)
        closure: list[Value] = []

        def passed(value: Value) -> Value:
            closure.append(value)
            fields = "{" + ", ".join(str(field.type) for field in closure) + "}"
            place = task.make(POINTER, f"getelementptr {fields}, ptr %closure, i32 0, i32 {len(closure) - 1}")
            return task.make(value.type, f"load {value.type}, {place}, align 1")

        arguments = []
        for buffer, _ in inner.buffers.values():
            pointer = passed(self._start_of(buffer))
            if buffer.memory == "worker":
                offset = task.make(I64, f"mul {passed(self.value(_WORKER_BYTES))}, %worker")
                pointer = task.make(POINTER, f"getelementptr i8, {pointer}, {offset}")
            arguments.append(pointer)
        for temp, parameter in inner.captured.items():
            if temp in (_BEGIN, _END):
                arguments.append(task.convert("trunc", Value(I64, parameter.name), kind.element))
            else:
                arguments.append(passed(self._provided_pointer(_STATUS) if temp is _STATUS else self.value(temp)))
        task.do(f"call void {body}({', '.join(map(str, arguments))})")
        name = self._unit.define("task", ["ptr %closure", "i64 %begin", "i64 %end", "i64 %worker"], task.lines)

        fields = "{" + ", ".join(str(field.type) for field in closure) + "}"
        packed = self._alloca(fields, 16)
        for number, field in enumerate(closure):
            place = self.make(POINTER, f"getelementptr {fields}, {packed}, i32 0, i32 {number}")
            self.do(f"store {field}, {place}, align 1")
        count = self.operate("max", INT64, self.convert("sext", self.value(loop.stop), "i64"), constant([0], INT64))
        run, pool = self._provided_pointer(_PARALLEL_FOR), self._provided_pointer(_POOL)
        self.do(f"call void {run.name}({pool}, ptr {name}, {packed}, {count})")


def _entry_point(module: ir.Module, unit: _Unit, heading: str, timed: bool) -> str:
    entry, status = Entry(unit.target, unit.declarations, module.sizes), Value(POINTER, "%status")
    frame, clock = entry.frame, module.first_constant + module.constant_count
    entry.do(f"store i32 0, {status}")
    entry.values.update({_STATUS: status, _PARALLEL_FOR: frame["parallel_for"], _POOL: frame["pool"]})
    entry.values.update({temp: entry.element(frame["strides"], n, "i64") for n, temp in enumerate(module.strides)})
    entry.values[_WORKER_BYTES] = entry.evaluate(module.worker_scratch)
    copies = {each.copy: each for each in module.in_place}
    for number, step in enumerate(module.steps):
        if id(step.body) not in unit.steps:
            unit.stage = re.sub(r"[^A-Za-z0-9_.]", "_", step.name)[:_LONGEST_NAME]
            function = _Function(unit, arrays_to_clear(step.body))
            unit.steps[id(step.body)] = function, function.define("step", step.body)
        function, name = unit.steps[id(step.body)]
        arguments = [
            entry.start_of(
                buffer, step.position_of(buffer) + (module.shared_scratch if buffer.memory == "worker" else 0)
            )
            for buffer, _ in function.buffers.values()
        ]
        arguments += [entry.values[temp] for temp in function.captured]
        if timed:
            entry.read_clock(clock, number)
        if pair := copies.get(number):
            source, result = (entry.buffer(position) for position in (pair.input, pair.output))
            same = entry.make(I1, f"icmp eq {source}, {result.name}")
            entry.do(f"br {same}, label %after.{number}, label %copy.{number}")
            entry.start(f"%copy.{number}")
        entry.do(f"call void {name}({', '.join(map(str, arguments))})")
        if pair:
            entry.do(f"br label %after.{number}")
            entry.start(f"%after.{number}")
    if timed:
        entry.read_clock(clock, len(module.steps))
    result = entry.make(I32, f"load i32, {status}")
    entry.lines.insert(0, f"  %status = alloca [{unit.last_code + 1} x i64]")
    if unit.last_code:
        has_value = entry.make(I1, f"icmp ult {entry.make(I32, f'sub {result}, 1')}, {unit.last_code}")
        entry.report_value(has_value, entry.make(POINTER, f"getelementptr i64, {status}, {result}"))
    return entry.finish(heading, result)
