"""One row on the CPU: Tilewright and its peers, checked and then timed in turns."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers
from benchmarks.peers import Contender
from benchmarks.timing import Timing, alternate
from benchmarks.workloads import Array, Call, Row, agrees, aligned, call_of, data_of, from_layout
from tilewright.runtime.kernel import artifact_of
from tilewright.runtime.roofline import copy_rate, fma_rate
from tilewright.runtime.support import thread_count
from tilewright.runtime.target_names import resolve_target

Key = tuple[str, str]  # a library and its variant
Timings = dict[Key, Timing]

OURS = "Tilewright"
# A library's variant that is this much slower than its best one in the first round is not timed again.
_HOPELESS = 1.5


class Effort(NamedTuple):
    rounds: int
    seconds: float  # of one contender's turn


FULL, QUICK = Effort(7, 0.03), Effort(3, 0.012)


def bound_call(kernel: Any, call: Call, shape: tuple[int, ...]) -> tuple[functools.partial[Any], Array]:
    """A call that writes into an output made beforehand, and that output in NCHW order."""
    layout, dtype = call.attributes.get("layout", "NCHW"), call.inputs[0].dtype
    shape = (shape[0], *shape[2:], shape[1]) if layout == "NHWC" else shape
    out = aligned(np.full(shape, np.nan if dtype.kind == "f" else 113, dtype))
    return functools.partial(kernel, *call.inputs, out=out), from_layout(out, layout)


def _limit(row: Row, threads: int) -> dict[str, float]:
    """The rates are measured beside each row: they drift, and that of a copy depends on which cache it fits."""
    flops = fma_rate(resolve_target("cpu"), threads) if row.flops else 0.0
    copied = copy_rate(resolve_target("cpu"), threads, row.bytes)
    seconds = max(row.flops / flops if flops else 0.0, row.bytes / copied)
    return {"fma_flops_per_second": flops, "copy_bytes_per_second": copied, "seconds": seconds}


def time_the_hopeful(runs: Mapping[Key, Callable[[], object]], effort: Effort) -> tuple[Timings, Timings]:
    """The timings of the variants that may be their library's best or are NCHW, and those of all."""
    first = alternate(runs, 1, effort.seconds)
    hopeful = {
        key: run
        for key, run in runs.items()
        if key[1] == "NCHW"
        or first[key].seconds <= _HOPELESS * min(each.seconds for other, each in first.items() if other[0] == key[0])
    }
    final = alternate(hopeful, effort.rounds, effort.seconds)
    return final, first | final


def measure(row: Row, effort: Effort, with_peers: bool, precision: str = "exact") -> dict[str, Any]:
    data, threads = data_of(row), thread_count()
    entrants: list[Contender] = []
    builds = {}
    for layout in row.layouts:
        call, start = call_of(row, data, layout), time.perf_counter()
        kernel = call.compile(precision=precision)
        run, out = bound_call(kernel, call, row.out_shape)
        builds[layout] = {"compile_seconds": time.perf_counter() - start, "origin": artifact_of(kernel).schedule_origin}
        entrants.append(Contender(OURS, layout, run, functools.partial(agrees, out)))
    entrants += peers.contenders(row, data, threads) if with_peers else ()
    call = call_of(row, data)
    want = call.op.reference(*call.inputs, *call.constants, **call.attributes)

    runs, wrong = {}, []
    for library, variant, run_once, is_right in entrants:
        run_once()
        if is_right(want):
            runs[library, variant] = run_once
        elif library == OURS:
            raise AssertionError(f"the {variant} kernel's result differs from the reference")
        else:
            wrong.append(f"{library} {variant}")
    final, timings = time_the_hopeful(runs, effort)

    best: dict[str, dict[str, Any]] = {}
    for (library, variant), timing in sorted(final.items(), key=lambda item: item[1]):
        best.setdefault(library, {"variant": variant, **timing._asdict()})
    ours, limit = best.pop(OURS), _limit(row, threads)
    fastest = next(iter(best), None)
    in_nchw = [timing.seconds for (library, variant), timing in final.items() if library != OURS and variant == "NCHW"]
    return {
        "name": row.name,
        "row": vars(row),
        "flops": row.flops,
        "bytes": row.bytes,
        "ours": ours,
        "builds": builds,
        "peers": best,
        "fastest_peer": fastest,
        "ratio": best[fastest]["seconds"] / ours["seconds"] if fastest else None,
        "nchw_ratio": min(in_nchw) / final[OURS, "NCHW"].seconds if in_nchw and len(row.x) == 4 else None,
        "limit": limit,
        "share_of_limit": limit["seconds"] / ours["seconds"],
        "variants": {" ".join(key): timing.seconds for key, timing in timings.items()},
        "wrong_peers": wrong,
    }
