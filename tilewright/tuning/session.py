"""Spending a budget: handing jobs to stations, and sharing the time among searches by where it will pay."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

from tilewright.dsl.errors import Error
from tilewright.runtime.exclusive import uninterrupted
from tilewright.schedules.directives import StageDirectives
from tilewright.tuning.cost_model import load_libraries
from tilewright.tuning.measure import LONG_CALL_SECONDS
from tilewright.tuning.problem import FAULTS, Job, Outcome
from tilewright.tuning.progress import Progress
from tilewright.tuning.reproducer import write_reproducer
from tilewright.tuning.result import Result, result_of
from tilewright.tuning.search import Candidate
from tilewright.tuning.station import Aborted, Site, Station, StationLost
from tilewright.tuning.store import Store
from tilewright.tuning.task import TRIAL_SECONDS, Task, Trial, Unit
from tilewright.tuning.turns import Turn

_TICK_SECONDS = 0.2
_PLAY_OFF_SHARE, _PLAY_OFF_LEAST, _PLAY_OFF_MOST = 0.04, 0.25, 4.0
_GRACE_SHARE, _GRACE_LEAST = 0.04, 1.0  # past the budget, for a play-off that has begun
_HEAT_CALLS = 16  # of each kernel
_HURRY_SECONDS = 6.0
_INTERRUPTED_SECONDS = 10.0
_REPORTS_PER_TASK = 3
_TRIALS_TO_START = 6


class _Errand(NamedTuple):
    task: Task
    job: Job
    done: Callable[[list[Outcome], float], None]  # the outcomes, and the seconds that the station spent
    undo: Callable[[], None]  # the job was cut short


class Session:
    def __init__(self, tasks: Sequence[Task], site: Site, store: Store, progress: Progress, budget: float) -> None:
        self._tasks, self._site, self._store, self._progress = tasks, site, store, progress
        self._idle = list(site.stations)
        self._running: dict[Future[list[Outcome]], tuple[Station, _Errand, float]] = {}
        self._postponed: list[tuple[Task, Unit, Candidate]] = []
        self._durations: list[float] = []
        self._reported: Counter[Task] = Counter()
        self._results: dict[Task, Result] = {}
        share = _PLAY_OFF_SHARE * budget / len(tasks)
        self._play_off_seconds = min(max(share, _PLAY_OFF_LEAST), _PLAY_OFF_MOST)
        self._grace = max(_GRACE_SHARE * budget, _GRACE_LEAST)
        # At first all workers but one wait for the reference, which leaves a core for this.
        self._chores = [load_libraries] if budget > 2 * _HURRY_SECONDS else []
        self._threads = ThreadPoolExecutor(len(site.stations))
        self._budget = budget
        self.interrupted = False

    def run(self, deadline: float, compiles_after: int) -> list[Result]:
        """The caller will still compile each result `compiles_after` times, and that has to fit in as well."""
        self._resume()

        def search_end() -> float:
            return deadline - sum(self._reserve(task, compiles_after) for task in self._tasks)

        try:
            self._phase(lambda: self._next_trial(search_end()), search_end)
            end = time.monotonic() + _INTERRUPTED_SECONDS + deadline - search_end()
            end = end if self.interrupted else deadline + self._grace
            queue: list[_Errand] = []
            queue += [errand for task in self._tasks if (errand := self._play_off(task, queue))]
            self._phase(lambda: queue.pop(0) if queue else None, lambda: end)
        finally:
            self._stop()
            self._threads.shutdown(wait=False)
        self._advise()
        for task in self._tasks:
            if task not in self._results and task.challengers() and task.counts:
                self._progress.warn(
                    f"{task.name}: the final comparison did not end; tune again to use the stored trials"
                )
        return [self._results.get(task) or result_of(task, self._site.hardware, []) for task in self._tasks]

    def _advise(self) -> None:
        """Work out what budget would have been enough, for each task that had too few trials."""
        short = [task for task in self._tasks if task.trials_lacking and not self.interrupted]
        lacking, done = sum(task.trials_lacking for task in short), sum(task.counts.total() for task in self._tasks)
        spent = sum(unit.spent for _, unit in self._units())
        # Where no trial ended, each would take at least what there was.
        each = spent / done / len(self._site.stations) if spent and done else self._budget / max(done, 1)
        for task in short:
            task.enough = 10 * math.ceil((self._budget + 1.5 * lacking * each) / 10)

    def limits(self, footprint: int) -> tuple[float, float] | None:
        with contextlib.suppress(Aborted):
            return self._idle[-1].limits(footprint) if self._idle else None
        return None

    def _reserve(self, task: Task, compiles_after: int) -> float:
        """The seconds that `task` needs once the search is over."""
        best = task.contenders
        # Stages that were tuned apart are compiled together for the play-off, which leaves that kernel in the cache.
        compiles = (
            sum(each.outcome.kernel is None for each in best) + compiles_after
            if task.units and task.units[0].stage is None
            else 1
        )
        compiles += 2 if task.best_variant else 0
        calls = [each.outcome.seconds for each in [*task.incumbents, *best]]
        runs = sum(seconds * (14 if seconds < LONG_CALL_SECONDS else 7) for seconds in calls)
        slowest = max([task.compile_seconds, *[each.outcome.compile_seconds for each in best]])
        return max(self._play_off_seconds, runs) + 0.15 + slowest * compiles

    def _resume(self) -> None:
        for task, unit in self._units():
            for pick, outcome in self._store.trials(task.subject_key(unit, self._site.hardware)):
                if candidate := unit.search.claim(pick):
                    self._record(task, unit, candidate, outcome)
            unit.resumed = len(unit.trials)
        if resumed := sum(unit.resumed for _, unit in self._units()):
            self._progress.note(f"resuming after {resumed} stored trials")

    def _units(self) -> Iterator[tuple[Task, Unit]]:
        return ((task, unit) for task in self._tasks for unit in task.searches)

    def _phase(self, next_errand: Callable[[], _Errand | None], end: Callable[[], float]) -> None:
        """Keep the stations busy until the errands or the time run out, or until Ctrl-C."""
        try:
            while time.monotonic() < end():
                # This thread's work would disturb a timing as much as a compile does.
                with Turn(self._tasks[0].target, alone=False, give_up=lambda: time.monotonic() > end()):
                    self._collect()
                    while self._idle and (errand := next_errand()):
                        self._send(errand)
                    self._progress.refresh()
                    if self._running and self._chores:
                        self._chores.pop()()
                if not self._running:
                    break
                wait(self._running, _TICK_SECONDS, FIRST_COMPLETED)
        except KeyboardInterrupt:
            self.interrupted = True
            self._progress.note("interrupted: keeping the best so far")
        self._stop()
        self._collect()

    @uninterrupted()
    def _send(self, errand: _Errand) -> None:
        station = self._idle.pop()
        future = self._threads.submit(station.run, errand.task.parcel, errand.job)
        self._running[future] = station, errand, time.monotonic()

    def _stop(self) -> None:
        while pending := [future for future in self._running if not future.done()]:
            for future in pending:
                self._running[future][0].abort()
            with contextlib.suppress(KeyboardInterrupt):
                wait(pending, _TICK_SECONDS)

    @uninterrupted()  # or a trial could be stored and not counted, or its station lost
    def _collect(self) -> None:
        for future in [future for future in self._running if future.done()]:
            station, errand, start = self._running.pop(future)
            try:
                outcomes = future.result()
            except StationLost as reason:
                errand.undo()
                self._progress.warn(str(reason))
            except Aborted:
                errand.undo()
                self._idle.insert(0, station)  # last to be used, since its worker may have to start again
            else:
                self._idle.append(station)
                spent = time.monotonic() - start
                self._durations.append(spent)
                errand.done(outcomes, spent)

    def _next_trial(self, end: float) -> _Errand | None:
        for task in self._tasks:
            if task.unmeasured:
                return self._rival_errand(task, task.unmeasured.pop(0))
        left = end - time.monotonic()
        # A trial that is cut short may take its worker with it, and the play-off needs one that is ready.
        usual = self._durations[len(self._site.stations) :]  # each station's first includes its start
        if usual and left < min(statistics.median(usual), 2 * self._grace):
            return None
        for task in self._tasks:
            if left > _HURRY_SECONDS and (entrants := task.next_heat()):
                return self._heat_errand(task, entrants)
        if self._postponed:
            return self._trial_errand(*self._postponed.pop())
        for task, unit in sorted(self._units(), key=self._urgency(), reverse=True):
            hurry = left < _HURRY_SECONDS or unit is task.rewrites  # so few variants need no model
            candidate = None if unit.exhausted else unit.search.propose(hurry=hurry)
            if candidate:
                return self._trial_errand(task, unit, candidate)
            unit.exhausted = True
        return None

    def _urgency(self) -> Callable[[tuple[Task, Unit]], float]:
        """Each unit is due a share of the budget that equals its share of the run time."""
        measured = [unit.best / unit.cost for _, unit in self._units() if unit.best < math.inf and unit.cost]
        seconds_per_cost = statistics.median(measured or [1.0])
        typical = statistics.median(self._durations or [0.5])

        def urgency(pair: tuple[Task, Unit]) -> float:
            task, unit = pair
            seconds = task.seconds_of(unit) or len(unit.members) * unit.cost * seconds_per_cost
            # One or two trials of each stage of a network would improve none of them.
            outlay = _TRIALS_TO_START if len(task.units) > _TRIALS_TO_START else 0.5
            return task.calls * seconds / (unit.spent + typical * (unit.running + outlay))

        return urgency

    def _rival_errand(self, task: Task, rival: Trial) -> _Errand:
        whole = next((unit for unit in task.units if unit.stage is None), None)
        pick = whole and rival.picks.get(whole.name)
        # If the search could have found the same schedule, this is its trial too.
        candidate = (
            whole.search.claim(pick) if whole and pick and whole.search.directives(pick) == rival.directives else None
        )

        job = Job(
            None,
            (rival.directives,),
            TRIAL_SECONDS,
            yardstick=whole.job(rival.directives).yardstick if whole and candidate else None,
            profiles=whole is None and rival is task.fallback,
        )

        def done(outcomes: list[Outcome], spent: float) -> None:
            (outcome,) = outcomes
            task.compile_seconds = outcome.compile_seconds or task.compile_seconds
            if outcome.status == "ok":
                task.learn_profile(outcome.steps)
                task.incumbents.append(rival._replace(outcome=outcome))
            elif outcome.status == "illegal" and rival.was_asked_for:
                raise Error(outcome.message)
            elif outcome.status not in FAULTS:
                self._progress.note(f"{task.name}: the {rival.origin} does not work: {outcome.message}")
            if whole and candidate:
                self._finish_trial(task, whole, candidate, outcome)
            else:
                self._report_fault(task, None, rival.directives, outcome)

        return _Errand(task, job, done, lambda: task.unmeasured.append(rival))

    def _trial_errand(self, task: Task, unit: Unit, candidate: Candidate) -> _Errand:
        def done(outcomes: list[Outcome], spent: float) -> None:
            unit.running -= 1
            unit.spent += spent
            self._finish_trial(task, unit, candidate, outcomes[0])

        def undo() -> None:
            unit.running -= 1
            self._postponed.append((task, unit, candidate))

        unit.running += 1
        return _Errand(task, unit.job(candidate.directives), done, undo)

    def _record(self, task: Task, unit: Unit, candidate: Candidate, outcome: Outcome) -> None:
        unit.record(candidate.pick, replace(outcome, kernel=None))
        if unit.stage is None and unit is not task.rewrites:
            task.keep(Trial(candidate.directives, {unit.name: candidate.pick}, outcome))

    def _finish_trial(self, task: Task, unit: Unit, candidate: Candidate, outcome: Outcome) -> None:
        outcome = unit.scaled(candidate.pick, outcome)
        self._store.add(task.subject_key(unit, self._site.hardware), candidate.pick, outcome)
        self._record(task, unit, candidate, outcome)
        self._report_fault(task, unit.stage, candidate.directives, outcome)

    def _report_fault(self, task: Task, stage: str | None, directives: StageDirectives, outcome: Outcome) -> None:
        if outcome.status in FAULTS:
            self._reported[task] += 1
            if self._reported[task] <= _REPORTS_PER_TASK:
                self._progress.warn(write_reproducer(task, stage, directives, outcome))

    def _play_off(self, task: Task, queue: list[_Errand]) -> _Errand | None:
        """The best candidates and the incumbents, timed again in turns."""
        trials = [*task.incumbents, *task.challengers()]
        if len(trials) == len(task.incumbents) < 2:
            self._results[task] = result_of(task, self._site.hardware, trials)
            return None
        trials = [*task.unmeasured, *trials]

        def done(timed: list[Trial]) -> None:
            self._results[task] = result_of(task, self._site.hardware, timed)

        seconds = _PLAY_OFF_LEAST if self.interrupted else self._play_off_seconds
        errand: _Errand = self._race(task, trials, seconds, done, lambda: queue.append(errand))
        return errand

    def _heat_errand(self, task: Task, entrants: list[Trial]) -> _Errand:
        seconds = max(_PLAY_OFF_LEAST, _HEAT_CALLS * sum(each.outcome.seconds for each in entrants))
        return self._race(task, entrants, seconds, lambda timed: task.end_heat(entrants, timed), lambda: None)

    def _race(
        self,
        task: Task,
        trials: list[Trial],
        seconds: float,
        then: Callable[[list[Trial]], None],
        undo: Callable[[], None],
    ) -> _Errand:
        def done(outcomes: list[Outcome], spent: float) -> None:
            timed = []
            for trial, outcome in zip(trials, outcomes, strict=True):
                self._report_fault(task, None, trial.directives, outcome)
                compile_seconds = max(trial.outcome.compile_seconds, outcome.compile_seconds)
                timed.append(trial._replace(outcome=replace(outcome, compile_seconds=compile_seconds)))
            then(timed)

        job = Job(None, tuple(trial.outcome.kernel or trial.directives for trial in trials), seconds)
        return _Errand(task, job, done, undo)
