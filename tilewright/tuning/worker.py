"""The process in which candidates are compiled and run, so that one that crashes or hangs costs only itself."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import math
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tilewright.codegen.pipeline import Work, build
from tilewright.compiler import compile_program, graph_of
from tilewright.dsl.errors import Error
from tilewright.dsl.stages import Graph
from tilewright.dsl.tensors import Program
from tilewright.runtime import roofline
from tilewright.runtime.artifact import Variant
from tilewright.runtime.container import pack
from tilewright.runtime.kernel import Kernel, artifact_of, from_bytes, prepare
from tilewright.runtime.support import thread_count
from tilewright.runtime.target_names import resolve_target
from tilewright.runtime.targets import Target
from tilewright.schedules.directives import StageDirectives
from tilewright.tuning.exam import Exam
from tilewright.tuning.isolate import interface_of, isolate
from tilewright.tuning.measure import LEAST_ROUNDS, Stopwatch, in_turns, running_times
from tilewright.tuning.problem import DROPPED, Job, Outcome, Parcel, Problem, unpack_problem

_HOPELESS = 0.5  # a candidate that trails the best by this much is dropped after one round, and by less after more
_MOST_ROUNDS = 16
_SURPRISE = 0.95  # times the best; such a time has to be repeated, since a lucky one would lead the search astray
_CONTENDER = 1.08
_EXAMS_IN_MEMORY = 4
_PR_SET_PDEATHSIG = 1


@dataclass
class _Subject:
    """What a job compiles: a whole op, or the `part` of one."""

    problem: Problem
    program: Program
    part: Graph | None
    yardstick: tuple[StageDirectives, Kernel] | None = None

    def build(self, target: Target, directives: StageDirectives, cache: bool) -> Kernel:
        if self.part:
            # A candidate may take in a producer that is tuned apart. Here that is an input; the play-off has both.
            fed = {array.name for array in self.part.inputs}
            own = {name: listed for name, listed in directives.items() if name not in fed}
            return Kernel(build(Work(self.program, target, own, self.part.precision, graph=self.part), "tuner"))
        return compile_program(self.program, target, directives, "tuner", self.problem.precision, cache)


class Worker:
    """The steps of a job. A station calls them in this order, each under a lock and a time limit of its own."""

    def __init__(self, target: str, folder: Path | None) -> None:
        self._target, self._folder = resolve_target(target), folder
        self._problems: dict[str, Problem] = {}
        self._graphs: dict[str, Graph] = {}
        self._subjects: dict[tuple[str, str | None], _Subject] = {}
        self._exam_for = functools.lru_cache(maxsize=_EXAMS_IN_MEMORY)(self._new_exam)

    def _new_subject(self, key: str, stage: str | None) -> _Subject:
        problem = self._problems[key]
        if stage is None:
            return _Subject(problem, problem.program, None)
        if key not in self._graphs:
            self._graphs[key] = graph_of(problem.program, self._target, {}, problem.precision)
        part = isolate(self._graphs[key], stage, problem.roots)
        return _Subject(problem, interface_of(part, problem.program), part)

    def _new_exam(self, key: str, stage: str | None) -> Exam:
        problem = self._problems[key]
        folder = self._folder and self._folder / f"{key}-{problem.roots.index(stage) if stage else 'all'}"
        subject = self._subjects[key, stage]
        usual = functools.partial(subject.build, self._target, {}, cache=True)
        return Exam(subject.program, problem, folder, usual, subject.part.stages if subject.part else ())

    def start(self, parcel: Parcel, job: Job) -> None:
        if parcel.content and parcel.key not in self._problems:
            self._problems[parcel.key] = unpack_problem(parcel.content)
        name = parcel.key, job.stage
        if name not in self._subjects:
            self._subjects[name] = self._new_subject(*name)
        self._job, self._subject, self._exam = job, self._subjects[name], self._exam_for(*name)
        self._kernels: dict[int, Kernel] = {}
        self._outcomes = [Outcome("ok")] * len(job.entrants)

    @contextlib.contextmanager
    def _attempt(self, position: int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._fail(position, Outcome("illegal", message=str(error)))
        except Exception:
            self._fail(position, Outcome("crashed", message=traceback.format_exc(-2)))

    def _fail(self, position: int, outcome: Outcome) -> None:
        self._outcomes[position] = outcome
        self._kernels.pop(position, None)

    def _build(self, directives: StageDirectives, cache: bool) -> Kernel:
        return self._subject.build(self._target, directives, cache)

    def compile(self) -> None:
        cache = self._job.compile_limit is None  # not candidates, which would push the user's kernels out
        for position, entrant in enumerate(self._job.entrants):
            start = time.perf_counter()
            with self._attempt(position):
                self._kernels[position] = (
                    from_bytes(entrant) if isinstance(entrant, bytes) else self._build(entrant, cache)
                )
                prepare(self._kernels[position])
                self._outcomes[position] = Outcome("ok", compile_seconds=time.perf_counter() - start)
        wanted, ready = self._job.yardstick, self._subject.yardstick
        if wanted and not (ready and ready[0] == wanted.directives):  # last, when another worker may have cached it
            kernel = self._subject.build(self._target, wanted.directives, cache=True)
            self._exam.stopwatch(kernel).sample()
            self._subject.yardstick = wanted.directives, kernel

    def check(self) -> None:
        if len(self._kernels) > 1:  # a play-off starts with what the user has
            self._exam.start_again()
        for position, kernel in list(self._kernels.items()):
            with self._attempt(position):
                if mistake := self._exam.mistake(kernel):
                    self._fail(position, Outcome("wrong", message=mistake))

    def _score(self, candidate: Stopwatch) -> tuple[float, float | None]:
        """Its seconds, and the yardstick's if they are not yet accounted for."""
        job, yardstick = self._job, self._subject.yardstick
        watches = [candidate, self._exam.stopwatch(yardstick[1])] if job.yardstick and yardstick else [candidate]
        known = job.yardstick and job.yardstick.seconds

        def scaled(own: float, beside: float | None = None) -> tuple[float, float | None]:
            return (own / beside * known, None) if beside and known else (own, beside)

        def race() -> tuple[float, float | None]:
            end = time.perf_counter() + job.seconds
            for rounds, times in enumerate(running_times(watches), start=1):
                score, is_late = scaled(*times), rounds >= LEAST_ROUNDS and time.perf_counter() > end
                if score[0] > (1 + _HOPELESS / rounds**1.5) * job.to_beat or rounds == _MOST_ROUNDS or is_late:
                    break
            return score

        score = race()
        return max(score, race(), key=lambda each: each[0]) if score[0] < _SURPRISE * job.to_beat < math.inf else score

    def time(self) -> None:
        watches = [self._exam.stopwatch(kernel) for kernel in self._kernels.values()]
        is_play_off = len(watches) > 1
        scores = (
            [(each, None) for each in in_turns(watches, self._job.seconds)]
            if is_play_off
            else map(self._score, watches)
        )
        for position, (seconds, beside) in zip(self._kernels, scores, strict=True):
            self._outcomes[position] = replace(self._outcomes[position], seconds=seconds, beside=beside)
        if self._job.profiles and watches:
            self._outcomes[0] = replace(self._outcomes[0], steps=watches[0].step_seconds())
        if is_play_off:  # a race may show only now, with every core free
            self.check()

    def finish(self) -> list[Outcome]:
        for position, kernel in self._kernels.items():
            outcome, entrant = self._outcomes[position], self._job.entrants[position]
            if self._job.stage is None and outcome.seconds < _CONTENDER * self._job.to_beat:
                content = entrant if isinstance(entrant, bytes) else pack([Variant(artifact_of(kernel), None)])
                self._outcomes[position] = replace(outcome, kernel=content)
        return self._outcomes

    def limits(self, footprint: int) -> tuple[float, float]:
        threads = thread_count()
        return roofline.fma_rate(self._target, threads), roofline.copy_rate(self._target, threads, footprint)


class _Dropped(BaseException):
    """Raised into a compile that is no longer wanted."""


def _answer(worker: Worker, step: str, arguments: tuple[Any, ...]) -> Any:
    dropped = False

    def drop(*_: object) -> None:
        nonlocal dropped
        dropped = True
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise _Dropped

    try:
        try:
            if step == "compile":
                signal.signal(signal.SIGUSR1, drop)
            answer = getattr(worker, step)(*arguments)
        finally:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    except (_Dropped, Error) as error:
        answer = error
    return DROPPED if dropped else answer  # ctypes can turn _Dropped into an error that would pass for a crash


def _leave_with(parent: int, folder: Path) -> None:
    """After a `kill -9` of the tuner, nobody else would stop a kernel that hangs, or clear up."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def serve(kind: type[Worker] = Worker) -> None:
    """Answer each request with its result, or with the Error that it raised."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the tuner still needs its workers after a Ctrl-C
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":  # the tuner may be killed while it has this process paused
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))
    gc.set_threshold(50_000)  # a compile makes many small objects, and few cycles
    descriptor, parent, target, folder = sys.argv[1:]
    watchdog = threading.Thread(target=_leave_with, args=(int(parent), Path(folder)), daemon=True)
    watchdog.start()
    connection, worker = Connection(int(descriptor)), kind(target, Path(folder))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(_answer(worker, *connection.recv()))
    watchdog.join()


if __name__ == "__main__":
    serve()
