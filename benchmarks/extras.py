"""What a table of throughput leaves out: symbolic sizes, threads, overheads, and how cost grows with size."""

from __future__ import annotations

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tilewright as tw
from benchmarks.cpu import Effort, bound_call
from benchmarks.timing import alternate
from benchmarks.workloads import Call, Row, agrees, call_of, data_of
from tilewright.runtime.artifact import CpuCode
from tilewright.runtime.kernel import artifact_of, prepare
from tilewright.runtime.support import thread_count

_LARGE_CONTRACTION_FLOPS = 1e8
_LOAD_AND_RUN = """
import sys, numpy, tilewright
kernel = tilewright.load(sys.argv[1])
kernel(*[numpy.zeros(spec.shape, spec.dtype) for spec in kernel.inputs])
"""


def _symbolic_kernel(call: Call) -> Any:
    """With batch, height and width given at call time."""
    letters = call.attributes.get("layout", "NC")
    shape = [size if name == "C" else name for name, size in zip(letters, call.inputs[0].shape, strict=True)]
    attributes = {**call.attributes, **({"input_size": ("IH", "IW")} if "input_size" in call.attributes else {})}
    specs = [tw.spec(shape, array.dtype) for array in call.inputs]
    return tw.compile(call.op, *specs, *map(tw.const, call.constants), **attributes)


def _on_threads(call: Call, threads: int) -> Any:
    """A kernel of its own, since one keeps the number of threads that it was loaded with."""
    kernel = tw.Kernel(artifact_of(call.compile()))
    with mock.patch.dict(os.environ, TILEWRIGHT_NUM_THREADS=str(threads)):
        prepare(kernel)
    return kernel


def scratch_bytes(kernel: Any) -> int:
    code = artifact_of(kernel).code
    assert isinstance(code, CpuCode)
    return code.shared_scratch.offset + thread_count() * code.worker_scratch.offset


def _of_row(row: Row, effort: Effort) -> dict[str, Any]:
    data = data_of(row)
    calls = {layout: call_of(row, data, layout) for layout in row.layouts}
    compile_seconds, fixed = [], {}
    for layout, call in calls.items():
        start = time.perf_counter()
        fixed[layout] = bound_call(call.compile(), call, row.out_shape)
        compile_seconds.append(time.perf_counter() - start)
    first = alternate({layout: run for layout, (run, _) in fixed.items()}, 1, effort.seconds)
    layout = min(first, key=first.__getitem__)
    call, (run, want) = calls[layout], fixed[layout]

    kernels = {"symbolic": _symbolic_kernel(call)}
    if row.flops > _LARGE_CONTRACTION_FLOPS:
        kernels.update(one=_on_threads(call, 1), two=_on_threads(call, 2))
    others = {name: bound_call(kernel, call, row.out_shape) for name, kernel in kernels.items()}
    large_row = dataclasses.replace(row, x=(10 * row.x[0], *row.x[1:]))
    large = call_of(large_row, data_of(large_row), layout)
    large_kernel = large.compile()
    runs = {"fixed": run, **{name: each for name, (each, _) in others.items()}}
    runs["tenfold"] = bound_call(large_kernel, large, large_row.out_shape)[0]
    seconds = {name: timing.seconds for name, timing in alternate(runs, *effort).items()}
    for name, (_, got) in others.items():
        if not agrees(got, want):
            raise AssertionError(f"{row.name}: the kernel {name!r} gives other values than the fixed one")
    return {
        "name": row.name,
        "cold_compile_seconds": max(compile_seconds),
        "symbolic_over_fixed": seconds["symbolic"] / seconds["fixed"],
        "two_thread_gain": seconds["one"] / seconds["two"] if "one" in seconds else None,
        "tenfold_time": seconds["tenfold"] / seconds["fixed"],
        "scratch_bytes": scratch_bytes(call.compile()),
        "tenfold_scratch_bytes": scratch_bytes(large_kernel),
    }


def _call_overhead(function: str) -> float:
    @tw.op
    def add(a: Any, b: Any) -> Any:
        return a + b

    a, b, out = (np.ones((8, 8), np.float32) for _ in range(3))
    call = {"kernel": tw.compile(add, a, b), "library op": tw.ops.add, "own op": add}[function]
    call(a, b, out=out)
    names = {"call": call, "a": a, "b": b, "out": out}
    return statistics.median(timeit.repeat("call(a, b, out=out)", number=10_000, repeat=9, globals=names)) / 10_000


def _new_process(row: Row) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.twk")
        call_of(row, data_of(row)).compile().save(path)
        command = [sys.executable, "-c", _LOAD_AND_RUN, str(path)]
        return statistics.median(timeit.repeat(lambda: subprocess.run(command, check=True), number=1, repeat=5))


def lines(rows: Sequence[Row], effort: Effort, results: dict[str, Any]) -> Iterator[str]:
    """The report, as it is measured. The figures also go into `results`."""
    yield "| Row | Cold compile, s | Symbolic / fixed | 2 threads / 1 | 10x batch: time | Scratch, KB | At 10x, KB |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for row in rows:
        found = _of_row(row, effort)
        results.setdefault("rows", []).append(found)
        gain = f"{found['two_thread_gain']:.2f}x" if found["two_thread_gain"] else ""
        yield (
            f"| {row.name} | {found['cold_compile_seconds']:.2f} | {found['symbolic_over_fixed']:.2f}x | {gain} | "
            f"{found['tenfold_time']:.1f}x | {found['scratch_bytes'] >> 10} | {found['tenfold_scratch_bytes'] >> 10} |"
        )
    results.update(call_seconds=_call_overhead("kernel"), new_process_seconds=_new_process(rows[0]))
    yield f"\nA checked call on three 8x8 arrays with out=: {results['call_seconds'] * 1e6:.2f} us"
    results["direct_call_seconds"] = {function: _call_overhead(function) for function in ("library op", "own op")}
    for function, seconds in results["direct_call_seconds"].items():
        yield f"The same as a direct call ({function}): {seconds * 1e6:.2f} us"
    yield f"A new process imports, loads {rows[0].name} and runs it: {results['new_process_seconds']:.2f} s"
