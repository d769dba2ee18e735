"""The kernels that direct calls have compiled. The least recently used go when they take too much memory."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from tilewright.dsl.tensors import Constant, Program, topological
from tilewright.runtime.kernel import Kernel, artifact_of

MOST_BYTES = 256 << 20
_CODE_BYTES = 512 << 10  # about what the code, listings and expressions of a kernel take
_clock = itertools.count()


class Kept:
    """Holds a kernel until its room is needed."""

    def __init__(self, kernel: Kernel, program: Program) -> None:
        self._kernel: Kernel | None = kernel
        self._used = next(_clock)
        given = sum(array.data.nbytes for array in topological(program.outputs) if isinstance(array, Constant))
        packed = sum(data.nbytes for data in artifact_of(kernel).constants)
        self._bytes = _CODE_BYTES + given + 2 * packed  # a second copy is on the device, or in the code for views

    def use(self) -> Kernel | None:
        self._used = next(_clock)
        return self._kernel


# No lock, so none for a forked child to inherit: threads that race compile twice, or drop a kernel early.
_kept: dict[Hashable, Kept] = {}


def find(key: Hashable) -> Kept | None:
    return _kept.get(key)


def keep(key: Hashable, kernel: Kernel, program: Program) -> Kept:
    """The newest kernel stays, whatever its size."""
    newest = _kept.setdefault(key, Kept(kernel, program))
    total = newest._bytes
    for old_key, old in sorted(_kept.copy().items(), key=lambda item: -item[1]._used):
        if old is not newest:
            total += old._bytes
            if total > MOST_BYTES:
                _kept.pop(old_key, None)
                old._kernel = None
    return newest
