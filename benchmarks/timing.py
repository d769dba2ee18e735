"""Timing several contenders fairly in one process."""

from __future__ import annotations

import contextlib
import ctypes
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Timing(NamedTuple):
    seconds: float
    page_faults: float  # in one call


def keep_freed_memory() -> None:
    """Otherwise glibc hands large blocks back to the system, and a peer that allocates faults on every page again."""
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def wait_until_idle(patience: float = 0.5) -> None:
    """Thread pools spin for a while after their last job, on the cores that the next contender needs."""
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.005)  # longer than a scheduler tick, at which other threads' time is added up
        if time.process_time() - before < 0.001:
            return


def time_alone(run: Callable[[], object], seconds: float) -> Timing:
    """The median of the calls that fit into `seconds`, after some that wake the threads and fill the caches."""
    wait_until_idle()
    warm = time.perf_counter() + seconds / 4
    while time.perf_counter() < warm:
        run()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < seconds or len(stamps) < 3:
        run()
        stamps.append(time.perf_counter())
    times = [end - start for start, end in zip(stamps, stamps[1:], strict=False)]
    return Timing(statistics.median(times), (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / len(times))


def alternate(runs: Mapping[Key, Callable[[], object]], rounds: int, seconds: float) -> dict[Key, Timing]:
    """Medians over rounds in which the contenders take turns, so that a slow spell of the machine hits all of them."""
    samples: dict[Key, list[Timing]] = {key: [] for key in runs}
    for number in range(rounds):
        for key in reversed(list(runs)) if number % 2 else runs:
            samples[key].append(time_alone(runs[key], seconds))
    return {key: Timing(*map(statistics.median, zip(*each, strict=True))) for key, each in samples.items()}
