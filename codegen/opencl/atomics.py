"""Atomic updates. OpenCL 1.2 has them for integers of 32 bits, and NVIDIA's cards for more."""

from __future__ import annotations

from tilewright.dsl.dtypes import FLOAT32, DType, is_float

_FLOAT_STEPS = {
    "add": "old + term",
    "maximum": "old < term || isnan(term) ? term : old",
    "minimum": "term < old || isnan(term) ? term : old",
}
# What a program must say first if its kernels contain the word.
FLOAT_UPDATES = {
    f"tw_atomic_{op}": f"""void tw_atomic_{op}(volatile __global float *target, float term) {{
    for (;;) {{
        float old = *target;
        uint before = as_uint(old), after = as_uint({step});
        if (after == before || atomic_cmpxchg((volatile __global uint *)target, before, after) == before) return;
    }}
}}"""
    for op, step in _FLOAT_STEPS.items()
}


def atomic_update(op: str, dtype: DType, pointer: str, value: str, has_wide: bool) -> str:
    exchanging = f"tw_atomic_{op}({pointer}, {value});"
    if dtype == FLOAT32 and not (has_wide and op == "add"):
        return exchanging
    if dtype.itemsize == 4 and not is_float(dtype):
        return f"atomic_{op[:3]}({pointer}, {value});"
    kind = "f" if is_float(dtype) else "s" if dtype.kind == "i" and op != "add" else "u"
    held = "f" if dtype == FLOAT32 else "d" if is_float(dtype) else "l"
    operands = f'"l"({pointer}), "{held}"({value})'
    reducing = f'asm volatile("red.global.{op[:3]}.{kind}{8 * dtype.itemsize} [%0], %1;" :: {operands} : "memory");'
    # That instruction flushes float32 denormals, which is below the rounding of a term of this size.
    return f"if (fabs({value}) >= 0x1p-100f) {{ {reducing} }} else {exchanging}" if dtype == FLOAT32 else reducing
