"""How compile time, run time and scratch memory grow when the long axis of a construct is ten times as long."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tilewright as tw
from benchmarks import report
from benchmarks.extras import scratch_bytes
from benchmarks.workloads import aligned
from tilewright import ops
from tilewright.tuning.measure import Stopwatch, in_turns

_COLUMNS = {"Construct": -34, "Length": 9, "Compile at 10x, s": 17, "Time": 6, "Scratch, KB": 11, "At 10x, KB": 10}
_random = np.random.default_rng(0)


class Construct(NamedTuple):
    op: tw.Op
    length: int
    inputs: Callable[[int], list[Any]]  # for a length
    precision: str = "exact"
    updates_input: bool = False


def _floats(*shape: int) -> Any:
    return aligned(_random.standard_normal(shape, np.float32))


@tw.op
def running_sum(x: Any) -> Any:
    return tw.scan(x.shape, lambda prev, i, t: prev[i] + x[i, t], axis=1)


@tw.op
def state_space(x: Any, decay: Any) -> Any:
    state = tw.scan((*x.shape, 16), lambda prev, t, d, n: prev[d, n] * decay[d, n] + x[t, d], axis=0)
    return state.sum(2)


@tw.op
def ranges(x: Any) -> Any:
    def combine(a: Any, b: Any) -> Any:
        return tw.minimum(a[0], b[0]), tw.maximum(a[1], b[1])

    return tw.compute(
        x.shape[0], lambda i: tw.reduce(lambda r: (x[i, r],) * 2, x.shape[1], combine=combine, init=(np.inf, -np.inf))
    )


@tw.op
def ragged_sums(x: Any, start: Any) -> Any:
    return tw.compute(
        (start.shape[0] - 1, x.shape[1]), lambda i, c: tw.sum(lambda r: x[start[i] + r, c], start[i + 1] - start[i])
    )


@tw.op
def append(cache: Any, row: Any, position: Any) -> Any:
    return tw.scatter(cache.shape, row.shape, lambda d: (position[0], d), lambda d: row[d], combine="set", init=cache)


@tw.op
def attention(q: Any, k: Any, v: Any) -> Any:
    return ops.softmax(tw.einsum("id,jd->ij", q, k)) @ v


@tw.op
def smoothed(x: Any) -> Any:
    for _ in range(4):
        x = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4
    return x


CONSTRUCTS = {
    "scan along rows": Construct(running_sum, 4096, lambda n: [_floats(64, n)]),
    "scan that is read step by step": Construct(state_space, 512, lambda n: [_floats(n, 256), _floats(256, 16) / 8]),
    "own combiner": Construct(ranges, 4096, lambda n: [_floats(64, n)]),
    "loaded extents": Construct(ragged_sums, 4096, lambda n: [_floats(n, 64), np.linspace(0, n, 65).astype(np.int32)]),
    "a row written in place": Construct(
        append, 2048, lambda n: [_floats(n, 1024), _floats(1024), np.int32([7])], updates_input=True
    ),
    "attention, by its keys": Construct(attention, 1024, lambda n: [_floats(512, 64), _floats(n, 64), _floats(n, 64)]),
    "sliding pipeline, by its rows": Construct(smoothed, 1080, lambda n: [_floats(n, 1920)]),
    "Winograd, by its rows": Construct(
        ops.conv2d, 58, lambda n: [_floats(1, 64, n, 58), tw.const(_floats(64, 64, 3, 3))], "fast"
    ),
}


def measure(construct: Construct, seconds: float) -> tuple[float, float, int, int]:
    """The seconds of the larger one's compile, its time over the smaller one's, and the scratch bytes of each."""
    watches, scratch = [], []
    for length in construct.length, 10 * construct.length:
        tensors, start = construct.inputs(length), time.perf_counter()
        kernel = tw.compile(construct.op, *tensors, precision=construct.precision)
        took, inputs = time.perf_counter() - start, [each for each in tensors if isinstance(each, np.ndarray)]
        result = kernel(*inputs)
        outputs = [aligned(each) for each in (result if isinstance(result, tuple) else [result])]
        watches.append(Stopwatch(kernel, inputs, inputs[:1] if construct.updates_input else outputs, {}))
        scratch.append(scratch_bytes(kernel))
    small, large = in_turns(watches, seconds)
    return took, large / small, scratch[0], scratch[1]


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__).parse_args()
    print(report.header(_COLUMNS))
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TILEWRIGHT_CACHE=cache):
        for name, construct in CONSTRUCTS.items():
            took, ratio, *scratch = measure(construct, 1.0)
            cells = [name, f"{construct.length:,}", f"{took:.2f}", f"{ratio:.1f}x", *(str(x >> 10) for x in scratch)]
            print(report.line(cells, _COLUMNS), flush=True)


if __name__ == "__main__":
    main()
