"""The C header of an exported kernel."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from tilewright.dsl.index import Var, substitute_index
from tilewright.dsl.spec import extents, quantisation_of
from tilewright.export.interface import FIRST_OWN_STATUS, MEANINGS, Interface, Tensor, c_type, shape_parameter
from tilewright.export.names import comment
from tilewright.runtime.artifact import CpuCode
from tilewright.runtime.cpus import platform_of
from tilewright.runtime.files import fill_template

_HERE = Path(__file__).parent


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(f" * {comment(line)}".rstrip() for line in lines)


def _pointer(tensor: Tensor) -> str:
    return f"{'' if tensor.written else 'const '}{c_type(tensor.spec.dtype)} *{tensor.data}"


def _describe(interface: Interface) -> str:
    signature = interface.artifact.signature
    renamed = {var: Var(name, 0).index for var, name in zip(signature.sizes, interface.sizes, strict=True)}
    width = max(len(tensor.data) for tensor in interface.tensors)
    lines = []
    for tensor in interface.tensors:
        shape = ", ".join(str(substitute_index(extent, renamed)) for extent in extents(tensor.spec))
        notes = [f"{key} {value}" for key, value in vars(quantisation_of(tensor.spec)).items() if value is not None]
        notes += [f"called {tensor.name!r} in the op"] * (tensor.name != tensor.data)
        role = "output" if tensor.written else "input "
        lines.append(", ".join([f"  {tensor.data:{width}}  {role}  {tensor.spec.dtype}[{shape}]", *notes]))
    for source, result, _ in interface.artifact.in_place:
        first, second = interface.tensors[source].data, interface.tensors[result].data
        lines.append(f"  {second} may be the very same array as {first}, which is then updated in place")
    for var, name in zip(signature.sizes, interface.sizes, strict=True):
        lines += [f"  {name} is the size {var.name!r}"] * (name != var.name)
    if signature.attributes:
        lines += ["", "Compiled with:", *(f"  {key} = {value!r}" for key, value in signature.attributes.items())]
    if interface.own_meanings:
        lines += ["", "Besides the TILEWRIGHT_ statuses, it can return:"]
        lines += [f"  {code}  {text}" for code, text in enumerate(interface.own_meanings, FIRST_OWN_STATUS)]
    return _lines(lines)


def header(interface: Interface) -> str:
    code = interface.artifact.code
    sizes = [f"int64_t {name}" for name in interface.sizes]
    shapes = [shape_parameter(out.shape, out) for out in interface.outputs]
    if isinstance(code, CpuCode):
        views = [f"{_pointer(tensor)}, const int64_t *{tensor.strides}" for tensor in interface.tensors]
        made_for = (
            f"{platform_of(code.target.triple)}, target {code.target.name} ({' '.join(sorted(code.target.features))})"
        )
        includes = ""
        functions = fill_template(
            _HERE / "cpu.h.in",
            name=interface.name,
            description=_describe(interface),
            parameters=", ".join([*map(_pointer, interface.tensors), *sizes]),
            view_parameters=", ".join([*views, *sizes]),
            scratch_parameters=", ".join(["size_t *bytes", "int64_t workers", *sizes]),
        )
    else:
        made_for = f"OpenCL, scheduled for {code.target.device}"
        includes = (_HERE / "opencl_includes.h.in").read_text("utf-8")
        functions = fill_template(
            _HERE / "opencl.h.in",
            name=interface.name,
            description=_describe(interface),
            parameters=", ".join([*(f"cl_mem {tensor.data}" for tensor in interface.tensors), *sizes]),
        )
    return fill_template(
        _HERE / "header.h.in",
        name=interface.name,
        title=_lines([f"The op {interface.artifact.signature.name!r}, exported by Tilewright. Do not edit.", made_for]),
        includes=includes,
        statuses=",\n".join(f"    /* {text} */\n    TILEWRIGHT_{s.name} = {s.value}" for s, text in MEANINGS.items()),
        functions=functions,
        shape_parameters=", ".join([*shapes, *sizes]),
    )
