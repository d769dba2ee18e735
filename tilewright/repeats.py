"""Recognising a direct call that an op has had before, without tracing it."""

from __future__ import annotations

import os
import struct
import types
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from tilewright.dsl.handles import Tensor, array_of
from tilewright.dsl.spec import quantisation_of
from tilewright.kept import Kept
from tilewright.runtime.arguments import is_device_array
from tilewright.schedules.builder import Schedule, directives_of
from tilewright.schedules.toml_text import MAX_FILE_BYTES
from tilewright.watch import is_op

_EXACT = frozenset({type(None), bool, int, str})
_NO_ARRAYS = frozenset({float, tuple, list, Tensor})  # the usual ones, to save asking
_FOLDER_SETTINGS = "TILEWRIGHT_CACHE", "XDG_CACHE_HOME", "HOME"  # these say where schedule files are


class Unlike(Exception):
    """An argument that cannot be told equal to an earlier one."""


class Likeness:
    """`key` is equal for calls that differ only in the contents of their arrays."""

    def __init__(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.values = (*args, *keywords.values())
        self.array_places: list[int] = []
        self.functions: tuple[Any, ...] = ()  # among the attributes, to be watched as the op's own function is
        parts: list[Any] = [*keywords]
        for place, value in enumerate(self.values):
            kind = type(value)
            if kind in _EXACT:
                parts.append((kind, value))
            elif kind is np.ndarray:
                parts.append((value.shape, value.dtype))
                self.array_places.append(place)
            elif kind not in _NO_ARRAYS and _is_array(value, is_tensor=place < len(args)):
                parts.append((kind, value.shape, value.dtype, str(getattr(value, "device", ""))))
                self.array_places.append(place)
            else:
                parts.append(self._by_value(value))
        self.key = tuple(parts)

    def _by_value(self, value: Any) -> Any:
        """Stricter than ==, to which 1, 1.0 and True are alike, and so are 0.0 and -0.0."""
        kind = type(value)
        if kind in _EXACT:
            return kind, value
        if kind is float:
            return kind, struct.pack("d", value)
        if kind is tuple or kind is list:
            return kind, *map(self._by_value, value)
        if kind is Tensor:  # weakly, as a constant may be large and used once
            return kind, weakref.ref(array_of(value)), quantisation_of(value)
        if kind is Schedule:
            return kind, *directives_of(value).items()
        if kind is dict:
            return kind, *map(self._by_value, value.items())
        if isinstance(value, np.number | np.bool_):
            return kind, value.dtype, value.tobytes()
        if isinstance(value, np.dtype | PurePath) or kind is type and issubclass(value, np.generic):
            return kind, value
        if kind is types.FunctionType or is_op(value):
            self.functions += (value,)
            return kind, len(self.functions)
        raise Unlike


def _is_array(value: Any, *, is_tensor: bool) -> bool:
    if isinstance(value, np.generic):
        return is_tensor
    if hasattr(type(value), "__dlpack__"):
        return isinstance(getattr(value, "shape", None), tuple) and isinstance(getattr(value, "dtype", []), Hashable)
    return is_device_array(value)


def _may_be_read(path: str) -> bool:
    """Reading a pipe would empty it."""
    return not os.path.exists(path) or os.path.isfile(path) and os.path.getsize(path) <= MAX_FILE_BYTES


def _content(path: str) -> bytes | None:
    """Not its size and time, which an edit can leave as they were."""
    if not os.access(path, os.F_OK):  # the usual case, and quicker than an exception
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None


class Files:
    """The schedule files that a call consults, as they were when this was made."""

    def __init__(self, paths: Iterable[os.PathLike[str]]) -> None:
        self._settings = [*map(os.environ.get, _FOLDER_SETTINGS)]
        self._paths = [*map(os.fspath, paths)]
        self._contents = [*map(_content, self._paths)] if all(map(_may_be_read, self._paths)) else None

    def are_unchanged(self) -> bool:
        if self._contents is None or [*map(os.environ.get, _FOLDER_SETTINGS)] != self._settings:
            return False
        return [*map(_content, self._paths)] == self._contents


class Repeat(NamedTuple):
    """How to run a call like an earlier one."""

    kept: Kept
    files: Files
    places: list[int]  # of the kernel's inputs among the call's values
    twins: list[tuple[int, int]]  # places that held the same array, so that it is unknown which input is which

    def fits(self, values: Sequence[Any]) -> bool:
        return (not self.twins or all(values[a] is values[b] for a, b in self.twins)) and self.files.are_unchanged()


def repeat_of(like: Likeness, kept: Kept, files: Files, inputs: Sequence[Any], attributes: Iterable[Any]) -> Repeat:
    """Raises Unlike unless the call's arrays are just the kernel's `inputs`: an attribute counts by its contents."""
    first = {id(like.values[place]): place for place in reversed(like.array_places)}
    passed = sorted(id(like.values[place]) for place in like.array_places)
    if passed != sorted(map(id, inputs)) or any(id(value) in first for value in attributes):
        raise Unlike
    pairs = [(first[id(like.values[place])], place) for place in like.array_places]
    return Repeat(kept, files, [first[id(each)] for each in inputs], [(a, b) for a, b in pairs if a != b])
