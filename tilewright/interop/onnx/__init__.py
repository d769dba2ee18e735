"""ONNX models as ops. The `onnx` package is imported only when a model is read."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.declare import Op
from tilewright.dsl.errors import Error

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["from_onnx"]


def from_onnx(
    path: str | os.PathLike[str] | bytes | ModelProto,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Op:
    """The op that an ONNX file, its bytes or a model in memory computes. Its tensors default to the declared specs.

    `inputs` and `outputs` name values at which to cut the model, for the part between them.
    """
    if importlib.util.find_spec("onnx") is None:
        raise Error("reading ONNX models needs the onnx package: pip install 'tilewright[onnx]'")
    from tilewright.interop.onnx.model import Model
    from tilewright.interop.onnx.reader import read_network

    return Model(read_network(path, inputs, outputs))
