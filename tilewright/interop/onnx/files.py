"""Get a model from a file, bytes or a message, and the data of its tensors."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx.inliner

from tilewright.dsl.errors import Error
from tilewright.dsl.spec import as_extents
from tilewright.runtime.files import as_path


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto
    path: Path | None = None

    @property
    def name(self) -> str:
        return self.model.graph.name if self.path is None else self.path.stem

    def __str__(self) -> str:
        return "the model" if self.path is None else str(self.path)

    def array(self, tensor: onnx.TensorProto) -> npt.NDArray[Any]:
        if onnx.external_data_helper.uses_external_data(tensor):
            content = self._external({entry.key: entry.value for entry in tensor.external_data})
            tensor = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content)
        try:
            data = np.asarray(onnx.numpy_helper.to_array(tensor), order="C")
        except (KeyError, TypeError, ValueError):
            data = None
        if data is None or data.shape != tuple(tensor.dims):
            raise Error(f"data that does not fill the shape {tuple(tensor.dims)}")
        as_extents(data.shape)
        data.flags.writeable = False
        return data

    def _external(self, where: dict[str, str]) -> bytes:
        """onnx's own reader refuses links, of which a download cache is made."""
        if self.path is None:
            raise Error("external data that is not loaded: pass the path of the file")
        location = where.get("location", "")
        try:
            real = Path(os.path.realpath(self.path.parent / location))
            # A model from a stranger must not make other files its weights.
            folders = os.path.realpath(self.path.parent), os.path.dirname(os.path.realpath(self.path))
            if not any(map(real.is_relative_to, folders)):
                raise Error(f"external data in {location!r}, which must lie in the folder of the model")
            if not real.is_file():
                raise Error(f"external data in {location!r}, which is missing: it belongs beside the model")
            size, offset = real.stat().st_size, int(where.get("offset", 0))
            length = int(where.get("length", size - offset))
            if not 0 <= offset <= offset + length <= size:
                raise Error(f"external data in {location!r}, which is cut short: export or download it again")
            with real.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except (OSError, ValueError) as error:
            raise Error(f"external data in {location!r}, which cannot be read: {error}") from None


def open_model(given: Any) -> Source:
    """With its local functions expanded."""
    path = None
    if isinstance(given, onnx.ModelProto):
        model = given
    elif isinstance(given, bytearray | memoryview) or isinstance(given, bytes) and not os.path.isfile(given):
        model = _parsed(bytes(given), "the data given")
    else:
        path = as_path(given)
        try:
            model = _parsed(path.read_bytes(), str(path))
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
    source = Source(model, path)
    if not _is_text(model):
        raise Error(f"{source} is damaged: a name in it is not UTF-8 text")
    if not model.graph.output:
        raise Error(f"{source} is not an ONNX model, or has no outputs")
    try:
        return Source(onnx.inliner.inline_local_functions(model), path) if model.functions else source
    except Exception as error:
        raise Error(f"the functions of {source} cannot be expanded: {error}") from None


def _parsed(content: bytes, shown: str) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(content)
    except Exception:  # protobuf's errors differ between its implementations
        raise Error(f"{shown} is not an ONNX model, or is cut short: export or download it again") from None


def _is_text(message: Any) -> bool:
    """Protobuf gives bytes for a string that it cannot decode."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            value = getattr(message, field.name)
            is_single = isinstance(value, str | bytes) or hasattr(value, "DESCRIPTOR")
            items = [value] * message.HasField(field.name) if is_single else value
            if not all(isinstance(item, str) or not isinstance(item, bytes) and _is_text(item) for item in items):
                return False
    return True
