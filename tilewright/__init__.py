"""Tilewright: declare an operator once, as index expressions, and get fast CPU and OpenCL kernels.

Names are imported on first use, so that loading a saved kernel never pays for the compiler.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.compiling import compile
    from tilewright.declare import Op, op
    from tilewright.describe import infer, validate
    from tilewright.dsl.errors import Error
    from tilewright.dsl.functions import (
        abs,
        arctan2,
        bitcast,
        ceil,
        checked,
        clip,
        cos,
        erf,
        erfc,
        exp,
        expm1,
        floor,
        log,
        log1p,
        maximum,
        minimum,
        rint,
        rsqrt,
        sin,
        sqrt,
        tanh,
        where,
    )
    from tilewright.dsl.handles import Tensor, const, einsum
    from tilewright.dsl.language import compute, require, scatter, size
    from tilewright.dsl.reductions import argmax, argmin, max, min, prod, reduce, sum
    from tilewright.dsl.scans import scan
    from tilewright.dsl.spec import Spec, spec
    from tilewright.gradients import grad
    from tilewright.interop.onnx import from_onnx
    from tilewright.interop.torch import to_torch
    from tilewright.runtime.kernel import Kernel
    from tilewright.runtime.kernel_file import load
    from tilewright.runtime.opencl.arrays import to_device
    from tilewright.schedules.builder import Schedule
    from tilewright.tuning.api import tune

__version__ = "0.1.0"

_HOMES = {
    "dsl.errors": "Error",
    "dsl.spec": "Spec spec",
    "dsl.handles": "Tensor const einsum",
    "dsl.language": "compute scatter require size",
    "dsl.reductions": "sum prod max min argmax argmin reduce",
    "dsl.scans": "scan",
    "dsl.functions": "where maximum minimum clip abs floor ceil rint sqrt rsqrt exp expm1 log log1p tanh erf erfc "
    "sin cos arctan2 bitcast checked",
    "declare": "Op op",
    "describe": "infer validate",
    "compiling": "compile",
    "gradients": "grad",
    "runtime.kernel": "Kernel",
    "runtime.kernel_file": "load",
    "runtime.opencl.arrays": "to_device",
    "schedules.builder": "Schedule",
    "tuning.api": "tune",
    "interop.torch": "to_torch",
    "interop.onnx": "from_onnx",
}
_MODULES = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [
    "Error", "Kernel", "Op", "Schedule", "Spec", "Tensor", "abs", "arctan2", "argmax", "argmin", "bitcast", "ceil",
    "checked", "clip", "compile", "compute", "const", "cos", "einsum", "erf", "erfc", "exp", "expm1", "floor",
    "from_onnx", "grad", "infer", "load", "log", "log1p", "max", "maximum", "min", "minimum", "op", "prod", "reduce",
    "require", "rint", "rsqrt", "scan", "scatter", "sin", "size", "spec", "sqrt", "sum", "tanh", "to_device",
    "to_torch", "tune", "validate", "where",
]  # fmt: skip


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "ops":
            return importlib.import_module("tilewright.ops")
        if name not in _MODULES:
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"tilewright.{_MODULES[name]}"), name)
        return globals()[name]
