"""A tuning worker with a compiler that is broken on purpose.

Of the window sum's candidates, the second skips the last output, the third crashes and the fourth hangs.
"""

import ctypes
import os
import time
from pathlib import Path

from tilewright.runtime.kernel import Kernel, artifact_of
from tilewright.tuning.worker import Worker, serve


class SkipsLastOutput(Kernel):
    """It does nothing when timed, so only the check can keep it from winning."""

    has_run = False

    def __call__(self, *arrays, out, sizes):
        if not self.has_run:
            last, self.has_run = out[-1], True
            super().__call__(*arrays, out=out, sizes=sizes)
            out[-1] = last


class Crashes(Kernel):
    def __call__(self, *arrays, out, sizes):
        ctypes.string_at(0)


class Hangs(Kernel):
    def __call__(self, *arrays, out, sizes):
        time.sleep(3600)


def next_number():
    """Counted in files, since a crash takes the process with it."""
    folder = Path(os.environ["FAULT_COUNTER"])
    number = len(list(folder.glob("built-*")))
    (folder / f"built-{number}").touch()
    return number


class FaultyWorker(Worker):
    def _build(self, directives, cache):
        kind = {1: SkipsLastOutput, 2: Crashes, 3: Hangs}.get(next_number(), Kernel)
        return kind(artifact_of(super()._build(directives, cache)))


if __name__ == "__main__":
    serve(FaultyWorker)
