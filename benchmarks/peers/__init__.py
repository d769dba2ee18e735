"""The libraries that Tilewright is compared with. Each module has `contenders(row, data, threads)`."""

from __future__ import annotations

import importlib
import importlib.metadata
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.workloads import Array, Data, Row

_DISTRIBUTIONS = {
    "pytorch": ("torch",),
    "onnx_runtime": ("onnxruntime", "onnx"),
    "xnnpack": ("ai-edge-litert",),
    "ncnn": ("ncnn",),
    "open_vino": ("openvino", "onnx", "onnxruntime"),
}


class Contender(NamedTuple):
    """One way of one library to compute a row. After `run`, `is_right` compares its result with the NCHW one given."""

    library: str
    variant: str
    run: Callable[[], object]
    is_right: Callable[[Array], bool]


def installed() -> dict[str, str]:
    """The version of each peer that is here."""
    versions = {}
    for peer, names in _DISTRIBUTIONS.items():
        try:
            versions[peer] = [importlib.metadata.version(name) for name in names][0]
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def contenders(row: Row, data: Data, threads: int) -> Iterator[Contender]:
    for peer in installed():
        yield from importlib.import_module(f"benchmarks.peers.{peer}").contenders(row, data, threads)
