"""Stations on Dask workers. Each runs a local station, so a bad candidate never takes the Dask worker with it."""

from __future__ import annotations

import contextlib
import pickle
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.compiler import compiler_digest
from tilewright.dsl.errors import Error
from tilewright.runtime.cpus import why_not_runnable
from tilewright.runtime.roofline import describe_hardware
from tilewright.runtime.target_names import resolve_target
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.tuning.problem import Job, Outcome, Parcel
from tilewright.tuning.station import Site, StationLost, local_site

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.25
_ABANDONED_SECONDS = 600


class _Guest:
    """What one tuner keeps on one Dask worker."""

    def __init__(self, session: str, target: str) -> None:
        self._session, self._stack = session, contextlib.ExitStack()
        self.station = self._stack.enter_context(local_site(resolve_target(target), 1)).stations[0]
        self.parcels: dict[str, Parcel] = {}
        self.busy = threading.Lock()
        self._timer: threading.Timer | None = None

    def expire_in(self, seconds: float) -> None:
        """A tuner that was killed says no goodbye."""
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self._leave)
        self._timer.daemon = True
        self._timer.start()

    def _leave(self) -> None:
        _guests.pop(self._session, None)
        self.station.abort()
        with self.busy:
            self._stack.close()


_guests: dict[str, _Guest] = {}


def _hardware(target: Target, version: str) -> str | Error:
    """On a Dask worker: what it would time `target` on, or why it cannot."""
    if version != compiler_digest():
        return Error("it has another version of tilewright")
    try:
        here = resolve_target(target.name)
    except Error as error:
        return error
    if isinstance(target, CpuTarget) and (reason := why_not_runnable(target)):
        return Error(reason)
    if isinstance(target, CpuTarget) and isinstance(here, CpuTarget) and here.cpu != target.cpu:
        return Error(f"its CPU is a {here.cpu}, not a {target.cpu}; name a target such as {target.family} instead")
    return describe_hardware(here)


def _serve(session: str, target: str, pickled: bytes) -> Any:
    """On a Dask worker. None asks for the request again, with the parcel's content."""
    if session not in _guests:
        _guests[session] = _Guest(session, target)
    guest, request = _guests[session], pickle.loads(pickled)
    guest.expire_in(_ABANDONED_SECONDS)
    with guest.busy:
        try:
            if isinstance(request, int):
                return guest.station.limits(request)
            parcel, job = request
            if parcel.content:
                guest.parcels[parcel.key] = parcel
            return guest.station.run(guest.parcels[parcel.key], job) if parcel.key in guest.parcels else None
        except Exception as error:  # as a value, or Dask would log it as a failure of its own
            return error


def _stop(session: str, for_good: bool) -> None:
    """On a Dask worker."""
    if guest := _guests.get(session):
        guest.expire_in(0) if for_good else guest.station.abort()


class _RemoteStation:
    def __init__(self, client: Any, address: str, session: str, target: Target) -> None:
        self._client, self._address, self._session, self._target = client, address, session, target
        self._aborted = threading.Event()

    def _request(self, request: tuple[Parcel, Job] | int) -> Any:
        try:
            # As bytes, since Dask takes tuples and dataclasses apart in search of futures.
            arguments = self._session, self._target.name, pickle.dumps(request)
            future = self._client.submit(_serve, *arguments, workers=[self._address], pure=False)
            done = threading.Event()
            future.add_done_callback(lambda _: done.set())
            while not done.wait(_POLL_SECONDS):
                # A task that is tied to a lost worker would wait for it for ever.
                if self._address not in self._client.nthreads():
                    future.cancel()
                    raise ConnectionError("it left the cluster")
                if self._aborted.is_set():
                    self._client.run(_stop, self._session, False, workers=[self._address])
            answer = future.result()
        except Exception as error:
            raise StationLost(f"lost the worker {self._address}: {error}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def run(self, parcel: Parcel, job: Job) -> list[Outcome]:
        self._aborted.clear()
        outcomes: list[Outcome] = self._request((Parcel(parcel.key, b""), job)) or self._request((parcel, job))
        return outcomes

    def limits(self, footprint: int) -> tuple[float, float]:
        rates: tuple[float, float] = self._request(footprint)
        return rates

    def abort(self) -> None:
        self._aborted.set()


@contextlib.contextmanager
def cluster_site(target: Target, address: str, note: Callable[[str], None]) -> Iterator[Site]:
    """The largest group of workers that have the same hardware, and can run `target`."""
    try:
        from distributed import Client
    except ImportError:
        raise Error("tuning on a cluster needs Dask: pip install 'tilewright[cluster]'") from None
    connect: Any = Client
    try:
        client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise Error(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        try:
            with contextlib.suppress(TimeoutError):
                client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
            found = client.run(_hardware, target, compiler_digest(), on_error="return")
        except OSError as error:
            raise Error(f"lost the Dask scheduler at {address}: {error}") from None
        usable = Counter(hardware for hardware in found.values() if isinstance(hardware, str))
        chosen = max(usable, key=usable.__getitem__, default=None)
        unfit = [f"{worker} is not used: {reason}" for worker, reason in found.items() if reason != chosen]
        if chosen is None:
            raise Error("\n  ".join([f"no worker of {address} can run {target.name}", *unfit]))
        for line in unfit:
            note(line)
        session = uuid.uuid4().hex
        try:
            yield Site([_RemoteStation(client, at, session, target) for at in found if found[at] == chosen], chosen)
        finally:
            with contextlib.suppress(Exception):  # the cluster may be gone
                client.run(_stop, session, True, on_error="ignore")
