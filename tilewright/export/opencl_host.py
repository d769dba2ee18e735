"""The C file that builds, binds and enqueues an exported OpenCL kernel."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from tilewright.dsl.dtypes import FLOAT16
from tilewright.dsl.spec import extents
from tilewright.export.arithmetic import Arithmetic
from tilewright.export.interface import UNKNOWN_STATUS, Interface, shape_parameter
from tilewright.export.names import string_literal
from tilewright.runtime.artifact import FLAG_BYTES, HOPPER_MACRO, HOPPER_MARK, NARROW_LIMIT, OpenClCode
from tilewright.runtime.files import fill_template

_BYTES_PER_LINE = 24


def _list(items: Iterable[object], spare: str = "0") -> str:
    return ", ".join([*map(str, items), spare])


def _byte_array(name: str, data: bytes) -> str:
    """A list of numbers, since C99 promises only short strings."""
    rows = (data[start : start + _BYTES_PER_LINE] for start in range(0, len(data), _BYTES_PER_LINE))
    return f"static const unsigned char {name}[] = {{\n" + "".join(f"{_list(row, '')}\n" for row in rows) + "0};"


def _tables(interface: Interface, code: OpenClCode) -> str:
    lines, constants, launches = [], [], []
    for n, data in enumerate(interface.artifact.constants):
        lines.append(_byte_array(f"tw_constant{n}", data.tobytes()))
        height, width = data.shape[:2] if n in code.images else (0, 0)
        channel = "CL_HALF_FLOAT" if data.dtype == FLOAT16 else "CL_FLOAT"
        constants.append(f"{{tw_constant{n}, {data.nbytes}, {width}, {height}, {channel}}}")
    narrow = code.narrow_kernels or [launch.kernel for launch in code.launches]
    for n, launch in enumerate(code.launches):
        lines.append(f"static const int tw_buffers{n}[] = {{{_list(launch.buffers)}}};")
        names = f"{{{_list([string_literal(launch.kernel)], string_literal(narrow[n]))}}}"
        fields = names, f"tw_buffers{n}", len(launch.buffers), int(launch.checks)
        launches.append(f"{{{_list(fields, str(launch.group_size))}}}")
    pairs = [f"{{{each.input}, {each.output}, {each.copy}}}" for each in interface.artifact.in_place]
    lines += [
        f"static const tw_in_place tw_pairs[] = {{{_list(pairs, '{-1, -1, -1}')}}};",
        f"static const tw_constant tw_constants[] = {{{_list(constants, '{NULL, 0, 0, 0, 0}')}}};",
        f"static const tw_launch tw_launches[] = {{{_list(launches, '{{NULL, NULL}, NULL, 0, 0, 0}')}}};",
        f"static const int tw_statuses[] = {{{_list(interface.statuses(interface.artifact))}}};",
        _byte_array("tw_source", code.source.encode()),
    ]
    return "\n".join(lines)


def _arithmetic(interface: Interface, lines: list[str]) -> Arithmetic:
    """It adds its statements to `lines`."""

    def emit(operation: str, operands: tuple[str, ...]) -> str:
        name = f"step{len(lines)}"
        lines.append(f"const int64_t {name} = tw_{operation}(&overflow, {', '.join(operands)});")
        return name

    return Arithmetic([(var, f"sizes[{n}]") for n, var in enumerate(interface.artifact.signature.sizes)], emit)


def _is_narrow(interface: Interface, code: OpenClCode) -> str:
    lines: list[str] = []
    tests = [f" && {value} < {NARROW_LIMIT}" for value in map(_arithmetic(interface, lines).value, code.reach)]
    return "\n".join(f"    {line}" for line in [*lines, f"return !overflow{''.join(tests)};"])


def _measure(interface: Interface, code: OpenClCode) -> str:
    lines: list[str] = []
    arithmetic = _arithmetic(interface, lines)
    status = arithmetic.status(interface)
    fields = {
        "output_extents": [arithmetic.value(extent) for out in interface.outputs for extent in extents(out.spec)],
        "array_bytes": arithmetic.tensor_bytes(interface),
        "temporary_bytes": [arithmetic.value(size) for size in code.temporaries],
        "work_items": [arithmetic.value(launch.groups * launch.group_size) for launch in code.launches],
    }
    lines += [
        f"measures->{field}[{n}] = {value};" for field, values in fields.items() for n, value in enumerate(values)
    ]
    lines.append(f"return overflow ? TILEWRIGHT_BAD_SIZE : (int){status};")
    return "\n".join(f"    {line}" for line in lines)


def opencl_host(interface: Interface) -> str:
    code = interface.artifact.code
    assert isinstance(code, OpenClCode)
    # Parameters get names of our own here, so that a user's cannot hide one that the code needs.
    arrays = [f"tw_array{n}" for n in range(len(interface.tensors))]
    sizes = [f"tw_size{n}" for n in range(len(interface.sizes))]
    shapes = [f"tw_shape{n}" for n in range(len(interface.outputs))]
    size_parameters = [f"int64_t {name}" for name in sizes]
    return fill_template(
        Path(__file__).with_name("opencl_host.c.in"),
        name=interface.name,
        inputs=len(arrays) - len(shapes),
        arrays=len(arrays),
        constants=len(interface.artifact.constants),
        temporaries=len(code.temporaries),
        launches=len(code.launches),
        sizes=len(sizes),
        axes=sum(out.spec.ndim for out in interface.outputs),
        checks=int(any(launch.checks for launch in code.launches)),
        flag_bytes=FLAG_BYTES,
        tables=_tables(interface, code),
        measure=_measure(interface, code),
        is_narrow=_is_narrow(interface, code),
        hopper=int(code.needs_hopper),
        hopper_mark=string_literal(HOPPER_MARK),
        hopper_macro=HOPPER_MACRO,
        parameters=", ".join([*(f"cl_mem {name}" for name in arrays), *size_parameters]),
        array_names=", ".join(arrays),
        size_names=_list(sizes),
        shape_parameters=", ".join([*map(shape_parameter, shapes, interface.outputs), *size_parameters]),
        shape_names=", ".join(shapes),
        output_ranks=", ".join(str(out.spec.ndim) for out in interface.outputs),
        meanings="\n".join(f"    case {n}: return {string_literal(text)};" for n, text in interface.meanings.items()),
        unknown=string_literal(UNKNOWN_STATUS),
    )
