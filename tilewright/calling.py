"""Calling an op directly with arrays: compiled on first use, or evaluated by NumPy."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.compiler import as_precision, check_options, compile_found
from tilewright.declare import Op, definition_of
from tilewright.dsl.errors import Error, user_line
from tilewright.dsl.fingerprint import contents
from tilewright.dsl.handles import Tensor
from tilewright.dsl.spec import Spec
from tilewright.dsl.tensors import Program
from tilewright.dsl.trace import trace
from tilewright.runtime.arguments import as_host_array, is_device_array
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup

_KEPT_KERNELS = 256
_kernels: OrderedDict[tuple[Any, ...], Kernel] = OrderedDict()
_changing = threading.Lock()


def _traced(op: Op, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Program, list[Any]]:
    """The op as it is now, closures included, and the arrays for its inputs."""
    definition = definition_of(op)
    tensors, attributes = definition.bind(args, keywords)
    for name, given in tensors.items():
        if isinstance(given, Spec):
            raise Error(f"{definition.name}: {name} is a tw.spec, with no data: pass it to tw.compile", user_line())
        if not (
            given is None or type(given) in (bool, int, float) or isinstance(given, Tensor) or is_device_array(given)
        ):
            tensors[name] = as_host_array(given, name)
    program = trace(definition, list(tensors.values()), attributes)
    return program, [tensors[array.name] for array in program.inputs]


def call(op: Op, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    attributes = dict(keywords)
    out, sizes, schedule, named = (attributes.pop(key, None) for key in ("out", "sizes", "schedule", "target"))
    precision = as_precision(attributes.pop("precision", None))
    check_options(attributes.pop("options", None))
    program, arrays = _traced(op, args, attributes)
    target = resolve_target(named or ("opencl" if any(map(is_device_array, arrays)) else "cpu"))
    found = lookup.find(program, target, precision, schedule)
    key = contents(program), target, precision, tuple(found.directives.items())
    with _changing:
        kernel = _kernels.get(key)
    kernel = kernel or compile_found(program, target, found, precision)
    with _changing:
        _kernels[key] = kernel
        _kernels.move_to_end(key)
        if len(_kernels) > _KEPT_KERNELS:
            _kernels.popitem(last=False)
    return kernel(*arrays, out=out, sizes=sizes)


def call_reference(op: Op, args: Sequence[Any], keywords: Mapping[str, Any], sizes: Any) -> Any:
    from tilewright.dsl.reference import evaluate

    program, arrays = _traced(op, args, keywords)
    results = evaluate(program, [x.get() if is_device_array(x) else x for x in arrays], sizes or {})
    return results if program.returns_tuple else results[0]
