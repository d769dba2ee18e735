"""Checking and timing the tasks, on one thread and on all."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

import tilewright as tw
from benchmarks import report
from benchmarks.cpu import OURS, Effort, time_the_hopeful
from benchmarks.tasks.task import Builder, Task
from benchmarks.workloads import Array, agrees, aligned
from tilewright.dsl.errors import suggest
from tilewright.runtime.support import thread_count

# The modules of this package that list tasks. Each set has a mean of its own.
SETS = ("imaging", "tensor", "quantised")
_COLUMNS = {"Task": -26, "Threads": 7, "Compile, s": 10, "Ours, ms": 9, "Peer, ms": 9, "Fastest peer": -28, "Ratio": 6}
_COLUMNS["Symbolic / fixed"] = 16
_SYMBOLIC = f"{OURS}, symbolic", ""


class Listed(NamedTuple):
    name: str
    set: str
    build: Builder


def listed_tasks() -> Iterator[Listed]:
    for name in SETS:
        try:
            module = importlib.import_module(f"benchmarks.tasks.{name}")
        except ModuleNotFoundError as missing:
            print(f"The {name} tasks need {missing.name}. It comes with: pip install -e '.[bench]'", file=sys.stderr)
            continue
        yield from (Listed(build.__name__, name, build) for build in module.TASKS)


def select(names: Sequence[str]) -> list[Listed]:
    """The tasks and sets with these names; a name that is neither may be the start of some. None means all."""
    tasks = list(listed_tasks())
    chosen = []
    for name in names:
        exact = [task for task in tasks if name in (task.name, task.set)]
        found = exact or [task for task in tasks if task.name.startswith(name)]
        if not found:
            raise tw.Error(f"there is no task {name!r}. {suggest(name, [task.name for task in tasks])}")
        chosen += found
    return [task for task in tasks if task in chosen or not names]


def is_close(got: Any, want: Array, tolerance: float) -> bool:
    """Peers may have a batch axis that the task has not."""
    got, want = np.squeeze(np.asarray(got)), np.squeeze(want)
    if got.dtype.kind == "f":
        return agrees(got, want, tolerance)
    return got.shape == want.shape and bool(np.abs(got.astype(np.int64) - want).max() <= tolerance)


def _compiled(task: Task, symbolic: bool, inputs: Sequence[Array], threads: int) -> tuple[tw.Kernel, Array, float]:
    """The kernel, its result, and the seconds that it took to compile."""
    # A kernel keeps the number of threads that it was loaded with.
    with mock.patch.dict(os.environ, TILEWRIGHT_NUM_THREADS=str(threads)):
        start = time.perf_counter()
        kernel = tw.compile(task.op, *(task.symbolic_tensors if symbolic else task.tensors), **task.attributes)
        seconds = time.perf_counter() - start
        result = kernel(*inputs)
    return kernel, aligned(result[0] if isinstance(result, tuple) else result), seconds  # a gradient gives a tuple


def measure(task: Task, threads: int, effort: Effort) -> dict[str, Any]:
    inputs = [aligned(tensor) for tensor in task.tensors if isinstance(tensor, np.ndarray)]
    kernel, out, compile_seconds = _compiled(task, task.is_symbolic, inputs, threads)
    peers = task.peers() if callable(task.peers) else task.peers
    want = np.array(np.asarray((task.truth or next(iter(peers.values())))()))
    if not is_close(out, want, task.tolerance):
        raise AssertionError("the kernel's result differs from its peer's")
    wrong = [name for name, run in peers.items() if not is_close(run(), want, task.tolerance)]
    runs = {("peer", name): run for name, run in peers.items() if name not in wrong}
    runs[OURS, ""] = functools.partial(kernel, *inputs, out=out)
    if task.letters and not task.is_symbolic:
        symbolic, got, _ = _compiled(task, True, inputs, threads)
        if not is_close(got, want, task.tolerance):
            raise AssertionError("with symbolic sizes, the kernel's result differs from its peer's")
        runs[_SYMBOLIC] = functools.partial(symbolic, *inputs, out=out)
    with threadpool_limits(threads, "blas"):
        final, timings = time_the_hopeful(runs, effort)
    ours, open_sizes = final.pop((OURS, "")).seconds, final.pop(_SYMBOLIC, None)
    fastest = min(final, key=final.__getitem__)
    return {
        "threads": threads,
        "compile_seconds": compile_seconds,
        "seconds": ours,
        "peers": {name: timing.seconds for (side, name), timing in timings.items() if side == "peer"},
        "fastest_peer": fastest[1],
        "ratio": final[fastest].seconds / ours,
        "symbolic_over_fixed": open_sizes and open_sizes.seconds / ours,
        "wrong_peers": wrong,
    }


def _table_line(result: dict[str, Any]) -> str:
    peer = result["fastest_peer"]
    times = (f"{seconds * 1e3:.3f}" for seconds in (result["seconds"], result["peers"][peer]))
    cells = [result["name"], str(result["threads"]), f"{result['compile_seconds']:.1f}", *times, peer]
    ratios = (f"{result[key]:.2f}x" if result[key] else "" for key in ("ratio", "symbolic_over_fixed"))
    return report.line([*cells, *ratios], _COLUMNS)


def compare(tasks: Sequence[Listed], effort: Effort, results: dict[str, Any]) -> None:
    print(report.header(_COLUMNS), flush=True)
    results.update(rows=[], failed=[])
    sets: dict[str, dict[str, float]] = {}
    for name, set_name, build in tasks:
        with report.going_on(name, results["failed"]):
            for threads in sorted({1, thread_count()}):
                result = {"name": name, "set": set_name, **measure(build(threads), threads, effort)}
                results["rows"].append(result)
                sets.setdefault(f"{set_name}, {threads} thread{'s' if threads > 1 else ''}", {})[name] = result["ratio"]
                print(_table_line(result), flush=True)
    print("\nRatio is the fastest peer's time over ours.")
    for result in results["rows"]:
        for peer in result["wrong_peers"]:
            print(f"{result['name']}: {peer} gave other values and was not timed")
    results["summary"] = {name: report.mean_and_worst(ratios) for name, ratios in sets.items()}
