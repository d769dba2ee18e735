"""What the hardware can do at best, measured: its rate of multiply-adds, and of copying."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.runtime.cpus import host_cpu
from tilewright.runtime.llvm import compile_ir, load_object
from tilewright.runtime.support import thread_count
from tilewright.runtime.targets import CpuTarget, OpenClTarget, Target

_CHAINS = 12  # independent sums: enough to hide the latency of two FMA units, and few enough for 16 registers
_SAMPLE_SECONDS = 0.008
_SAMPLES = 5

_OPENCL = f"""
__kernel void multiply_add(__global float4 *data, int rounds) {{
    float4 factor = data[0], sums[{_CHAINS}], total = 0;
    for (int n = 0; n < {_CHAINS}; n++) sums[n] = (float4)(n, get_global_id(0), n + 1, n + 2);
    for (int round = 0; round < rounds; round++) {{
        #pragma unroll
        for (int n = 0; n < {_CHAINS}; n++) sums[n] = sums[n] * factor + factor;
    }}
    for (int n = 0; n < {_CHAINS}; n++) total += sums[n];
    data[1 + get_global_id(0)] = total;
}}
__kernel void copy(__global float4 *data) {{ data[get_global_size(0) + get_global_id(0)] = data[get_global_id(0)]; }}
"""


def describe_hardware(target: Target) -> str:
    """What would run code for `target` in this process. Times are comparable where this is the same."""
    if isinstance(target, OpenClTarget):
        return f"{target.device}, driver {target.driver}"
    model, threads = host_cpu().cpu, thread_count()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            model = found[1]
    return f"{model}, {threads} thread{'s' * (threads > 1)}"


def _loops(target: CpuTarget) -> str:
    """Both take (data, bytes, rounds)."""
    vector, suffix = f"<{target.vector_bytes // 4} x float>", f"v{target.vector_bytes // 4}f32"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(_CHAINS))

    rounds = "%round = phi i64 [0, %entry], [%next, %repeat]"
    again = "%next = add i64 %round, 1\n%more = icmp ult i64 %next, %rounds\nbr i1 %more, label %loop, label %done"
    return f"""
define void @multiply_add(ptr %data, i64 %bytes, i64 %rounds) {{
entry: %factor = load {vector}, ptr %data, align 4
  {each(f"%start# = load volatile {vector}, ptr %data, align 4")}
  br label %loop
loop: {rounds}
  {each(f"%sum# = phi {vector} [%start#, %entry], [%new#, %repeat]")}
  {each(f"%new# = call {vector} @llvm.fmuladd.{suffix}({vector} %sum#, {vector} %factor, {vector} %factor)")}
  br label %repeat
repeat: {again}
done: {each(f"store volatile {vector} %new#, ptr %data, align 4")}
  ret void
}}
define void @copy(ptr %data, i64 %bytes, i64 %rounds) {{
entry: %half = lshr i64 %bytes, 1
  br label %loop
loop: {rounds}
  br label %step
step: %at = phi i64 [0, %loop], [%after, %step]
  %from = getelementptr i8, ptr %data, i64 %at
  %to = getelementptr i8, ptr %from, i64 %half
  %line = load volatile <16 x float>, ptr %from, align 4
  store volatile <16 x float> %line, ptr %to, align 4
  %after = add i64 %at, 64
  %inside = icmp ult i64 %after, %half
  br i1 %inside, label %step, label %repeat
repeat: {again}
done: ret void
}}
"""


@functools.cache
def _library(target: CpuTarget) -> Any:
    return load_object(compile_ir(_loops(target), target), ["multiply_add", "copy"])


def _rounds_per_second(run: Callable[[int], float]) -> float:
    """`run(rounds)` gives the seconds that they took."""
    rounds = 1
    run(rounds)
    while (seconds := run(rounds)) < _SAMPLE_SECONDS / 4:
        rounds *= 4
    rounds = max(rounds, int(rounds * _SAMPLE_SECONDS / seconds))
    return rounds / min(run(rounds) for _ in range(_SAMPLES))


def _cpu_rate(target: CpuTarget, loop: str, threads: int, size: int) -> float:
    """Rounds in a second, with each of `threads` running them on `size` bytes of its own."""
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(_library(target)[loop])
    buffers = [np.full(size // 4 + 16, 0.0, np.float32) for _ in range(threads)]
    ready = threading.Barrier(threads)

    def span(address: int, rounds: int) -> tuple[float, float]:
        ready.wait()
        start = time.perf_counter()
        function(address + -address % 64, size, rounds)
        return start, time.perf_counter()

    def run(rounds: int) -> float:
        spans = list(pool.map(span, [buffer.ctypes.data for buffer in buffers], [rounds] * threads))
        return max(end for _, end in spans) - min(start for start, _ in spans)

    with ThreadPoolExecutor(threads) as pool:
        return _rounds_per_second(run)


def _opencl_rate(target: OpenClTarget, name: str, items: int) -> float:
    import pyopencl as cl

    from tilewright.runtime.opencl.devices import device_for
    from tilewright.runtime.opencl.programs import build_program

    device = device_for(target)
    context = cl.Context([device])
    queue, kernel = cl.CommandQueue(context), cl.Kernel(build_program(context, device, _OPENCL), name)
    data = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(8 * items, np.float32))

    def run(rounds: int) -> float:
        start = time.perf_counter()
        for arguments in [()] * rounds if name == "copy" else [(np.int32(rounds),)]:
            kernel(queue, (items,), None, data, *arguments)
        queue.finish()
        return time.perf_counter() - start

    return _rounds_per_second(run)


def fma_rate(target: Target, threads: int) -> float:
    """float32 operations in a second, a multiply-add being two."""
    if isinstance(target, OpenClTarget):
        items = target.compute_units * (2048 if target.is_gpu else 64)
        return _opencl_rate(target, "multiply_add", items) * items * _CHAINS * 8
    return _cpu_rate(target, "multiply_add", threads, 64) * threads * _CHAINS * target.vector_bytes / 2


def copy_rate(target: Target, threads: int, footprint: int) -> float:
    """Bytes read plus bytes written in a second, by a copy that touches about `footprint` bytes over and over."""
    footprint = min(footprint, 2**28)
    if isinstance(target, OpenClTarget):
        items = -(-footprint // 8192) * 256 or 256
        return _opencl_rate(target, "copy", items) * items * 32
    size = max(footprint // threads // 128, 32) * 128
    return _cpu_rate(target, "copy", threads, size) * threads * size
