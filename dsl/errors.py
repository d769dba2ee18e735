"""The errors a user can cause, and where in their code they did."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

# The layers sit in the package when installed, and beside it in a checkout.
_LAYER_PARENT = os.path.dirname(os.path.dirname(__file__))
_OWN_FOLDERS = tuple(
    os.path.join(_LAYER_PARENT, layer, "") for layer in ("dsl", "runtime", "schedules", "codegen", "tilewright")
) + ((os.path.join(_LAYER_PARENT, ""),) if os.path.exists(os.path.join(_LAYER_PARENT, "py.typed")) else ())


class Error(Exception):
    """A mistake in an op, a schedule, an argument or a file. `where` is its "file:line", if it has one."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(message, where)
        self.message = message
        self.where = where

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.where else self.message


class ScheduleError(Error):
    """A directive that does not fit its stage or target, or that would change the result."""

    stage: str | None = None


@contextmanager
def blame(stage: str, where: str | None = None) -> Iterator[None]:
    """Say which stage and line a refusal is about, unless it already says."""
    try:
        yield
    except ScheduleError as error:
        if error.stage is not None:
            raise
        blamed = ScheduleError(f"stage {stage!r}: {error.message}", where)
        blamed.stage = stage
        raise blamed from None


def is_users_file(filename: str) -> bool:
    return not filename.startswith((*_OWN_FOLDERS, "<frozen")) and not filename.endswith("contextlib.py")


def user_line() -> str | None:
    """The "file:line" of the innermost caller outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def suggest(name: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `name`: the closest choice, then all of them."""
    known = list(choices)
    close = difflib.get_close_matches(str(name), known, n=1, cutoff=0.5)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    listed = ", ".join(known[:40]) + (", ..." if len(known) > 40 else "")
    return f"{guess}Choose from: {listed}." if known else "There are none."
