"""`tw.compile`: trace an op, and hand its program to the compiler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.compiler import as_precision, as_typical, check_options, compile_found
from tilewright.declare import Op, program_of
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup


def compile(
    op: Op,
    /,
    *tensors: Any,
    target: str = "cpu",
    schedule: lookup.ScheduleArgument = None,
    precision: str | None = None,
    sizes: Mapping[str, int] | None = None,
    options: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> Kernel:
    """Build a kernel for `op`. Each tensor is a `tw.spec`, an example array, a `tw.const`, or None if optional.

    `schedule` is a file or a `tw.Schedule`. `precision="tf32"` lets float32 products use a GPU's tensor cores, and
    `precision="fast"` allows algebraic rewrites such as Winograd's.
    `sizes` gives typical values of symbolic sizes, for speed alone: the kernel still takes any.
    """
    check_options(options)
    program = program_of(op, *tensors, **attributes)
    resolved, mode, typical = resolve_target(target), as_precision(precision), as_typical(program.sizes, sizes)
    return compile_found(program, resolved, lookup.find(program, resolved, mode, schedule), mode, typical)
