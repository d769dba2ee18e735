"""Telling the user how tuning is going: not at all, in plain lines, or in a live table."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tilewright.runtime.profiling import format_seconds
from tilewright.tuning.task import Task

_LINE_SECONDS = 5.0
_FRAME_SECONDS = 0.25


def _state(task: Task) -> tuple[str, str, str]:
    whole = [unit.best for unit in task.units if unit.stage is None and unit.best < math.inf]
    speedup = task.speedup
    return (
        f"{task.counts.total()} trials",
        f"best {format_seconds(whole[0])}" if whole else "",
        f"{speedup:.2f}x" if speedup else "",
    )


class Progress:
    """Silent, apart from warnings."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        warnings.warn(text, RuntimeWarning, stacklevel=2)

    def refresh(self) -> None:
        pass


class _Lines(Progress):
    def __init__(self, console: Console, tasks: Sequence[Task], start: float, budget: float) -> None:
        self._console, self._tasks, self._start, self._budget = console, tasks, start, budget
        self._due = time.monotonic() + min(_LINE_SECONDS, budget / 3)

    def note(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(("warning: ", "yellow"), text), soft_wrap=True)

    def _clock(self) -> str:
        return f"{time.monotonic() - self._start:.0f} of {self._budget:g} s"

    def refresh(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + max(_LINE_SECONDS, self._budget / 30)
            for task in self._tasks:
                self.note(f"[{self._clock()}] {task.name}: {', '.join(filter(None, _state(task)))}")


class _LiveTable(_Lines):
    live: Live

    def refresh(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _FRAME_SECONDS
        bar, table = Table.grid(padding=(0, 2)), Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(self._budget, time.monotonic() - self._start, width=40), self._clock())
        for task in self._tasks:
            table.add_row(Text(task.name, "bold"), *_state(task))
        self.live.update(Group(bar, table), refresh=True)


@contextlib.contextmanager
def showing(shown: bool, tasks: Sequence[Task], start: float, budget: float) -> Iterator[Progress]:
    """On standard error, which leaves standard output to the results."""
    console = Console(stderr=True, highlight=False)
    if not shown or not console.is_interactive:
        yield _Lines(console, tasks, start, budget) if shown else Progress()
        return
    table = _LiveTable(console, tasks, start, budget)
    table._due = 0.0
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as table.live:
        yield table
