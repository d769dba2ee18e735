"""Making up inputs for a kernel, and timing its calls."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.compiler import as_typical
from tilewright.dsl.dtypes import DType, is_float
from tilewright.dsl.errors import Error
from tilewright.dsl.index import Index, Var, evaluate_index
from tilewright.runtime.artifact import CpuCode
from tilewright.runtime.kernel import Kernel, artifact_of, time_steps
from tilewright.runtime.memory import HostArray, empty_aligned
from tilewright.runtime.profiling import Profile, summarise

# Whole numbers may be indices. They are drawn below each of these limits in turn, until the op accepts them.
INTEGER_LIMITS = (None, 4, 1)
LONG_CALL_SECONDS = 0.05
_ENOUGH_SECONDS = 0.02  # of samples, after which one more is no longer cheap
_TURN_SECONDS = 0.003
LEAST_ROUNDS = 3
_SHORTEST_SAMPLE = 2e-4  # seconds; quicker kernels are called several times between two readings of the clock


def typical_sizes(sizes: Sequence[Var], given: Mapping[str, int] | None) -> dict[str, int]:
    """A checked value for each of `sizes`."""
    values = as_typical(sizes, given)
    if missing := [var.name for var in sizes if var.name not in values]:
        example = f"--size {missing[0]}=224 or, in Python, sizes={{{missing[0]!r}: 224}}"
        raise Error(f"timing needs a typical value for {', '.join(missing)}: give {example}")
    return values


def value_of(extent: Index, sizes: Mapping[str, int]) -> int:
    return int(evaluate_index(extent, {var: sizes[var.name] for var in extent.variables}))


def random_array(shape: tuple[int, ...], dtype: DType, seed: int = 0, limit: int | None = None) -> HostArray:
    array, random = empty_aligned(shape, dtype), np.random.default_rng(seed)
    if is_float(dtype):
        array[...] = random.standard_normal(shape, np.float32)
    elif dtype.kind == "b" or limit:
        array[...] = random.integers(0, limit or 2, shape)
    else:
        array[...] = random.integers(-128 * (dtype.kind == "i"), 256 - 128 * (dtype.kind == "i"), shape)
    return array


def place(kernel: Kernel, array: HostArray) -> Any:
    """`array` in the memory that `kernel` works on, so that no timed call pays for a transfer."""
    if isinstance(artifact_of(kernel).code, CpuCode):
        return array
    from tilewright.runtime.opencl.arrays import to_device

    return to_device(array, kernel.target)


class Stopwatch:
    """A kernel with its arguments in place."""

    def __init__(self, kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Mapping[str, int]) -> None:
        self._kernel, self._inputs, self._sizes = kernel, inputs, sizes or None
        self._out = tuple(outputs) if artifact_of(kernel).signature.returns_tuple else outputs[0]
        self._queue = getattr(outputs[0], "queue", None)
        self._batch = 1

    def sample(self) -> float:
        """The seconds of one call."""
        kernel, inputs, out, sizes, batch = self._kernel, self._inputs, self._out, self._sizes, self._batch
        start = time.perf_counter()
        for _ in range(batch):
            kernel(*inputs, out=out, sizes=sizes)
        if self._queue is not None:
            self._queue.finish()
        elapsed = time.perf_counter() - start
        self._batch *= 1 + (elapsed < _SHORTEST_SAMPLE * (1 if self._queue is None else 5))
        return elapsed / batch

    def profile(self, seconds: float) -> Profile:
        return summarise(time_steps(self._kernel, tuple(self._inputs), {}, self._out, self._sizes, seconds))

    def step_seconds(self) -> tuple[tuple[str, float], ...]:
        """The stage and the time of each step, from as few calls as will do."""
        timeline = time_steps(self._kernel, tuple(self._inputs), {}, self._out, self._sizes, _ENOUGH_SECONDS)
        return tuple(zip([step.stage for step in timeline.artifact.steps or ()], timeline.seconds, strict=True))

    def samples(self, seconds: float) -> list[float]:
        """As many as fit into `seconds`. Short calls get several: the first finds the threads asleep."""
        end, found = time.perf_counter() + seconds, [self.sample()]
        found += [self.sample()] if found[0] < LONG_CALL_SECONDS else []
        while time.perf_counter() < end or len(found) < 6 and len(found) * min(found) < _ENOUGH_SECONDS:
            found.append(self.sample())
        return found


def running_times(watches: Sequence[Stopwatch]) -> Iterator[list[float]]:
    """The time of each after every further round. They take turns, so a slow spell of the machine hits all of them."""
    rounds: list[list[float]] = []
    order = list(range(len(watches)))
    while True:
        times = {position: min(watches[position].samples(_TURN_SECONDS)) for position in order}
        rounds.append([times[position] for position in range(len(watches))])
        order.reverse()
        # Within a round the machine is much the same for all, so each is judged by its ratio to that round's mean.
        logarithms = np.log(rounds)
        means = logarithms.mean(axis=1, keepdims=True)
        yield np.exp(np.median(logarithms - means, axis=0) + np.median(means)).tolist()


def in_turns(watches: Sequence[Stopwatch], seconds: float) -> list[float]:
    """The time of each after `seconds`, and at least three rounds."""
    end = time.perf_counter() + seconds
    later = itertools.islice(running_times(watches), LEAST_ROUNDS - 1, None)
    return next(times for times in later if time.perf_counter() >= end)
