"""How a compile is run, apart from what it produces."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.dsl.errors import Error, suggest

_WATCHES = ("print", "verify", "time")
_paused = False


def watched_passes() -> frozenset[str]:
    """What TILEWRIGHT_PASSES asks to be done for each pass. Such a compile takes nothing from the cache."""
    words = frozenset(os.environ.get("TILEWRIGHT_PASSES", "").lower().replace(",", " ").split()) - {"0"}
    for word in words - {*_WATCHES, "1", "all"}:
        raise Error(f"TILEWRIGHT_PASSES cannot hold {word!r}. {suggest(word, ['all', *_WATCHES])}")
    return frozenset(_WATCHES) if words & {"1", "all"} else words


@contextmanager
def collector_paused() -> Iterator[None]:
    """The passes make many objects and little cyclic garbage, so that looking for it would take an eighth of them."""
    global _paused
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _paused
    if _paused:
        gc.enable()
        _paused = False


os.register_at_fork(after_in_child=_resume)  # the thread that would have done so is not in the child
