"""`tw.tune`, and the run that it shares with the command line."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import numbers
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.compiler import as_precision, compile_program
from tilewright.declare import Op, definition_of, program_of
from tilewright.dsl.errors import Error, suggest, user_line
from tilewright.runtime.files import as_path, check_outputs, check_writable, identity_of, write_atomically
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.lookup import ScheduleArgument
from tilewright.schedules.update import check_updatable, write_entry
from tilewright.tuning.cluster import cluster_site
from tilewright.tuning.progress import Progress, showing
from tilewright.tuning.result import Result
from tilewright.tuning.session import Session
from tilewright.tuning.station import local_site
from tilewright.tuning.store import Store
from tilewright.tuning.task import Task, Workload

_REPORT_SECONDS = 0.3


@dataclass(frozen=True)
class Options:
    """The keys of `options=`, which are also options of `tilewright tune`."""

    output: str | os.PathLike[str] | None = None
    report: str | os.PathLike[str] | None = None
    cluster: str | None = None
    seed: int = 0
    workers: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.seed, numbers.Integral):
            raise Error(f"seed must be a whole number, not {self.seed!r}")
        if self.workers is not None and not (isinstance(self.workers, int) and 1 <= self.workers <= 256):
            raise Error(f"workers must be a whole number from 1 to 256, not {self.workers!r}")


@dataclass(frozen=True)
class Run:
    results: list[Result]
    written: list[Path]
    interrupted: bool


def _save(results: Sequence[Result], progress: Progress, named: bool) -> list[Path]:
    """A file that the user named always gets its entry. The cache gets only those that were measured."""
    written = []
    for result in results:
        if result.seconds is None and (not named or result.task.counts.keys() - {"ok"}):
            continue
        try:
            write_entry(result.task.output, result.entry)
            written.append(result.task.output)
        except Error as error:
            if named:
                raise Error(f"{error}. The trials are stored: the same command carries on from them") from None
            progress.warn(f"{error}. Set TILEWRIGHT_CACHE to a folder that can be written, or name an output file")
    for result in results:
        if result.seconds is None and result.task.counts.keys() - {"ok"}:
            failures = [outcome for unit in result.task.units for _, outcome in unit.trials if outcome.message]
            raise Error(f"no schedule of {result.task.name} ran correctly: {failures[0].message}")
    return list(dict.fromkeys(written))


def tune_workloads(
    workloads: Sequence[Workload],
    target_name: str,
    precision: str,
    schedule: ScheduleArgument,
    budget: float,
    options: Options,
    *,
    start: float,
    compiles_after: int = 0,
) -> Run:
    """Search until `budget` seconds after `start`, and write the results."""
    if not isinstance(budget, numbers.Real) or not 0 < budget < math.inf:
        raise Error(f"the budget is a positive number of seconds, not {budget!r}", user_line())
    target = resolve_target(target_name)
    output, report = (None if path is None else as_path(path) for path in (options.output, options.report))
    if output:
        check_updatable(output)
    if report:
        check_writable(report)
        check_outputs(filter(None, [output, report]))
        check_outputs([report], [identity_of(as_path(schedule))] if isinstance(schedule, str | os.PathLike) else [])
    with contextlib.ExitStack() as stack:
        tasks: list[Task] = []
        progress = stack.enter_context(showing(options.progress, tasks, start, budget))
        if options.cluster:
            site = stack.enter_context(cluster_site(target, options.cluster, progress.warn))
        else:
            site = stack.enter_context(local_site(target, options.workers))  # first, so that they start up meanwhile
        tasks += [Task(workload, target, precision, schedule, output, int(options.seed)) for workload in workloads]
        progress.note(f"tuning for {budget:g} s on {site.hardware}; workers: {len(site.stations)}")
        store = stack.enter_context(contextlib.closing(Store(progress.warn)))
        session = Session(tasks, site, store, progress, budget)
        results = session.run(start + budget - _REPORT_SECONDS * len(tasks) * bool(report), compiles_after)
        written = _save(results, progress, named=output is not None)
        if report:
            from tilewright.tuning.report import render

            write_atomically(report, render(results, session.limits))
    return Run(results, written, session.interrupted)


def tune(
    op: Op,
    /,
    *tensors: Any,
    budget: float = 60,
    target: str = "cpu",
    schedule: ScheduleArgument = None,
    precision: str | None = None,
    sizes: Mapping[str, int] | None = None,
    options: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> Kernel:
    """Like `tw.compile`, but first search for a faster schedule for `budget` seconds.

    `sizes` gives a typical value for each symbolic size. The result is stored where `tw.compile` finds it, or in the
    file `options={"output": ...}`. The other options are `report`, `cluster`, `seed`, `workers` and `progress`.
    """
    start, known = time.monotonic(), [field.name for field in dataclasses.fields(Options)]
    if not isinstance(options, Mapping | None):
        raise Error(f"options must be a dict with some of the keys {', '.join(known)}", user_line())
    for key in (options or {}).keys() - known:
        raise Error(f"tune has no option {key!r}. {suggest(key, known)}", user_line())
    program = program_of(op, *tensors, **attributes)
    workload = Workload(program, sizes, definition_of(op).bind(tensors, attributes)[0])
    settings, precision = Options(**options or {}), as_precision(precision)
    run = tune_workloads([workload], target, precision, schedule, budget, settings, start=start, compiles_after=1)
    if run.interrupted:
        raise KeyboardInterrupt
    (result,) = run.results
    if settings.progress:
        print(result.summary(), file=sys.stderr)
    elif result.advice and result.winner.origin:  # it would otherwise seem that there is nothing to gain
        logging.getLogger("tilewright").warning("%s", result.summary())
    origin = result.winner.origin or f"tuned result {result.task.output}"
    return compile_program(program, result.task.target, result.winner.directives, origin, precision)
