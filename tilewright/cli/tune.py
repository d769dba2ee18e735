"""`tilewright tune`."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tilewright.cli import options as shared
from tilewright.dsl.errors import Error

_INTERRUPTED = 130


def tune(
    op: Annotated[str, Argument(metavar="OP", help=f"{shared.OP_HELP}; or a .toml or .json file of workloads.")],
    args: shared.Args = None,
    consts: shared.Consts = None,
    sets: shared.Sets = None,
    sizes: shared.Sizes = None,
    target: shared.TargetName = None,
    budget: Annotated[float, Option(metavar="SECONDS", help="How long to take in all.")] = 60,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="A schedule file to add to, in place of the cache.")
    ] = None,
    schedule: shared.ScheduleFile = None,
    precision: shared.Precision = None,
    report: Annotated[str | None, Option(metavar="FILE.html", help="Write a page about the run.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Of the search.")] = 0,
    workers: Annotated[int | None, Option(metavar="N", help="Processes that compile at once.")] = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run the trials on.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Search for a faster schedule. Ctrl-C keeps the best so far, and the same command carries on."""
    start = time.monotonic()
    from tilewright.cli.outputs import noting_inputs, output_path
    from tilewright.cli.parsing import parse_sizes
    from tilewright.cli.request import Request
    from tilewright.cli.workload_file import read_workloads, workload_of
    from tilewright.compiler import as_precision
    from tilewright.runtime.files import as_path, check_outputs, identity_of
    from tilewright.tuning.api import Options, tune_workloads

    with noting_inputs() as inputs:
        if not op.lower().endswith((".toml", ".json")):
            workloads = [workload_of(Request.of(op, args, consts, sets), parse_sizes(sizes))]
        elif args or consts or sets or sizes:
            raise Error(f"with a workload file, --arg, --const, --set and --size go inside {op}")
        else:
            workloads = read_workloads(Path(op))
    schedules = None if output is None else output_path(output, "schedules.toml")
    page = None if report is None else output_path(report, "report.html")
    # A schedule file is only added to, so the op's file may well have read it.
    adds = schedules and schedules.suffix.lower() == ".toml"
    check_outputs(filter(None, [schedules]), [identity_of(as_path(op))] if adds else inputs)
    check_outputs(filter(None, [page]), inputs)
    settings = Options(schedules, page, cluster, seed, workers, progress=True)
    run = tune_workloads(workloads, target or "cpu", as_precision(precision), schedule, budget, settings, start=start)
    if as_json:
        results = [result.as_json() for result in run.results]
        seconds = time.monotonic() - start
        print(json.dumps({"version": 1, "seconds": seconds, "interrupted": run.interrupted, "workloads": results}))
    else:
        for result in run.results:
            print(result.summary())
        for path in [*run.written, *filter(None, [page])]:
            print(f"wrote {path}")
    if run.interrupted:
        raise Exit(_INTERRUPTED)
