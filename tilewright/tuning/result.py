"""What tuning one workload came to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.runtime.kernel_file import from_bytes
from tilewright.runtime.profiling import format_seconds
from tilewright.schedules.file import Entry, parse_schedules
from tilewright.tuning.task import Task, Trial

_LEAST_GAIN = 1.01  # a smaller one may be noise, and is no reason to replace what the user has


@dataclass(frozen=True)
class Result:
    task: Task
    hardware: str
    winner: Trial
    before: Trial | None  # the fastest of the schedules that the user had, as timed beside the winner

    @property
    def seconds(self) -> float | None:
        return self.winner.outcome.seconds if self.winner.outcome.status == "ok" else None

    @property
    def entry(self) -> Entry:
        microseconds = self.seconds and self.seconds * 1e6
        directives, kernel = self.winner.directives, self.winner.outcome.kernel
        if kernel and not directives:  # the default scheduler won: spell out what it did
            directives = parse_schedules(from_bytes(kernel).source("schedule"))[0].stages
        return Entry(self.task.program.name, directives, self.task.match, microseconds, self.winner.picks)

    def summary(self) -> str:
        counts = self.task.counts
        failures = ", ".join(f"{count} {status}" for status, count in counts.items() if status != "ok")
        trials = f"{counts.total()} trials" + (f" ({failures})" if failures else "")
        if self.seconds is None:
            verdict = f"the budget ran out before anything was measured, so the {self.winner.origin} stays"
        elif self.before is None:
            verdict = format_seconds(self.seconds)
        elif self.winner is self.before:
            verdict = f"{format_seconds(self.seconds)}; nothing beat the {self.before.origin}"
        else:
            was = self.before.outcome.seconds
            gain = f"{was / self.seconds:.2f}x faster than the {self.before.origin} ({format_seconds(was)})"
            verdict = f"{format_seconds(self.seconds)}, {gain}"
        return "; ".join(filter(None, [f"{self.task.name}: {verdict}", trials, self.advice]))

    @property
    def advice(self) -> str:
        enough = self.task.enough
        return f"the budget was too small to learn much, and about {enough:g} s would be enough" if enough else ""

    def as_json(self) -> dict[str, Any]:
        task = self.task
        return {
            "name": task.name,
            "op": task.program.name,
            "target": task.target.name,
            "hardware": self.hardware,
            "output": str(task.output),
            "seconds": self.seconds,
            "seconds_before": self.before and self.before.outcome.seconds,
            "origin_before": self.before and self.before.origin,
            "improved": not self.winner.origin,
            "trials": task.counts.total(),
            "trials_by_status": dict(task.counts),
            "budget_needed": task.enough,
            "trials_resumed": sum(unit.resumed for unit in task.searches),
        }


def result_of(task: Task, hardware: str, play_off: Sequence[Trial]) -> Result:
    """Without a play-off, no challenger has been compared fairly, and what the user had stays."""
    ranked = sorted((each for each in play_off if each.outcome.status == "ok"), key=lambda each: each.outcome.seconds)
    ranked = ranked or sorted(task.incumbents, key=lambda each: each.outcome.seconds)
    before = next((trial for trial in ranked if trial.origin), None)
    winner = ranked[0] if ranked else task.fallback
    if before and before.outcome.seconds < _LEAST_GAIN * winner.outcome.seconds:
        winner = before
    return Result(task, hardware, winner, before)
