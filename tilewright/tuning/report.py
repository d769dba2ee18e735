"""A tuning run as one HTML page that needs no other file and no script."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from tilewright.dsl.expr import OPEN, Axis, Call, Reduce
from tilewright.dsl.nodes import Expr
from tilewright.dsl.tensors import Compute, Constant, Program, Scanned, Scattered, topological
from tilewright.runtime.kernel import from_bytes
from tilewright.runtime.profiling import format_seconds
from tilewright.schedules.file import format_entry
from tilewright.tuning.measure import value_of
from tilewright.tuning.result import Result
from tilewright.tuning.task import Unit

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 504, 12, 258  # of the plot, in a 520 by 300 drawing
_MOST_CHARTS = 6


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(x) if self.logarithmic else x for x in (self.low, self.high, value))
        return round(self.start + (self.end - self.start) * (at - low) / (high - low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        if self.logarithmic:
            values = [10.0**n for n in range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)]
        else:
            steps = (factor * 10.0**power for power in itertools.count(-2) for factor in (1, 2, 5))
            step = next(step for step in steps if self.high / step <= 7)
            values = [step * n for n in range(int(self.high / step) + 1)]
        return [(self(value), f"{value:g}") for value in values]


def operation_count(program: Program, sizes: Mapping[str, int]) -> int:
    """The arithmetic that the definition asks for, a multiply-add being two. Arithmetic on indices is left out.

    An axis whose length is loaded from a tensor counts as one step.
    """

    def points(axes: Sequence[Axis]) -> int:
        return math.prod(value_of(extent, sizes) for _, extent in axes if extent is not OPEN)

    def count(root: Expr) -> int:
        total, seen, pending = 0, {root}, [root]
        while pending:
            node = pending.pop()
            if isinstance(node, Reduce):
                total += points(node.axes) * sum(1 + count(term) for term in node.terms)
                continue
            total += isinstance(node, Call) and node.dtype.kind != "b"
            pending += set(node.operands) - seen
            seen.update(node.operands)
        return total

    total = 0
    for array in topological(program.outputs):
        if isinstance(array, Compute):
            total += count(array.body) * points(array.axes)
        elif isinstance(array, Scattered):
            total += (1 + count(array.value)) * points(array.over)
        elif isinstance(array, Scanned):
            total += count(array.recurrence.states[array.position].next) * points(array.recurrence.axes)
    return total


def byte_count(program: Program, sizes: Mapping[str, int]) -> int:
    """Of the inputs, constants and outputs, each once."""
    constants = [array for array in topological(program.outputs) if isinstance(array, Constant)]
    arrays = [*program.inputs, *constants, *program.outputs]
    return sum(array.dtype.itemsize * math.prod(value_of(extent, sizes) for extent in array.shape) for array in arrays)


def _history(unit: Unit, first: float) -> dict[str, Any]:
    speeds = [first / outcome.seconds for _, outcome in unit.trials]
    x, y = _Scale(0, max(len(speeds) + 1, 7), _LEFT, _RIGHT), _Scale(0, 1.1 * max(*speeds, 1), _BOTTOM, _TOP)
    points, steps = [], []
    for number, ((pick, outcome), best) in enumerate(
        zip(unit.trials, itertools.accumulate(speeds, max), strict=True), 1
    ):
        verdict = format_seconds(outcome.seconds) if outcome.status == "ok" else outcome.status
        choices = ", ".join(f"{name}={value}" for name, value in pick.choices.items())
        points.append((x(number), y(speeds[number - 1]), outcome.status, f"{verdict}: {pick.sketch}, {choices}"))
        steps.append(f"H{x(number)} V{y(best)}")
    path = f"M{x(1)} {y(speeds[0])} {' '.join(steps)}"
    return {"stage": unit.stage, "x": x, "y": y, "points": points, "best": path}


def _roofline(result: Result, limits: Callable[[int], tuple[float, float] | None]) -> dict[str, Any] | None:
    problem = result.task.problem
    operations, size = (count(problem.program, problem.sizes) for count in (operation_count, byte_count))
    rates = limits(size) if result.seconds and size else None
    if not rates or not result.seconds:
        return None
    peak, bandwidth = rates[0] / 1e9, rates[1] / 1e9
    counted = max(operations, size // 8)  # a copy has no place on a logarithmic axis
    intensity, ridge = counted / size, peak / bandwidth
    times = {"before": result.before.outcome.seconds} if result.before and result.before is not result.winner else {}
    speeds = {name: counted / seconds / 1e9 for name, seconds in {**times, "tuned": result.seconds}.items()}
    x = _Scale(min(intensity, ridge) / 12, max(intensity, ridge) * 12, _LEFT, _RIGHT, logarithmic=True)
    low, high = min(x.low * bandwidth, min(speeds.values()) / 2), 2 * max(peak, *speeds.values())
    y = _Scale(low, high, _BOTTOM, _TOP, logarithmic=True)
    return {
        "x": x,
        "y": y,
        "roof": f"M{x(x.low)} {y(x.low * bandwidth)} L{x(ridge)} {y(peak)} H{x(x.high)}",
        "points": [(x(intensity), y(speed), name) for name, speed in speeds.items()],
        "peak": peak,
        "bandwidth": bandwidth,
        "bound": "arithmetic" if intensity > ridge else "memory",
        "share": speeds["tuned"] / min(peak, intensity * bandwidth),
        "is_copy": counted > operations,
    }


def _section(result: Result, limits: Callable[[int], tuple[float, float] | None]) -> dict[str, Any]:
    task, kernel = result.task, result.winner.outcome.kernel
    timed = sorted((unit for unit in task.units if unit.best < math.inf), key=lambda unit: -len(unit.trials))
    return {
        "result": result,
        "call": [*task.match.inputs, *task.match.constants, *(f"{k}={v}" for k, v in task.problem.sizes.items())],
        "histories": [_history(unit, task.start_seconds(unit)) for unit in timed[:_MOST_CHARTS]],
        "roofline": _roofline(result, limits),
        "schedule": format_entry(result.entry),
        "loops": kernel and from_bytes(kernel).source("loops"),
    }


def render(results: Sequence[Result], limits: Callable[[int], tuple[float, float] | None]) -> str:
    """`limits(footprint)` measures the hardware's rates of float operations and of copied bytes."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["duration"] = format_seconds
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    sections = [_section(result, limits) for result in results]
    return template.render(sections=sections, left=_LEFT, right=_RIGHT, top=_TOP, bottom=_BOTTOM)
