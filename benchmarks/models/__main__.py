"""Time whole networks beside their peers. TILEWRIGHT_NUM_THREADS sets the threads of all."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import report
from benchmarks.cpu import OURS
from benchmarks.models import contenders, files, networks
from benchmarks.timing import alternate, keep_freed_memory
from tilewright.runtime.roofline import describe_hardware
from tilewright.runtime.target_names import resolve_target

_THROUGH_TORCH = ("resnet50", "mobilenet_v2", "distilgpt2", "unet")
# Of the largest output. In int8, a value near a tie is stored a step apart, and later layers carry that on.
_TOLERANCE, _INT8_TOLERANCE = 2e-4, 0.1
_COLUMNS = {"Model": -16, "Compile, s": 10, "Error": 6, "Ours, ms": 9, "Peers, ms": -40, "Ratio": 6}


def measure(name: str, entrants: contenders.Contenders, rounds: int) -> dict[str, Any]:
    got, want, *_ = (np.array(np.asarray(run())) for run in entrants.runs.values())
    error = float(np.abs(got - want).max() / np.abs(want).max())
    if not error <= (_INT8_TOLERANCE if name.endswith("int8") else _TOLERANCE):
        raise AssertionError(f"{name} differs from its peer by {error:.1e} of its largest output")
    peers = {each: timing.seconds for each, timing in alternate(entrants.runs, rounds, 0.1).items()}
    seconds = peers.pop(OURS)
    figures = {"compile_seconds": entrants.compile_seconds, "error": error, "seconds": seconds, "peers": peers}
    return {"name": name, **figures, "ratio": min(peers.values()) / seconds}


def _table_line(result: dict[str, Any]) -> str:
    peers = ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in result["peers"].items())
    ours = f"{result['compile_seconds']:.1f}", f"{result['error']:.0e}", f"{result['seconds'] * 1e3:.2f}"
    return report.line([result["name"], *ours, peers, f"{result['ratio']:.2f}x"], _COLUMNS)


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=files.NAMES, help="most of them download their weights")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--torch", action="store_true", help="through torch.compile, not from ONNX files")
    mode.add_argument("--tune", type=float, metavar="SECONDS", help="tune each model for this long")
    parser.add_argument("--precision", choices=("exact", "fast"), default="fast")
    parser.add_argument("--folder", type=Path, help="keep the models and tuned schedules here, and reuse them")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure")
    arguments = parser.parse_args(argv)
    arguments.models = arguments.models or (_THROUGH_TORCH if arguments.torch else files.NAMES)
    if arguments.torch and not set(arguments.models) <= set(networks.NAMES):
        parser.error(f"with --torch, the models are {', '.join(networks.NAMES)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments, results = _arguments(argv), []
    keep_freed_memory()
    machine = describe_hardware(resolve_target("cpu"))
    print(machine, report.header(_COLUMNS), sep="\n\n", flush=True)
    # With a cache of its own, every compile is cold.
    with tempfile.TemporaryDirectory() as temporary, mock.patch.dict(os.environ, TILEWRIGHT_CACHE=temporary):
        folder = arguments.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.models:
            if arguments.torch:
                entrants = contenders.through_torch(name, arguments.precision)
            else:
                entrants = contenders.from_onnx(name, folder, arguments.precision, arguments.tune)
            results.append(measure(name, entrants, max(arguments.rounds, 1)))
            print(_table_line(results[-1]), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 2, "machine": machine, "models": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
