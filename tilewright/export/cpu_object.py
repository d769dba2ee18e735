"""One object file that holds a CPU kernel, its constants, its C functions and a weak copy of the thread pool."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from tilewright.dsl.errors import Error
from tilewright.dsl.index import ZERO, maximum
from tilewright.dsl.spec import extents
from tilewright.export.arithmetic import Arithmetic
from tilewright.export.cpu_check import cpu_check_ir
from tilewright.export.interface import UNKNOWN_STATUS, Interface, Status
from tilewright.runtime.artifact import ENTRY_POINT, TIMED_ENTRY_POINT, Artifact, CpuCode, Variant
from tilewright.runtime.cpus import platform_of
from tilewright.runtime.files import fill_template
from tilewright.runtime.llvm import compile_module, parsed
from tilewright.runtime.support import MAX_THREADS, shared_ir

_HERE = Path(__file__).parent


def _code_of(artifact: Artifact) -> CpuCode:
    assert isinstance(artifact.code, CpuCode)
    return artifact.code


def _bytes(data: bytes) -> str:
    return f'[{len(data)} x i8] c"' + ("\\" + data.hex("\\") if data else "") + '"'


def _array(element: str, items: Sequence[str]) -> str:
    return f"[{len(items)} x {element}] [{', '.join(f'{element} {item}' for item in items)}]"


def _function(heading: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return f"define {heading}({', '.join(parameters)}) #0 {{\n" + "\n".join(body) + "\n}\n"


def _stored(base: str, values: Sequence[str]) -> list[str]:
    """Lines that store typed values of 8 bytes in a row, from the pointer `base`."""
    return [
        line
        for n, value in enumerate(values)
        for line in (f"{base}.{n} = getelementptr i64, ptr {base}, i64 {n}", f"store {value}, ptr {base}.{n}")
    ]


def _on_stack(name: str, values: Sequence[str]) -> list[str]:
    return [f"{name} = alloca [{len(values)} x i64]", *_stored(name, values)]


def _tables(interface: Interface, codes: dict[str, Artifact | None]) -> str:
    firsts = itertools.accumulate((tensor.spec.ndim for tensor in interface.tensors), initial=0)
    tensors = [
        f"{{ i64 {tensor.spec.ndim}, i64 {tensor.spec.dtype.itemsize}, i64 {first} }}"
        for tensor, first in zip(interface.tensors, firsts, strict=False)
    ]
    lines = [f"@export.tensors = private constant {_array('%tensor', tensors)}"]
    constants: dict[bytes, str] = {}  # the two codes mostly have the same
    for kind, artifact in codes.items():
        if artifact is None:
            lines.append(f"@export.{kind}.code = private constant %code zeroinitializer")
            continue
        names = [
            constants.setdefault(data.tobytes(), f"@export.constant{len(constants)}") for data in artifact.constants
        ]
        fields = f"ptr @export.{kind}, ptr @export.{kind}.constants, i64 {len(names)}, ptr @export.{kind}.statuses"
        statuses = [str(status) for status in interface.statuses(artifact)]
        lines += [
            f"declare i32 @export.{kind}(ptr)",
            f"@export.{kind}.statuses = private constant {_array('i32', statuses)}",
            f"@export.{kind}.constants = private constant {_array('ptr', names)}",
            f"@export.{kind}.code = private constant %code {{ {fields} }}",
        ]
    lines += [f"{name} = private constant {_bytes(data)}, align 64" for data, name in constants.items()]
    return "\n".join(lines) + "\n"


def _measure(interface: Interface, variant: Variant) -> str:
    """`@export.measure(sizes, measures)` fills in a %measures of entry.ll, and returns a status."""
    body = ["%overflow = alloca i1", "store i1 false, ptr %overflow"]
    sizes = [(var, f"%size{n}") for n, var in enumerate(variant.dense.signature.sizes)]
    for n, (_, name) in enumerate(sizes):
        body += [f"{name}.at = getelementptr i64, ptr %sizes, i64 {n}", f"{name} = load i64, ptr {name}.at"]

    def emit(operation: str, operands: tuple[str, ...]) -> str:
        name = f"%step{len(body)}"
        body.append(f"{name} = call i64 @size.{operation}(ptr %overflow, {', '.join(f'i64 {o}' for o in operands)})")
        return name

    arithmetic = Arithmetic(sizes, emit)
    status = arithmetic.status(interface)
    values = [arithmetic.value(extent) for tensor in interface.tensors for extent in extents(tensor.spec)]
    values += arithmetic.tensor_bytes(interface)
    for code in _code_of(variant.dense), _code_of(variant.strided or variant.dense):
        values += [arithmetic.value(maximum(size, ZERO)) for size in (code.shared_scratch, code.worker_scratch)]
    body += _stored("%measures", [f"i64 {value}" for value in values])
    body += [
        "%overflowed = load i1, ptr %overflow",
        f"%narrow = trunc i64 {status} to i32",
        f"%status = select i1 %overflowed, i32 {Status.BAD_SIZE:d}, i32 %narrow",
        "ret i32 %status",
    ]
    return _function("internal i32 @export.measure", ["ptr %sizes", "ptr %measures"], body)


def _unite(interface: Interface, variant: Variant) -> str:
    """`@export.unite(spans, strides, strided)` lets an output be the input that it updates, if their strides agree."""
    firsts = [*itertools.accumulate((tensor.spec.ndim for tensor in interface.tensors), initial=0)]
    body = ["%dense = xor i1 %strided, true"]
    for kind, artifact in zip(("dense", "strided"), variant, strict=True):
        for source, result, _ in artifact.in_place if artifact else ():
            allowed = f"%{kind}"
            for axis in range(interface.tensors[result].spec.ndim):
                name = f"%{kind}.{result}.{axis}"
                for side, position in (("read", source), ("written", result)):
                    body.append(f"{name}.{side}.at = getelementptr i64, ptr %strides, i64 {firsts[position] + axis}")
                    body.append(f"{name}.{side} = load i64, ptr {name}.{side}.at")
                body.append(f"{name}.same = icmp eq i64 {name}.read, {name}.written")
                body.append(f"{name} = and i1 {allowed}, {name}.same")
                allowed = name
            body.append(f"call void @frame.unite(ptr %spans, i64 {source}, i64 {result}, i1 {allowed})")
    return _function("internal void @export.unite", ["ptr %spans", "ptr %strides", "i1 %strided"], [*body, "ret void"])


def _c_functions(interface: Interface) -> str:
    name, count = interface.name, len(interface.tensors)
    sizes = [f"i64 %size{n}" for n in range(len(interface.sizes))]

    def forwarding(suffix: str, parameters: list[str], call: str, arrays: Sequence[str] = ()) -> str:
        body = [*_on_stack("%sizes", sizes), *_on_stack("%arrays", arrays), f"%status = call i32 {call}"]
        return _function(f"i32 @{name}{suffix}", parameters, [*body, "ret i32 %status"])

    data = [f"ptr %data{n}" for n in range(count)]
    dense = [item for pointer in data for item in (pointer, "ptr null")]
    views = [item for n, pointer in enumerate(data) for item in (pointer, f"ptr %strides{n}")]
    outputs = range(count - len(interface.outputs), count)
    shapes = [
        *_on_stack("%sizes", sizes),
        "%measures = alloca %measures",
        "%status = call i32 @export.measure(ptr %sizes, ptr %measures)",
        "switch i32 %status, label %return [i32 0, label %copy]",
        "copy:",
        *(f"call void @export.copy_shape(ptr %shape{n}, i64 {n}, ptr %measures)" for n in outputs),
        "br label %return",
        "return:",
        "ret i32 %status",
    ]
    run = "@export.run(ptr %arrays, ptr %sizes, ptr {})"
    return (
        forwarding("", [*data, *sizes], run.format("null"), dense)
        + forwarding("_strided", [*views, *sizes, "ptr %context"], run.format("%context"), views)
        + forwarding(
            "_scratch_bytes",
            ["ptr %bytes", "i64 %workers", *sizes],
            "@export.scratch_bytes(ptr %bytes, i64 %workers, ptr %sizes)",
        )
        + _function(f"i32 @{name}_output_shapes", [*(f"ptr %shape{n}" for n in outputs), *sizes], shapes)
    )


def _error_function(interface: Interface) -> str:
    meanings = {str(code): text for code, text in interface.meanings.items()}
    cases = " ".join(f"i32 {code}, label %status.{code}" for code in meanings)
    texts, body = "", [f"switch i32 %status, label %status.other [{cases}]"]
    for code, text in (meanings | {"other": UNKNOWN_STATUS}).items():
        texts += f"@export.status.{code} = private constant {_bytes(text.encode(errors='replace') + bytes(1))}\n"
        body += [f"status.{code}:", f"ret ptr @export.status.{code}"]
    return texts + _function(f"ptr @{interface.name}_error", ["i32 %status"], body)


def _renamed_entry(artifact: Artifact, name: str) -> bytes:
    with parsed(_code_of(artifact).llvm_ir) as module:
        module.get_function(ENTRY_POINT).name = name
        for function in module.functions:
            if function.name == TIMED_ENTRY_POINT:
                function.linkage = "internal"  # and unused, so it is dropped
        return bytes(module.as_bitcode())


def cpu_object(interface: Interface, variant: Variant) -> bytes:
    target = _code_of(variant.dense).target
    if "linux" not in target.triple:
        raise Error(f"export is for Linux and Android, not {platform_of(target.triple)}; build with a named --target")
    codes = {"dense": variant.dense, "strided": variant.strided}
    present = {f"export.{kind}": artifact for kind, artifact in codes.items() if artifact}
    entry = fill_template(
        _HERE / "entry.ll",
        inputs=len(interface.tensors) - len(interface.outputs),
        arrays=len(interface.tensors),
        axes=sum(tensor.spec.ndim for tensor in interface.tensors),
        buffers=len(interface.tensors) + max(len(artifact.constants) for artifact in present.values()),
        max_threads=MAX_THREADS,
        **{status.name: status.value for status in Status},
    )
    text = "".join(
        [
            shared_ir(target),
            fill_template(_HERE / "arithmetic.ll"),
            entry,
            cpu_check_ir(target),
            _tables(interface, codes),
            _measure(interface, variant),
            _unite(interface, variant),
            _c_functions(interface),
            _error_function(interface),
        ]
    )
    with parsed(text, *(_renamed_entry(artifact, name) for name, artifact in present.items())) as module:
        for name in present:
            module.get_function(name).linkage = "internal"
        object_code: bytes = compile_module(module, target)
    return object_code
