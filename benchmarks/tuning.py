"""How well the tuner searches: against simpler searches at equal trials, and against itself with more time."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import shutil
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.workloads import Call, Row, call_of, data_of, listed_rows
from tilewright.declare import program_of
from tilewright.runtime.memory import aligned_copy
from tilewright.runtime.roofline import describe_hardware
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup
from tilewright.schedules.directives import StageDirectives
from tilewright.tuning.measure import Stopwatch, in_turns
from tilewright.tuning.problem import Job, Outcome
from tilewright.tuning.search import Candidate, Search
from tilewright.tuning.store import database_path
from tilewright.tuning.task import Task, Workload
from tilewright.tuning.worker import Worker

_STRATEGIES: dict[str, Callable[[Search], Candidate | None]] = {
    "guided": lambda search: search.propose(),
    "no model": lambda search: search.propose(hurry=True),
    "random": lambda search: next(filter(None, (search.claim(search.stranger()) for _ in range(10_000))), None),
}
_FINALISTS = 3


def _run(worker: Worker, task: Task, job: Job) -> list[Outcome]:
    worker.start(task.parcel, job)
    worker.compile()
    worker.check()
    worker.time()
    return worker.finish()


def _best_of(strategy: str, call: Call, trials: int, seed: int, worker: Worker) -> tuple[Task, StageDirectives]:
    """Every strategy starts from the default schedule, knows no tuned shapes, and ends with a play-off."""
    program = program_of(call.op, *call.tensors, **call.attributes)
    task = Task(Workload(program), resolve_target("cpu"), "exact", None, None, seed)
    (unit,) = task.units
    search, results = unit.search, []
    candidates = itertools.chain([search.propose()], iter(lambda: _STRATEGIES[strategy](search), None))
    for pick, directives in itertools.islice(filter(None, candidates), trials):
        (outcome,) = _run(worker, task, unit.job(directives))
        outcome = unit.scaled(pick, replace(outcome, kernel=None))
        unit.record(pick, outcome)
        results.append((outcome.seconds, directives))
    finalists = [directives for _, directives in sorted(results, key=lambda result: result[0])[:_FINALISTS]]
    outcomes = _run(worker, task, Job(None, tuple(finalists), 0.5))
    return task, min(zip(outcomes, finalists, strict=True), key=lambda pair: pair[0].seconds)[1]


def _searches(calls: dict[Row, Call], trials: int, seeds: int) -> Iterator[str]:
    yield f"Speed-up over the default schedule after {trials} trials: the geometric mean, then each seed.\n"
    yield f"| Row | {' | '.join(_STRATEGIES)} |\n|---|{'---|' * len(_STRATEGIES)}"
    worker = Worker("cpu", None)
    for row, call in calls.items():
        found = [_best_of(name, call, trials, seed, worker) for name in _STRATEGIES for seed in range(seeds)]
        default, *winners = _run(worker, found[0][0], Job(None, ({}, *(directives for _, directives in found)), 4))
        gains = [default.seconds / winner.seconds for winner in winners]
        groups = (gains[start : start + seeds] for start in range(0, len(gains), seeds))
        cells = (f"{statistics.geometric_mean(g):.2f}x ({', '.join(f'{gain:.2f}' for gain in g)})" for g in groups)
        yield f"| {row.name} | {' | '.join(cells)} |"


def _tuned(call: Call, budget: float, output: Path) -> tuple[float, int]:
    """The seconds that it took, and the number of trials that are now stored."""
    start = time.monotonic()
    tw.tune(call.op, *call.tensors, budget=budget, options={"output": output}, **call.attributes)
    seconds = time.monotonic() - start
    with contextlib.closing(sqlite3.connect(database_path())) as database:
        return seconds, database.execute("SELECT count(*) FROM trials").fetchone()[0]


def _budgets(calls: dict[Row, Call], short: float, long: float, folder: Path) -> Iterator[str]:
    """The long run carries on from the short one, unless `folder` has its result from an earlier time."""
    runs = " | ".join(f"After {budget:g} s, ms | Took, s | Trials" for budget in (short, long))
    yield f"| Row | Default, ms | {runs} | Gap |\n|---|{'--:|' * 8}"
    for row, call in calls.items():
        first, second, record = (folder / f"{row.name}-{end}" for end in ("short.toml", "long.toml", "long.txt"))
        first.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TILEWRIGHT_CACHE"] = cache
            took, trials = _tuned(call, short, first)
            if not record.exists():
                shutil.copy(first, second)
                longer, more = _tuned(call, long - short, second)
                record.write_text(f"{took + longer:.0f} | {more}")
            kernels = [tw.compile(call.op, *call.tensors, schedule=s, **call.attributes) for s in (None, first, second)]
        default, early, late = _milliseconds(kernels, call)
        is_same = kernels[1].source("schedule") == kernels[2].source("schedule")
        gap = "the same" if is_same else f"{early / late - 1:+.1%}"
        cells = f"{default:.3f} | {early:.3f} | {took:.1f} | {trials} | {late:.3f} | {record.read_text()}"
        yield f"| {row.name} | {cells} | {gap} |"


def _milliseconds(kernels: list[tw.Kernel], call: Call) -> list[float]:
    """On the same arrays, since their placement affects the speed."""
    inputs = [aligned_copy(x) for x in call.tensors if isinstance(x, np.ndarray)]
    outputs = [aligned_copy(kernels[0](*inputs))]
    return [seconds * 1e3 for seconds in in_turns([Stopwatch(each, inputs, outputs, {}) for each in kernels], 6)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("question", choices=("search", "budget"))
    parser.add_argument("--rows", nargs="+", metavar="NAME", choices=[row.name for row in listed_rows()])
    parser.add_argument("--trials", type=int, default=40, help="for search")
    parser.add_argument("--seeds", type=int, default=3, help="for search")
    parser.add_argument("--budgets", type=float, nargs=2, default=(60, 600), metavar="SECONDS", help="for budget")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for budget: keep and reuse the long runs' results")
    arguments = parser.parse_args()
    products = "deconv_cyclegan", "deconv_fsrcnn", "deconv_unaligned", "conv_resnet"
    names = arguments.rows or (products if arguments.question == "search" else None)
    rows = [row for row in listed_rows() if (row.name in names if names else row.set == "core")]
    calls = {row: call_of(row, data_of(row)) for row in rows}
    print(describe_hardware(resolve_target("cpu")), end="\n\n")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache
        lookup.shipped_path = lambda target: Path(cache, "none.toml")  # the shipped entries hold the answers
        if arguments.question == "search":
            lines = _searches(calls, arguments.trials, arguments.seeds)
        else:
            short, long = arguments.budgets
            lines = _budgets(calls, short, long, arguments.keep or Path(cache))
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
