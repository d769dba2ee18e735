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
from collections.abc import Callable, Iterator

from tilewright.runtime.targets import OpenClTarget, Target

_POLL_SECONDS = 0.004
_PATIENCE_SECONDS = 30.0  # then the holder is taken to be suspended


def is_gpu(target: Target) -> bool:
    return isinstance(target, OpenClTarget) and target.is_gpu


def _acquire(file: int, mode: int, give_up: Callable[[], bool]) -> None:
    for _ in range(int(_PATIENCE_SECONDS / _POLL_SECONDS)):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, mode | fcntl.LOCK_NB)
        if give_up():
            break
        time.sleep(_POLL_SECONDS)
    return None


@contextlib.contextmanager
def turn(target: Target, *, alone: bool, give_up: Callable[[], bool]) -> Iterator[None]:
    """Wait for the hardware that runs `target`. Once `give_up` is true, go ahead without waiting."""
    hardware = hashlib.sha256(target.name.encode()).hexdigest()[:8] if is_gpu(target) else "cpu"
    stem = os.path.join(tempfile.gettempdir(), f"tilewright-{os.getuid()}-{hardware}")
    with contextlib.ExitStack() as stack:
        gate, room = (os.open(f"{stem}.{name}", os.O_RDONLY | os.O_CREAT, 0o600) for name in ("gate", "lock"))
        stack.callback(os.close, gate)
        stack.callback(os.close, room)
        # Whoever waits for the room holds the gate, so that a stream of sharers cannot keep a timing out for ever.
        _acquire(gate, fcntl.LOCK_EX, give_up)
        _acquire(room, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, give_up)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield
