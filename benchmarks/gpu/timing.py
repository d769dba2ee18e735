"""Timing work on a card, called as it is and replayed from a CUDA graph."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeAlias

import tilewright as tw
from benchmarks.timing import alternate

OURS, GRAPH = "Tilewright", "CUDA graph"
PEERS = "PyTorch", "torch.compile", GRAPH
_CALLS = 10  # enqueued between two waits

Run: TypeAlias = Callable[[], Any]
Key: TypeAlias = tuple[str, str]  # a library, and a variant such as the layout


def has_cuda() -> bool:
    try:
        import torch
    except ImportError:
        raise tw.Error("the GPU benchmark checks values with PyTorch: pip install -e '.[bench]'") from None
    return torch.cuda.is_available()


def side_by_side(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> None:
    """Compiling takes most of the time, so the caches are filled beforehand. Failures show again later."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")) as pool:
        for arguments in calls:
            pool.submit(function, *arguments)


def batched(run: Run, wait: Run) -> Run:
    def calls() -> None:
        for _ in range(_CALLS):
            run()
        wait()

    return calls


def captured(run: Run) -> Run:
    """The same calls as `batched` makes."""
    import torch

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batched(run, lambda: None)()

    def replay(keeping_its_tensors: Run = run) -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


def both_ways(library: str, variant: str, run: Run) -> dict[Key, Run]:
    """A peer in a graph counts as a library of its own."""
    import torch

    in_graph = (OURS, f"{variant} in a graph") if library == OURS else (GRAPH, f"{variant} {library}")
    return {(library, variant): batched(run, torch.cuda.synchronize), in_graph: captured(run)}


def compare(runs: Mapping[Key, Run], rounds: int) -> dict[str, Any]:
    """Each library in its fastest variant. Every run is a batch of calls."""
    timings = {key: timing.seconds / _CALLS for key, timing in alternate(runs, rounds, 0.004).items()}
    best: dict[str, dict[str, Any]] = {}
    for (library, variant), seconds in sorted(timings.items(), key=lambda item: item[1]):
        best.setdefault(library, {"variant": variant, "seconds": seconds})
    ours, fastest = best.pop(OURS), next(iter(best), None)
    return {
        "ours": ours,
        "peers": best,
        "fastest_peer": fastest,
        "ratio": best[fastest]["seconds"] / ours["seconds"] if fastest else None,
        "variants": {" ".join(key): seconds for key, seconds in timings.items()},
    }


def time_cells(result: Mapping[str, Any]) -> list[str]:
    """Ours, each peer's, and the ratio."""
    times = [timing and timing["seconds"] * 1e6 for timing in (result["ours"], *map(result["peers"].get, PEERS))]
    cells = [f"{time:.{int(time < 100)}f}" if time else "" for time in times]
    return [*cells, f"{result['ratio']:.2f}x" if result["ratio"] else ""]
