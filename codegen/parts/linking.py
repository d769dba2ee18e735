"""The code that calls the parts in turn, and the entry points in front of it: for dense arrays, and for views."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.codegen import ir
from tilewright.codegen.llvm.emit import Code, heading_of, module_text
from tilewright.codegen.llvm.entry import Entry
from tilewright.codegen.llvm.values import I1, I32, I64, POINTER, VOID, Value, zero
from tilewright.codegen.lower.checks import Failure
from tilewright.codegen.lower.storage import Memory
from tilewright.codegen.nest import Declare, Hint, Nest, arrays_in, nodes
from tilewright.codegen.parts.compiling import Job, Part, compile_parts, with_external
from tilewright.dsl.conditions import all_of
from tilewright.dsl.dtypes import INT64
from tilewright.dsl.expr import Array
from tilewright.dsl.index import ZERO, Index, Var, ceil_div, fresh_var, maximum, product
from tilewright.dsl.spec import Spec, extents
from tilewright.dsl.stages import Graph
from tilewright.dsl.tensors import Constant
from tilewright.runtime.artifact import Artifact, CpuCode, OpenClCode, Signature
from tilewright.runtime.llvm import compile_ir
from tilewright.runtime.targets import CpuTarget

_STEPS = ("tw_steps", "tw_timed_steps")
_FRONT = "; entry points\n"  # what follows in the text of a whole kernel is all that differs for views


class Generated(NamedTuple):
    code: CpuCode | OpenClCode
    constants: tuple[Constant, ...]
    failures: tuple[Failure, ...]


class _Call(NamedTuple):
    part: Part
    buffers: list[tuple[ir.Buffer, Index]]  # with their positions
    first_failure: int


def _outliving(nest: Nest) -> tuple[Array, ...]:
    hinted = [node.array for node in nodes(nest) if isinstance(node, Hint)]
    own = {node.array for node in nodes(nest) if isinstance(node, Declare)}
    return tuple(array for array in dict.fromkeys([*arrays_in(nest), *hinted]) if array not in own)


def link_parts(
    graph: Graph, signature: Signature, nests: Sequence[tuple[str, Nest]], target: CpuTarget, compiler: str | None
) -> Generated:
    """`nests` come with the names of their stages. `compiler` is as for `compile_parts`."""
    required = all_of(cond for cond, _ in signature.requirements)
    jobs = [Job(name, nest, _outliving(nest), signature.sizes, required, target) for name, nest in nests]
    parts, memory = compile_parts(jobs, graph, compiler), Memory(graph, target.can)
    calls, used = _calls(jobs, parts, memory)
    distinct = {part.symbol: part for part in parts}
    clock = len(signature.inputs) + len(signature.outputs) + len(memory.constants)
    steps, front = _steps(calls, signature.sizes, used, clock, target), _front(signature, target, None)
    text = _with_front(module_text(target, *[part.code for part in distinct.values()], steps), front)
    objects = {symbol: part.object_code for symbol, part in distinct.items()}
    objects[_STEPS[0]] = compile_ir(with_external(module_text(target, steps, _declared(distinct)), _STEPS), target)
    shared = used + _largest([part.shared_scratch for part in parts])
    worker = _largest([part.worker_scratch for part in parts])
    code = CpuCode(target, False, _compile_front(front, target), shared, worker, text, objects)
    return Generated(code, tuple(memory.constants), tuple(x for part in distinct.values() for x in part.failures))


def with_copied_views(artifact: Artifact) -> Artifact:
    """The code for views of a linked kernel. Copying them costs little beside so many stages, and needs no compile."""
    code, signature = artifact.code, artifact.signature
    assert isinstance(code, CpuCode) and isinstance(code.llvm_ir, str)
    shared = code.shared_scratch + sum(map(_room_for, signature.inputs + signature.outputs), ZERO)
    front = _front(signature, code.target, len(artifact.constants))
    text, compiled = _with_front(code.llvm_ir.rpartition(_FRONT)[0], front), _compile_front(front, code.target)
    return replace(
        artifact, code=replace(code, strided=True, object_code=compiled, shared_scratch=shared, llvm_ir=text)
    )


def _calls(jobs: Sequence[Job], parts: Sequence[Part], memory: Memory) -> tuple[list[_Call], Index]:
    """And the bytes of scratch memory that hold the arrays between the parts."""
    last_use, buffers = {array: position for position, job in enumerate(jobs) for array in job.arrays}, []
    for position, job in enumerate(jobs):
        buffers.append([memory[array].buffer for array in job.arrays])
        memory.end_step({array for array, last in last_use.items() if last > position})
    settled, slots = memory.finish()
    counts = {part.symbol: len(part.failures) for part in parts}
    firsts = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))
    calls = [
        _Call(part, [(each, settled.get(each.position, each.position)) for each in own], firsts[part.symbol])
        for part, own in zip(parts, buffers, strict=True)
    ]
    return calls, sum(slots, ZERO)


def _largest(sizes: Sequence[Index]) -> Index:
    """In pairs, so that a symbolic maximum of many stays shallow."""
    distinct = list(dict.fromkeys(sizes))
    half = len(distinct) // 2
    return maximum(_largest(distinct[:half]), _largest(distinct[half:])) if half else distinct[0]


def _declared(symbols: Iterable[str]) -> Code:
    return Code((), tuple(f"declare i32 @{symbol}(ptr)" for symbol in symbols))


def _with_front(text: str, front: Code) -> str:
    missing = [each for each in front.declarations if each not in text]
    return text + _FRONT + "\n\n".join([*front.definitions, *missing]) + "\n"


def _compile_front(front: Code, target: CpuTarget) -> bytes:
    return compile_ir(module_text(target, front, _declared(_STEPS)), target)


def _entry(target: CpuTarget, declarations: dict[str, None], sizes: Sequence[Var]) -> Entry:
    return Entry(target, declarations, [(var, ir.Temp(var.name, -1, INT64, 1)) for var in sizes])


def _steps(calls: Sequence[_Call], sizes: Sequence[Var], used: Index, clock: int, target: CpuTarget) -> Code:
    """Each part has the scratch memory beyond `used` to itself. The first that fails ends the call."""
    definitions, declarations = [], dict[str, None]()
    for timed, symbol in enumerate(_STEPS):
        entry = _entry(target, declarations, sizes)
        buffers = entry.on_stack([zero(POINTER)] * max(len(call.buffers) for call in calls))
        frame = entry.inner_frame({"buffers": buffers, "scratch": entry.in_scratch(used)})
        for number, (part, own, first_failure) in enumerate(calls):
            for position, (buffer, place) in enumerate(own):
                entry.do(f"store {entry.start_of(buffer, place)}, {entry.place(buffers, position)}")
            if timed:
                entry.read_clock(clock, number)
            result = entry.make(I32, f"call i32 @{part.symbol}({frame})")
            if part.failures:
                entry.do(f"br {entry.make(I1, f'icmp ne {result}, 0')}, label %failed.{number}, label %passed.{number}")
                entry.start(f"%failed.{number}")
                entry.report_value(Value(I1, "true"), entry.bad_value_in(frame))
                entry.do(f"ret {entry.make(I32, f'add {result}, {first_failure}')}")
                entry.start(f"%passed.{number}")
        if timed:
            entry.read_clock(clock, len(calls))
        # It runs once in a call, so it is not worth optimising.
        definitions.append(entry.finish(f"internal i32 @{symbol}(ptr %frame) noinline optnone", Value(I32, "0")))
    return Code(tuple(definitions), tuple(declarations))


def _room_for(spec: Spec) -> Index:
    """Bytes for a dense copy. With one axis or none, every view that a kernel is given is dense."""
    return ceil_div(product(extents(spec)) * spec.dtype.itemsize, 64) * 64 if spec.ndim > 1 else ZERO


def _front(signature: Signature, target: CpuTarget, constants: int | None) -> Code:
    """Given the number of `constants`, the entry points take views, which they copy to the start of scratch memory."""
    definitions, declarations = [], dict[str, None]()
    for timed, symbol in enumerate(_STEPS):
        entry = _entry(target, declarations, signature.sizes)
        if constants is None:
            result = entry.make(I32, f"call i32 @{symbol}(ptr %frame)")
        else:
            result = _call_on_copies(entry, symbol, signature, constants + timed)
        definitions.append(entry.finish(heading_of(bool(timed)), result))
    return Code(tuple(definitions), tuple(declarations))


def _call_on_copies(entry: Entry, symbol: str, signature: Signature, further: int) -> Value:
    """`further` buffers follow the inputs and outputs."""
    specs = signature.inputs + signature.outputs
    *starts, end = itertools.accumulate(map(_room_for, specs), initial=ZERO)
    firsts = list(itertools.accumulate((spec.ndim for spec in specs), initial=0))
    views = [position for position, spec in enumerate(specs) if _room_for(spec) is not ZERO]
    buffers = [entry.in_scratch(starts[n]) if n in views else entry.buffer(n) for n in range(len(specs) + further)]

    def copy(positions: Sequence[int], inward: bool) -> None:
        for n in positions:
            _copy_rows(entry, specs[n], entry.buffer(n), firsts[n], buffers[n], inward)

    copy([n for n in views if n < len(signature.inputs)], True)
    frame = entry.inner_frame({"buffers": entry.on_stack(buffers), "scratch": entry.in_scratch(end)})
    result = entry.make(I32, f"call i32 @{symbol}({frame})")
    copy([n for n in views if n >= len(signature.inputs)], False)
    entry.report_value(entry.make(I1, f"icmp ne {result}, 0"), entry.bad_value_in(frame))
    return result


def _copy_rows(entry: Entry, spec: Spec, view: Value, first_stride: int, dense: Value, inward: bool) -> None:
    *outer, length = extents(spec)
    row, size, offset = fresh_var("row"), spec.dtype.itemsize, ZERO
    for axis, extent in enumerate(outer):
        stride = fresh_var("stride")
        entry.define(stride, entry.element(entry.frame["strides"], first_stride + axis, "i64"))
        offset += row.index // product(outer[axis + 1 :]) % extent * stride.index
    count, before = entry.evaluate(product(outer)), entry.block
    body, end, following = entry.fresh("row"), entry.fresh("copied"), entry.fresh("next")
    entry.do(f"br {entry.make(I1, f'icmp sgt {count}, 0')}, label {body}, label {end}")
    entry.start(body)
    with ir.scope(entry.values):
        counter = entry.define(row, entry.make(I64, f"phi i64 [0, {before}], [{following}, {body}]"))
        outside = entry.make(POINTER, f"getelementptr i8, {view}, {entry.evaluate(offset * size)}")
        inside = entry.make(POINTER, f"getelementptr i8, {dense}, {entry.evaluate(row.index * length * size)}")
        ends = (inside, outside) if inward else (outside, inside)
        entry.call(VOID, "llvm.memcpy.p0.p0.i64", *ends, entry.evaluate(length * size), zero(I1))
    entry.do(f"{following} = add {counter}, 1")
    entry.do(f"br {entry.make(I1, f'icmp slt i64 {following}, {count.name}')}, label {body}, label {end}")
    entry.start(end)
