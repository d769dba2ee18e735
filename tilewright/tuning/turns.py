"""Taking turns on a machine or device: many may compile at once, but a timing runs alone.

File locks do this, so it holds between tuners, and between cluster workers that share a machine.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from typing import BinaryIO

from tilewright.runtime.targets import OpenClTarget, Target

_POLL_SECONDS = 0.002
_PATIENCE_SECONDS = 30.0  # then the holder is taken to be suspended


def is_gpu(target: Target) -> bool:
    return isinstance(target, OpenClTarget) and target.is_gpu


class Turn:
    """A place on the hardware that runs `target`. Once `give_up` is true, it is taken without waiting.

    Whoever waits for the room holds the gate. That keeps newcomers out, and tells those inside to make way.
    """

    def __init__(self, target: Target, *, alone: bool, give_up: Callable[[], bool]) -> None:
        hardware = hashlib.sha256(target.name.encode()).hexdigest()[:8] if is_gpu(target) else "cpu"
        self._stem = os.path.join(tempfile.gettempdir(), f"tilewright-{os.getuid()}-{hardware}")
        self._mode, self._give_up = fcntl.LOCK_EX if alone else fcntl.LOCK_SH, give_up

    def __enter__(self) -> Turn:
        with contextlib.ExitStack() as files:
            self._gate, self._room = (files.enter_context(open(f"{self._stem}.{n}", "a+b")) for n in ("gate", "lock"))
            self.queue_again()
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def is_wanted(self) -> bool:
        """Whether somebody is waiting for this place."""
        is_free = _try(self._gate, fcntl.LOCK_SH)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        return not is_free

    def queue_again(self) -> None:
        fcntl.flock(self._room, fcntl.LOCK_UN)
        for file, mode in (self._gate, fcntl.LOCK_EX), (self._room, self._mode):
            for _ in range(int(_PATIENCE_SECONDS / _POLL_SECONDS)):
                if _try(file, mode) or self._give_up():
                    break
                time.sleep(_POLL_SECONDS)
        fcntl.flock(self._gate, fcntl.LOCK_UN)


def _try(file: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
