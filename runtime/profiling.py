"""What the profiler reports: a row for each stage, as a table or as a trace."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.dsl.errors import Error
from tilewright.dsl.index import evaluate_index
from tilewright.runtime.lines import place_of, without_folder
from tilewright.runtime.roofline import copy_rate, fma_rate
from tilewright.runtime.support import thread_count
from tilewright.runtime.targets import OpenClTarget, Target
from tilewright.runtime.timeline import Span, Timeline

_MOST_LISTED = 4  # fused stages in a row of the table
_FOOTPRINTS = [2**bits for bits in range(14, 29, 2)]  # bytes, at which the rate of copying is measured


@dataclass(frozen=True)
class Row:
    """A stage that runs as a step of its own, with all that is computed inside it."""

    name: str
    where: str
    seconds: float
    share: float
    fused: tuple[str, ...]
    operations: int | None
    bytes: int
    limit: str | None  # "arithmetic" or "memory", whichever it is nearer to
    of_limit: float | None


class Profile(list[Row]):
    """The rows, in the order in which they run."""

    def __init__(self, rows: Sequence[Row], spans: Sequence[tuple[str, Span]]) -> None:
        super().__init__(rows)
        self._spans = spans  # of the steps of one typical call

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self)

    def __repr__(self) -> str:
        table = [("stage", "time", "share", "of the limit", "where", "fused into it")]
        table += [_cells(row) for row in sorted(self, key=lambda row: -row.seconds)]
        table.append(("total", format_seconds(self.seconds), "", "", "", ""))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(cells, "<>><<<", widths, strict=True)
            ).rstrip()
            for cells in table
        )


def format_seconds(seconds: float) -> str:
    scale, unit = next((s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "us")) if seconds >= s or u == "us")
    return f"{seconds / scale:.{max(0, 2 - math.floor(math.log10(seconds / scale or 100)))}f} {unit}"


def _cells(row: Row) -> tuple[str, str, str, str, str, str]:
    fused = ", ".join(row.fused[:_MOST_LISTED])
    if len(row.fused) > _MOST_LISTED:
        fused += f" and {len(row.fused) - _MOST_LISTED} more"
    near = f"{row.of_limit:4.0%} {row.limit}" if row.limit else ""
    return row.name, format_seconds(row.seconds), f"{row.share:.1%}", near, without_folder(row.where), fused


_fma_rate, _copy_rate = functools.cache(fma_rate), functools.cache(copy_rate)


def _nearest_limit(target: Target, operations: int | None, size: int, seconds: float) -> tuple[Any, Any]:
    """Which limit, and the least time that it allows as a part of `seconds`."""
    if not seconds or not (operations or size):
        return None, None
    footprint = max(each for each in _FOOTPRINTS if each <= max(size, _FOOTPRINTS[0]))
    if isinstance(target, OpenClTarget) and target.is_gpu:  # a smaller copy would time little but its launch
        footprint = _FOOTPRINTS[-1]
    try:
        computing = (operations or 0) / _fma_rate(target, thread_count())
        moving = size / _copy_rate(target, thread_count(), footprint)
    except (Error, ImportError):  # a card is measured through OpenCL, which a loaded CUDA kernel may be without
        return None, None
    return "arithmetic" if computing > moving else "memory", max(computing, moving) / seconds


def summarise(timeline: Timeline) -> Profile:
    """A scatter's two steps make one row."""
    artifact, runs, times = timeline.artifact, timeline.runs, timeline.seconds
    steps, values = artifact.steps or (), dict(zip(artifact.signature.sizes, timeline.sizes, strict=True))
    total = sum(times)
    numbers: dict[str, list[int]] = {}
    for number, step in enumerate(steps):
        numbers.setdefault(step.stage, []).append(number)
    rows = []
    for name, own in numbers.items():
        seconds, last = sum(times[n] for n in own), steps[own[-1]]
        counts = [max(0, evaluate_index(count, values)) for n in own if (count := steps[n].operations) is not None]
        operations = sum(counts) if len(counts) == len(own) else None
        size = sum(max(0, evaluate_index(steps[n].traffic, values)) for n in own if times[n])
        fused = tuple(dict.fromkeys(each for n in own for each in steps[n].fused))
        where, share = place_of(last.origin, fused, artifact.lines), seconds / total if total else 0.0
        limit = _nearest_limit(artifact.code.target, operations, size, seconds)
        rows.append(Row(name, where, seconds, share, fused, operations, size, *limit))
    typical = sorted(runs, key=lambda spans: sum(end - start for start, end in spans))[len(runs) // 2]
    return Profile(rows, [(step.stage, span) for step, span in zip(steps, typical, strict=True)])


def chrome_trace(profile: Profile, title: str) -> dict[str, Any]:
    """One typical call, in the Trace Event Format."""
    facts = {row.name: vars(row) for row in profile}
    events = [
        {"name": name, "cat": "stage", "ph": "X", "ts": start * 1e6, "dur": (end - start) * 1e6, "args": facts[name]}
        for name, (start, end) in profile._spans
        if end > start
    ]
    events.append({"name": "process_name", "ph": "M", "args": {"name": title}})
    return {"traceEvents": [event | {"pid": 1, "tid": 1} for event in events]}
