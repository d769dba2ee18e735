"""NumPy's .npy and .npz files."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewright.cli.outputs import is_folder, output_path
from tilewright.dsl.dtypes import restore_bfloat16
from tilewright.dsl.errors import Error
from tilewright.runtime.files import as_path, write_atomically
from tilewright.runtime.memory import HostArray


def load_array(path: str) -> HostArray:
    file_path = as_path(path)
    try:
        with file_path.open("rb") as file:
            array: HostArray = np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[no-untyped-call, unused-ignore]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # NumPy lets the errors of Python's own parser through
        raise Error(f"{path} is not an array that numpy.save wrote: {error}") from None
    return restore_bfloat16(array)


def _npy(array: HostArray) -> bytes:
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def _npz(arrays: Mapping[str, HostArray]) -> bytes:
    """np.savez would take a result named `file` or `allow_pickle` for its own parameter."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name.encode(errors='backslashreplace').decode()}.npy", _npy(array))
    return content.getvalue()


def _is_archive(paths: Sequence[Path]) -> bool:
    return len(paths) == 1 and paths[0].suffix.lower() == ".npz"


def result_paths(names: Sequence[str], given: Sequence[str]) -> list[Path]:
    """A file for each result, or one .npz for all."""
    if len(given) == 1 and is_folder(given[0]):
        given = [given[0]] * len(names)
    if len(given) == len(names):
        return [output_path(text, f"{name}.npy") for text, name in zip(given, names, strict=True)]
    if not _is_archive(paths := list(map(as_path, given))):
        raise Error(f"the results are {', '.join(names)}: give one --output for each, a single .npz file, or a folder")
    return paths


def save_arrays(arrays: Mapping[str, HostArray], paths: Sequence[Path]) -> None:
    if _is_archive(paths):
        write_atomically(paths[0], _npz(arrays))
        return
    for path, array in zip(paths, arrays.values(), strict=True):
        write_atomically(path, _npy(array))
