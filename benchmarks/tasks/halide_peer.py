"""Running a Halide pipeline under its hand schedule, and under each autoscheduler that answers in time."""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import halide as hl
import numpy as np

from benchmarks.tasks.task import Run
from benchmarks.workloads import Array, aligned

TARGET = hl.get_host_target().with_feature(hl.TargetFeature.NoAsserts)
AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016")  # the two for forward pipelines on CPUs
_PATIENCE = 60  # seconds, for all of them to schedule and compile

# From its inputs, the output and a function that schedules it by hand. That one calls `spread(func, var)` on the loops
# that threads may share.
Algorithm = Callable[..., tuple[hl.Func, Callable[..., None]]]
_given_up: set[tuple[Algorithm, str]] = set()  # not asked again for another number of threads


class Problem(NamedTuple):
    algorithm: Algorithm
    inputs: Sequence[Array]
    shape: tuple[int, ...]  # of the result
    threads: int


@functools.cache
def _library(name: str) -> str:
    return str(next(Path(hl.install_dir()).glob(f"lib*/lib{name}.*")))


def _set_threads(count: int) -> None:
    """HL_NUM_THREADS is read only once, and the Python package lacks JITSharedRuntime::set_num_threads."""
    ctypes.CDLL(_library("Halide"))._ZN6Halide8Internal16JITSharedRuntime15set_num_threadsEi(count)


def _parameter(array: Array) -> hl.ImageParam:
    """Of fixed size, as our kernels' inputs are."""
    parameter = hl.ImageParam(hl.Buffer(array).type(), array.ndim)
    for dim, (extent, stride) in enumerate(zip(array.shape[::-1], array.strides[::-1], strict=True)):
        parameter.dim(dim).set_bounds(0, extent).set_stride(stride // array.itemsize).set_estimate(0, extent)
    return parameter


def _compiled(problem: Problem, autoscheduler: str | None) -> tuple[hl.Callable, hl.Type]:
    parameters = [_parameter(array) for array in problem.inputs]
    output, by_hand = problem.algorithm(*parameters)
    pipeline = hl.Pipeline(output)
    if autoscheduler:
        hl.load_plugin(_library(f"autoschedule_{autoscheduler.lower()}"))
        output.set_estimates([(0, extent) for extent in problem.shape[::-1]])
        pipeline.apply_autoscheduler(
            TARGET, hl.AutoschedulerParams(autoscheduler, {"parallelism": str(problem.threads)})
        )
    else:
        by_hand(lambda func, var: func.parallel(var) if problem.threads > 1 else func)
    return pipeline.compile_to_callable(parameters, TARGET), output.type()


def _answers(problem: Problem, autoscheduler: str) -> bool:
    """Tried in another process, since an autoscheduler cannot be interrupted, and may abort."""
    if (problem.algorithm, autoscheduler) in _given_up:
        return False
    trial = multiprocessing.get_context("spawn").Process(target=_compiled, args=(problem, autoscheduler))
    trial.start()
    trial.join(_PATIENCE / len(AUTOSCHEDULERS))
    status = trial.exitcode
    trial.kill()
    trial.join()
    if status != 0:
        _given_up.add((problem.algorithm, autoscheduler))
        print(f"Halide's {autoscheduler} {'failed' if status else 'ran out of time'}", file=sys.stderr)
    return status == 0


def _run(problem: Problem, autoscheduler: str | None) -> Run:
    function, kind = _compiled(problem, autoscheduler)
    _set_threads(problem.threads)
    out = aligned(np.zeros(problem.shape, np.asarray(hl.Buffer(kind, [1])).dtype))
    buffers = [hl.Buffer(array) for array in (*problem.inputs, out)]

    def run() -> Array:
        function(*buffers)
        return out

    return run


def in_halide(threads: int, algorithm: Algorithm, inputs: Sequence[Array], shape: tuple[int, ...]) -> dict[str, Run]:
    problem = Problem(algorithm, inputs, shape, threads)
    automatic = {f"Halide, {name}": _run(problem, name) for name in AUTOSCHEDULERS if _answers(problem, name)}
    return {"Halide, by hand": _run(problem, None), **automatic}
