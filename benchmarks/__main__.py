"""Time Tilewright beside its peers. TILEWRIGHT_NUM_THREADS sets the threads of all."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks import cpu, peers, report
from benchmarks.generator import generated_rows
from benchmarks.gpu import layers
from benchmarks.gpu import tasks as gpu_tasks
from benchmarks.gpu.timing import has_cuda
from benchmarks.tasks import harness
from benchmarks.timing import keep_freed_memory
from benchmarks.workloads import Row, call_of, data_of, listed_rows
from tilewright.dsl.errors import suggest
from tilewright.runtime.roofline import describe_hardware
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.lookup import shipped_path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--rows", metavar="NAME,...", help="these rows; a name may be cut short, as in deconv or g07")
    chosen.add_argument(
        "--set", choices=("core", "deconv", "general", "dense", "generated"), help="default: core and general"
    )
    chosen.add_argument(
        "--tasks", nargs="?", const="", metavar="NAME,...", help="users' kernels: all, or by name or set"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the generated layers")
    parser.add_argument("--precision", choices=("exact", "fast"), default="exact", help="of the layers")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--no-peers", action="store_true", help="time Tilewright alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios, as .svg or .png")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--extras", action="store_true", help="symbolic sizes, threads, overheads, growth; with --gpu, 16 bits"
    )
    mode.add_argument("--tune", type=float, metavar="SECONDS", help="tune each row and layout into the shipped file")
    parser.add_argument("--layout", choices=("NCHW", "NHWC"), type=str.upper, help="with --tune: this one only")
    parser.add_argument("--gpu", action="store_true", help="the best OpenCL device, beside PyTorch on CUDA")
    return parser


def _select(arguments: argparse.Namespace) -> list[Row]:
    rows = listed_rows() + generated_rows(arguments.seed)
    if arguments.rows:
        names = [name.strip() for name in arguments.rows.split(",")]
        for name in names:
            if not any(row.name.startswith(name) for row in rows):
                raise tw.Error(f"there is no row {name!r}. {suggest(name, [row.name for row in rows])}")
        return [row for row in rows if row.name.startswith(tuple(names))]
    if arguments.set == "deconv":
        return [row for row in rows if row.set == "core" and row.op == "deconv2d"]
    return [row for row in rows if row.set in ([arguments.set] if arguments.set else ["core", "general"])]


def _tune(rows: list[Row], arguments: argparse.Namespace) -> int:
    options = {"output": shipped_path(resolve_target("cpu")), "progress": True}
    for row in rows:
        if row.set == "generated":
            raise tw.Error("the generated layers measure the default scheduler, so they get no entry")
        for layout in [arguments.layout] if arguments.layout in row.layouts else row.layouts:
            call = call_of(row, data_of(row), layout)
            print(f"{row.name}, {layout}", flush=True)
            settings = {"budget": arguments.tune, "options": options, "precision": arguments.precision}
            tw.tune(call.op, *call.tensors, **settings, **call.attributes)
    return 0


def _compare(rows: list[Row], effort: cpu.Effort, with_peers: bool, results: dict[str, Any]) -> None:
    print(report.header(), flush=True)
    results.update(rows=[], failed=[])
    for row in rows:
        with report.going_on(row.name, results["failed"]):
            results["rows"].append(cpu.measure(row, effort, with_peers, results["precision"]))
            print(report.table_line(results["rows"][-1]), flush=True)
    print("\nTimes are in ms. Ratio is the fastest peer's time over ours; the last column holds all to NCHW.")
    for result in results["rows"]:
        for remark in report.remarks(result):
            print(remark)
    results["summary"] = report.summary(results["rows"])


def _conclude(results: dict[str, Any]) -> None:
    for name, each in results["summary"].items():
        worst = f"worst {each['worst']:.2f}x ({each['worst_row']})"
        print(f"{name}: geometric mean {each['geometric_mean']:.2f}x over {each['rows']} rows, {worst}")
    if results["failed"]:
        print(f"FAILED, and missing from the means: {', '.join(results['failed'])}")


def _on_gpu(rows: list[Row], tasks: list[str], arguments: argparse.Namespace) -> int:
    if arguments.tasks is not None:
        return gpu_tasks.main(harness.select(tasks), arguments)
    if arguments.extras and has_cuda():
        from benchmarks.gpu import extras

        return extras.main(arguments)
    if arguments.extras:
        raise tw.Error("--gpu --extras needs an NVIDIA card, and a PyTorch that can use it")
    return layers.main(rows, arguments)


def _run(arguments: argparse.Namespace) -> int:
    for_layers = arguments.tune or arguments.extras or arguments.chart or arguments.no_peers
    if arguments.tasks is not None and for_layers:
        raise tw.Error("--tasks goes only with --gpu, --quick and --json")
    rows, tasks = _select(arguments), (arguments.tasks or "").replace(",", " ").split()
    if arguments.precision != "exact" and (arguments.extras or arguments.tasks is not None):
        raise tw.Error("--precision is for the layers, not for --extras or --tasks")
    if arguments.gpu:
        return _on_gpu(rows, tasks, arguments)
    if arguments.tune:
        return _tune(rows, arguments)
    keep_freed_memory()
    target, effort = resolve_target("cpu"), cpu.QUICK if arguments.quick else cpu.FULL
    machine = f"{describe_hardware(target)}, {target.family}"
    versions = {} if arguments.no_peers or arguments.extras else peers.installed()
    print("; ".join([machine, *(f"{name} {version}" for name, version in versions.items())]), end="\n\n")
    if not (versions or arguments.no_peers or arguments.extras):
        print("No peer is installed. They come with: pip install -e '.[bench]'\n")
    results: dict[str, Any] = {"version": 1, "machine": machine, "peers": versions, "precision": arguments.precision}
    if arguments.extras:
        from benchmarks import extras

        for line in extras.lines(rows, effort, results):
            print(line, flush=True)
    elif arguments.tasks is not None:
        harness.compare(harness.select(tasks), effort, results)
        _conclude(results)
    else:
        _compare(rows, effort, bool(versions), results)
        _conclude(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.chart and versions:
        report.write_chart(results["rows"], machine, arguments.chart)
    return 1 if results.get("failed") else 0


def main() -> int:
    arguments = _parser().parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache  # so every compile is cold, and no schedule tuned here is picked up
        try:
            return _run(arguments)
        except tw.Error as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.exit(main())
