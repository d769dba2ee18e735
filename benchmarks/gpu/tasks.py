"""Users' kernels on a GPU with their default schedules: beside the time to move their tensors, and with open sizes."""

from __future__ import annotations

import argparse
import json
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks import report
from benchmarks.gpu import timing
from benchmarks.tasks import harness
from benchmarks.tasks.task import Task
from tilewright.runtime.roofline import copy_rate, describe_hardware
from tilewright.runtime.target_names import resolve_target

_COLUMNS = {"Task": -26, "Kernels": 7, "Ours": 8, "Moving its tensors": 18, "Symbolic / fixed": 16}


def _kernels(task: Task, target: str) -> dict[str, tw.Kernel]:
    tensors = {"fixed": task.tensors, **({"symbolic": task.symbolic_tensors} if task.letters else {})}
    return {name: tw.compile(task.op, *each, target=target, **task.attributes) for name, each in tensors.items()}


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result  # a gradient gives a tuple


def _warm_caches(name: str) -> None:
    task = harness.select([name])[0].build(1)
    tw.compile(task.op, *task.tensors, **task.attributes)
    _kernels(task, "opencl")


def measure(task: Task, rate: float) -> dict[str, Any]:
    """Its values have to be those of the CPU's kernel. Times are the device's own, summed over the kernels."""
    inputs = [tensor for tensor in task.tensors if isinstance(tensor, np.ndarray)]
    want = _first(tw.compile(task.op, *task.tensors, **task.attributes)(*inputs))
    on_device, profiles = [tw.to_device(array) for array in inputs], {}
    for name, kernel in _kernels(task, "opencl").items():
        if not harness.is_close(_first(kernel(*on_device)).get(), want, task.tolerance):
            raise AssertionError(f"with {name} sizes, the result differs from the CPU's")
        profiles[name] = kernel.profile(*on_device)
    fixed, symbolic = profiles["fixed"], profiles.get("symbolic")
    return {
        "stages": {row.name: row.seconds for row in fixed},
        "seconds": fixed.seconds,
        "moving_seconds": sum(array.nbytes for array in [*inputs, want]) / rate,
        "symbolic_over_fixed": symbolic and symbolic.seconds / fixed.seconds,
    }


def main(tasks: list[harness.Listed], arguments: argparse.Namespace) -> int:
    target, tasks = resolve_target("opencl"), [each for each in tasks if not each.name.endswith("_symbolic")]
    print(f"{describe_hardware(target)}. Times are in microseconds.\n")
    timing.side_by_side(_warm_caches, [(each.name,) for each in tasks])
    rate = copy_rate(target, 1, 2**28)
    print(report.header(_COLUMNS))
    results: dict[str, Any] = {"version": 1, "rows": [], "failed": []}
    for name, _, build in tasks:
        with report.going_on(name, results["failed"]):
            results["rows"].append(result := {"name": name, **measure(build(1), rate)})
            times, ratio = (
                (f"{result[x] * 1e6:.0f}" for x in ("seconds", "moving_seconds")),
                result["symbolic_over_fixed"],
            )
            print(report.line([name, str(len(result["stages"])), *times, f"{ratio:.2f}x" if ratio else ""], _COLUMNS))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    return 1 if results["failed"] else 0
