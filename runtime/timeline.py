"""How a runner tells the profiler when the steps of a call ran."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tilewright.runtime.artifact import Artifact

Span: TypeAlias = tuple[float, float]  # a step's start and end, in seconds since the first one began
_FEWEST_RUNS, _MOST_RUNS = 3, 2000


class Timeline:
    artifact: Artifact  # on a CPU, views may run other steps than dense arrays do
    sizes: tuple[int, ...]
    runs: list[list[Span]]
    _read: Callable[[], list[Span]]

    def note(self, artifact: Artifact, sizes: tuple[int, ...], read: Callable[[], list[Span]]) -> None:
        """Once a call has returned, `read` gives a span for each step."""
        self.artifact, self.sizes, self._read = artifact, sizes, read

    def sample(self, call: Callable[[], object], seconds: float) -> None:
        runs = self.runs = []
        end = time.perf_counter() + seconds
        while len(runs) < _FEWEST_RUNS or time.perf_counter() < end and len(runs) < _MOST_RUNS:
            call()
            runs.append(self._read())

    @property
    def seconds(self) -> list[float]:
        """For each step, the median of its times."""
        return [float(np.median([end - start for start, end in spans])) for spans in zip(*self.runs, strict=True)]
