"""The numbers that tell axes apart. Later ones are greater, and no two processes give out the same."""

from __future__ import annotations

import itertools
import os

_STEP = 1 << 64  # the low bits are a random mark of the process


class _Serials:
    def __init__(self) -> None:
        self._restart(0)
        os.register_at_fork(after_in_child=lambda: self._restart(self.fresh()))

    def _restart(self, after: int) -> None:
        self._count = itertools.count((after // _STEP + 1) * _STEP + int.from_bytes(os.urandom(8)), _STEP)

    def fresh(self) -> int:
        return next(self._count)

    def continue_after(self, serial: int) -> None:
        """Take in a number from another process. It cannot be changed, since the order decides normal forms."""
        if serial >= self.fresh():
            self._restart(serial)


SERIALS = _Serials()
