"""What the tuner makes of the tasks, and of whole networks, starting from an empty cache."""

from __future__ import annotations

import argparse
import contextlib
import os
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import tilewright as tw
from benchmarks import report
from benchmarks.models import files
from benchmarks.tasks.harness import select
from benchmarks.tasks.task import Task
from benchmarks.timing import keep_freed_memory
from benchmarks.workloads import aligned
from tilewright.runtime.roofline import describe_hardware
from tilewright.runtime.support import thread_count
from tilewright.runtime.target_names import resolve_target
from tilewright.tuning.measure import Stopwatch, in_turns
from tilewright.tuning.store import database_path

_COLUMNS = {"Task": -26, "Took, s": 7, "First timed, s": 14, "Trials": 6, "Illegal": 7, "Other failures": 14, "Gain": 6}


class Tuned(NamedTuple):
    took: float
    first: float  # seconds until a trial had been timed
    trials: int
    illegal: int
    failed: int
    gain: float  # over the default schedule, timed again afterwards


def tune(task: Task, budget: float) -> Tuned:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TILEWRIGHT_CACHE=cache):
        start = time.time()
        tuned = tw.tune(
            task.op, *task.tensors, budget=budget, options={"output": Path(cache, "t.toml")}, **task.attributes
        )
        took = time.time() - start
        with contextlib.closing(sqlite3.connect(database_path())) as database:
            trials = database.execute("SELECT status, ended FROM trials").fetchall()
        default = tw.compile(task.op, *task.tensors, **task.attributes)
    inputs = [aligned(each) for each in task.tensors if isinstance(each, np.ndarray)]
    result = default(*inputs)
    outputs = [aligned(each) for each in (result if isinstance(result, tuple) else [result])]
    before, after = in_turns([Stopwatch(kernel, inputs, outputs, {}) for kernel in (default, tuned)], 1)
    timed = [ended - start for status, ended in trials if status == "ok"]
    illegal = sum(status == "illegal" for status, _ in trials)
    return Tuned(
        took, min(timed, default=np.inf), len(trials), illegal, len(trials) - len(timed) - illegal, before / after
    )


def _chosen(names: Sequence[str], folder: Path) -> Iterator[tuple[str, Task]]:
    tasks = [name for name in names if name not in files.NAMES]
    for name, _, build in select(tasks) if tasks or not names else ():
        if not (task := build(thread_count())).is_symbolic:
            yield name, task
    for name in names:
        if name in files.NAMES:
            path, inputs = files.prepared(name, folder)
            yield name, Task(tw.from_onnx(path), inputs, {})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks.tuning", description=__doc__)
    parser.add_argument("names", nargs="*", help="tasks, sets of them, or models; by default every task")
    parser.add_argument("--budget", type=float, default=20, metavar="SECONDS")
    arguments, gains = parser.parse_args(), []
    keep_freed_memory()
    print(describe_hardware(resolve_target("cpu")), report.header(_COLUMNS), sep="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, task in _chosen(arguments.names, Path(folder)):
            took, first, *counts, gain = tune(task, arguments.budget)
            gains.append(gain)
            cells = [name, f"{took:.1f}", f"{first:.1f}", *map(str, counts), f"{gain:.2f}x"]
            print(report.line(cells, _COLUMNS), flush=True)
    print(f"\nGain on the default schedule: geometric mean {statistics.geometric_mean(gains):.2f}x")


if __name__ == "__main__":
    main()
