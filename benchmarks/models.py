"""Time whole networks beside ONNX Runtime. TILEWRIGHT_NUM_THREADS sets the threads of both."""

from __future__ import annotations

import argparse
import functools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import tilewright as tw
from benchmarks.peers.onnx_runtime import bound_session
from benchmarks.timing import alternate, keep_freed_memory
from benchmarks.workloads import aligned
from tilewright.compiler import compile_program
from tilewright.declare import program_of
from tilewright.runtime.roofline import describe_hardware
from tilewright.runtime.support import thread_count
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.lookup import DEFAULT_ORIGIN

NAMES = ("resnet18", "unet", "dcgan")
_TOLERANCE = 1e-4  # of the largest output
_PEER = "ONNX Runtime"


def _exported(name: str, folder: Path) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        from benchmarks.networks import export_named

        export_named(name, path)
    return path


def measure(path: Path, rounds: int, budget: float | None) -> dict[str, Any]:
    """A schedule file beside the model is timed too; with a `budget`, the tuner writes or improves it first."""
    start = time.perf_counter()
    op = tw.from_onnx(path)
    kernels = {"default": compile_program(program_of(op), resolve_target("cpu"), {}, DEFAULT_ORIGIN, cache=False)}
    cold = time.perf_counter() - start
    schedule = path.with_suffix(".toml")
    if budget:
        kernels["tuned"] = tw.tune(op, budget=budget, options={"output": schedule})
    elif schedule.exists():
        kernels["tuned"] = tw.compile(op, schedule=schedule)

    shape: Any = kernels["default"].inputs[0].shape
    x = aligned(np.random.default_rng(0).standard_normal(shape, np.float32))
    want = aligned(np.full_like(kernels["default"](x), np.nan))
    runs: dict[str, Callable[[], object]] = {_PEER: bound_session(str(path), [x], want, thread_count())}
    runs[_PEER]()
    errors = {}
    for name, kernel in kernels.items():
        runs[name] = functools.partial(kernel, x, out=(out := aligned(np.full_like(want, np.nan))))
        runs[name]()
        errors[name] = float(np.abs(out - want).max() / np.abs(want).max())
        if not errors[name] <= _TOLERANCE:
            raise AssertionError(
                f"{path.stem} ({name}) differs from {_PEER} by {errors[name]:.1e} of its largest output"
            )
    seconds = {name: timing.seconds for name, timing in alternate(runs, rounds, 0.1).items()}
    ratios = {name: seconds[_PEER] / seconds[name] for name in kernels}
    return {"name": path.stem, "compile_seconds": cold, "seconds": seconds, "ratios": ratios, "errors": errors}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES, help="resnet18 downloads its weights")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="also tune each model for this long")
    parser.add_argument("--folder", type=Path, help="keep the exported models and tuned schedules here, and reuse them")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure")
    arguments = parser.parse_args(argv)
    keep_freed_memory()
    machine = describe_hardware(resolve_target("cpu"))
    print(f"{machine}; {_PEER} {onnxruntime.__version__}\n")
    print(f"{'model':10}{'schedule':10}{'compile s':>10}{'ours ms':>10}{'peer ms':>10}{'ratio':>8}{'error':>10}")
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.models:
            results.append(result := measure(_exported(name, folder), max(arguments.rounds, 1), arguments.tune))
            for kind, ratio in result["ratios"].items():
                cold = f"{result['compile_seconds']:.1f}" * (kind == "default")
                times = "".join(f"{result['seconds'][each] * 1e3:10.2f}" for each in (kind, _PEER))
                print(f"{name:10}{kind:10}{cold:>10}{times}{ratio:8.2f}{result['errors'][kind]:10.0e}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, "machine": machine, "models": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
