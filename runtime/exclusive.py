"""Sections that no other thread, no fork and no Ctrl-C may come between. Every use of llvmlite is one."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Target machines and the JIT are shared. Holding the lock across a fork keeps the child from inheriting it locked.
_LOCK = threading.RLock()
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)
_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGALRM  # those whose handlers tend to raise


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Signals wait, since llvmlite would lose an exception in a `__del__`, or turn it into another.

    As a decorator it also covers the `__del__` of the function's locals.
    """
    with _LOCK, uninterrupted():
        yield


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals that arrive meanwhile are handled at the end."""
    arrived: dict[int, FrameType | None] = {}
    handlers = {}
    try:
        with contextlib.ExitStack() as restore:
            for number in _ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, arrived.__setitem__)
            yield
    finally:
        for number, handler in handlers.items():
            if number in arrived:
                handler(number, arrived[number])
