"""Time the default schedules of random kernels beside plain loops, and beside what the tuner finds."""

from __future__ import annotations

import argparse
import functools
import os
import random
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import report
from benchmarks.cpu import FULL
from benchmarks.defaults.drawn import Drawn
from benchmarks.defaults.indexed import random_indexed
from benchmarks.defaults.pipelines import random_pipeline
from benchmarks.timing import alternate, keep_freed_memory
from benchmarks.workloads import Array, aligned
from tilewright.runtime.roofline import describe_hardware
from tilewright.runtime.target_names import resolve_target

_COLUMNS = {"No.": 3, "Kernel": -66, "Default, ms": 11, "Plain / default": 15, "Default / tuned": 15}
_MOST_DIFFERING = 0.01  # share of the elements: a sum that rounds otherwise can pick another entry of a table


def drawn_kernels(seed: int, count: int) -> Iterator[Drawn]:
    """Pipelines and indexed kernels in turn."""
    for number in range(count):
        draw = random.Random(f"{seed}/{number}")
        yield random_indexed(number // 2, draw) if number % 2 else random_pipeline(draw)


def plain_loops(kernel: tw.Kernel) -> tw.Schedule:
    schedule = tw.Schedule()
    for name in re.findall(r"^stage (\S+)", kernel.source("axes"), re.MULTILINE):
        schedule.stage(name)
    return schedule


def _agree(got: Array, want: Array) -> bool:
    close = np.isclose(got, want, rtol=1e-4, atol=1e-4 if want.dtype.kind == "f" else 1)
    return bool(close.mean() >= 1 - _MOST_DIFFERING)


def measure(drawn: Drawn, budget: float) -> dict[str, float]:
    """Seconds for a call, by schedule. Without a budget there is no tuned one."""
    inputs = [aligned(each) for each in drawn.inputs]
    kernels = {"default": tw.compile(drawn.op, *inputs)}
    kernels["plain"] = tw.compile(drawn.op, *inputs, schedule=plain_loops(kernels["default"]))
    if budget:
        with tempfile.TemporaryDirectory() as folder:
            kernels["tuned"] = tw.tune(drawn.op, *inputs, budget=budget, options={"output": Path(folder, "tuned.toml")})
    want = kernels["plain"](*inputs)
    for name, kernel in kernels.items():
        if not _agree(kernel(*inputs), want):
            raise AssertionError(f"{drawn.description}: the {name} schedule gives other values than plain loops")
    out = aligned(want)
    runs = {name: functools.partial(kernel, *inputs, out=out) for name, kernel in kernels.items()}
    return {name: timing.seconds for name, timing in alternate(runs, *FULL).items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.defaults", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=24, help="of kernels")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="these of them")
    parser.add_argument("--budget", type=float, default=20, metavar="SECONDS", help="to tune each; 0 for no tuning")
    arguments = parser.parse_args()
    keep_freed_memory()
    print(describe_hardware(resolve_target("cpu")), report.header(_COLUMNS), sep="\n\n", flush=True)
    gains, gaps = [], []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache
        for number, drawn in enumerate(drawn_kernels(arguments.seed, arguments.count)):
            if arguments.only and number not in arguments.only:
                continue
            seconds = measure(drawn, arguments.budget)
            gains.append(seconds["plain"] / seconds["default"])
            gaps += [seconds["default"] / seconds["tuned"]] if arguments.budget else []
            figures = f"{seconds['default'] * 1e3:.3f}", f"{gains[-1]:.2f}x", f"{gaps[-1]:.2f}x" if gaps else ""
            print(report.line([str(number), drawn.description, *figures], _COLUMNS), flush=True)
    print(f"\nAhead of plain loops: geometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")
    if gaps:
        print(f"Behind the tuner: geometric mean {statistics.geometric_mean(gaps):.2f}x, most {max(gaps):.2f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())
