"""Places where jobs run. A local station is one worker process, which is replaced when it crashes or hangs."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from tilewright.dsl.errors import Error
from tilewright.runtime.cpus import why_not_runnable
from tilewright.runtime.roofline import describe_hardware
from tilewright.runtime.support import thread_count
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.tuning.problem import DROPPED, Job, Outcome, Parcel
from tilewright.tuning.turns import Turn, is_gpu

# A new interpreter that imports no `__main__`: the user's script needs no guard, and OpenCL survives no fork.
WORKER_COMMAND = ("-P", "-m", "tilewright.tuning.worker")
_MOST_WORKERS = 12
_SLICE_SECONDS = 0.005
_BRIEF_SECONDS = 0.5
_LONGEST_RUN_SECONDS = 15.0
_RUN_SECONDS = 3.0  # beyond what the kernel's own time explains
_DRIVER_SECONDS = 20.0  # OpenCL drivers finish compiling at the first launch


class Aborted(Exception):
    """The job was cut short, through no fault of its entrants."""


class StationLost(Aborted):
    """The station is gone for good."""


class Station(Protocol):
    def run(self, parcel: Parcel, job: Job) -> list[Outcome]:
        """One outcome for each entrant. Raises Error if the problem itself cannot be set up."""

    def limits(self, footprint: int) -> tuple[float, float]:
        """The hardware's rates of float operations and of copied bytes."""

    def abort(self) -> None:
        """From another thread: make the current job raise Aborted."""


@dataclass(frozen=True)
class Site:
    """Stations whose times can be compared."""

    stations: Sequence[Station]
    hardware: str


class _Failed(Exception):
    """The worker is dead. Its argument is the outcome for the entrants."""


class LocalStation:
    def __init__(self, target: Target, folder: Path) -> None:
        self._target, self._folder = target, folder
        self._aborted = threading.Event()
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._known: set[str] = set()
        # The reference's matrix products would otherwise leave threads spinning through the first timings.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment["OPENBLAS_THREAD_TIMEOUT"] = "4"
        with theirs:
            arguments = theirs.fileno(), os.getpid(), self._target.name, self._folder
            self._process = subprocess.Popen(
                [sys.executable, *WORKER_COMMAND, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def abort(self) -> None:
        self._aborted.set()

    def _last_words(self) -> str:
        code = self._process.wait()
        self._log.seek(0)
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return f"the worker ended ({ending}) {self._log.read()[-600:].decode(errors='replace')}".strip()

    def _wait(self, step: str, limit: float | None, shared: Turn | None) -> None:
        """Time is counted in slices, since the clock runs on while the worker or the tuner is suspended."""
        waited = since_abort = 0.0
        while not self._connection.poll(_SLICE_SECONDS):
            waited += _SLICE_SECONDS
            if self._aborted.is_set():  # a worker that drops its job by itself stays warm for the next
                since_abort += _SLICE_SECONDS
                self._process.send_signal(signal.SIGUSR1)
            elif shared and shared.is_wanted():
                self._process.send_signal(signal.SIGSTOP)
                try:
                    shared.queue_again()
                finally:
                    self._process.send_signal(signal.SIGCONT)
            if since_abort > _BRIEF_SECONDS or limit and waited > limit:
                self._process.kill()
                self._process.wait()
                timeout = Outcome("timeout", message=f"no answer to '{step}' in {waited:.0f} s")
                raise Aborted if since_abort else _Failed(timeout)

    def _ask(self, step: str, *arguments: Any, limit: float | None = None, shared: Turn | None = None) -> Any:
        """While others need the `shared` hardware for a timing, the worker is paused."""
        if self._aborted.is_set():
            raise Aborted
        try:
            self._connection.send((step, arguments))
            self._wait(step, limit, shared)
            answer = self._connection.recv()
        except (EOFError, OSError):
            words = self._last_words()
            # A worker that is still starting has no handlers for these signals.
            if self._process.returncode in (-signal.SIGINT, -signal.SIGUSR1) or "KeyboardInterrupt" in words:
                raise Aborted from None
            raise _Failed(Outcome("crashed", message=words)) from None
        if isinstance(answer, Error):
            raise answer
        if answer == DROPPED:
            raise Aborted
        return answer

    def _revive(self) -> None:
        self._aborted.clear()
        if self._process.poll() is not None:
            self.close()
            self._start()

    def _turn(self, *, alone: bool, patience: float | None) -> Turn:
        until = time.monotonic() + (patience or math.inf)
        return Turn(self._target, alone=alone, give_up=lambda: self._aborted.is_set() or time.monotonic() > until)

    def run(self, parcel: Parcel, job: Job) -> list[Outcome]:
        self._revive()
        count = len(job.entrants)
        slack = _RUN_SECONDS if isinstance(self._target, CpuTarget) else _DRIVER_SECONDS
        run_limit = job.compile_limit and slack + min(50 * job.to_beat, _LONGEST_RUN_SECONDS)
        # A play-off is fair even beside another tuner, so it does not spend the end of the budget waiting.
        patience = _BRIEF_SECONDS if count > 1 else None
        try:
            # Compiling does not disturb a GPU; and stopping a process does not stop its work on one.
            on_gpu = is_gpu(self._target)
            with contextlib.nullcontext() if on_gpu else self._turn(alone=False, patience=patience) as shared:
                self._set_up(parcel, job, shared)
                self._ask("compile", limit=job.compile_limit, shared=shared)
            with self._turn(alone=False, patience=patience) as shared:
                self._ask("check", limit=run_limit, shared=None if on_gpu else shared)
            with self._turn(alone=True, patience=patience):
                self._ask("time", limit=run_limit and run_limit + job.seconds)
            with self._turn(alone=False, patience=patience) as shared:
                outcomes: list[Outcome] = self._ask("finish", shared=None if on_gpu else shared)
                return outcomes
        except _Failed as failure:
            return [failure.args[0]] * count

    def _set_up(self, parcel: Parcel, job: Job, shared: Turn | None) -> None:
        try:
            self._ask("start", Parcel(parcel.key, b"") if parcel.key in self._known else parcel, job, shared=shared)
        except _Failed as failure:
            raise Error(f"cannot set up the trials: {failure.args[0].message}") from None
        self._known.add(parcel.key)

    def limits(self, footprint: int) -> tuple[float, float]:
        self._revive()
        try:
            with self._turn(alone=True, patience=_BRIEF_SECONDS):
                rates: tuple[float, float] = self._ask("limits", footprint, limit=_DRIVER_SECONDS)
                return rates
        except _Failed:
            raise Aborted from None


@contextlib.contextmanager
def local_site(target: Target, workers: int | None) -> Iterator[Site]:
    if isinstance(target, CpuTarget) and (reason := why_not_runnable(target)):
        raise Error(f"cannot time code for {target.name} here: {reason}. Tune on such a machine, or use --cluster")
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="tilewright-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        count = workers or min(thread_count(), _MOST_WORKERS)
        stations = [stack.enter_context(contextlib.closing(LocalStation(target, folder))) for _ in range(count)]
        yield Site(stations, describe_hardware(target))
