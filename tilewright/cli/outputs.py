"""Where a command writes, and what it must not write over."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright.runtime.files import FileIdentity, as_path, identity_of

_records: list[set[FileIdentity]] = []


def is_folder(given: str) -> bool:
    """Also one that is yet to be made, as in `build/`."""
    return os.path.basename(given) in ("", os.curdir, os.pardir) or as_path(given).is_dir()


def output_path(given: str, usual_name: str) -> Path:
    return as_path(given) / usual_name.replace(os.sep, "_") if is_folder(given) else as_path(given)


def _note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _records:
        with contextlib.suppress(ValueError):  # a name that the opening itself will refuse
            _records[-1].add(identity_of(arguments[0]))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note_opening)


@contextlib.contextmanager
def noting_inputs() -> Iterator[set[FileIdentity]]:
    """Gathers the files that are read meanwhile.

    The arguments name only some: an op's file may import others or load weights, and a model may have external data.
    """
    _listen()
    inputs: set[FileIdentity] = set()
    modules = set(sys.modules)
    _records.append(inputs)
    try:
        yield inputs
    finally:
        _records.pop()
    for name in sys.modules.keys() - modules:  # an import may have opened only cached bytecode
        if source := getattr(sys.modules[name], "__file__", None):
            inputs.add(identity_of(source))
