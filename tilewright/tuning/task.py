"""One workload being tuned: its searches, what it has to beat, and what has been found so far."""

from __future__ import annotations

import hashlib
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler import compiler_digest, graph_of
from tilewright.dsl import fingerprint
from tilewright.dsl.cached import cached_property
from tilewright.dsl.stages import Stage
from tilewright.dsl.tensors import Program
from tilewright.runtime.targets import Target
from tilewright.schedules import lookup
from tilewright.schedules.default import survey
from tilewright.schedules.directives import Directive, StageDirectives
from tilewright.schedules.file import Entry, Match, Pick, read_schedules
from tilewright.schedules.matching import Fit
from tilewright.schedules.replay import Roots, replay
from tilewright.schedules.sketch import Sketch
from tilewright.tuning.cost_model import credible_best
from tilewright.tuning.measure import typical_sizes
from tilewright.tuning.problem import Job, Outcome, Parcel, Problem, Yardstick, pack_problem
from tilewright.tuning.search import Search
from tilewright.tuning.variants import Variants

TRIAL_SECONDS = 0.25  # at most, for a candidate that keeps up with the best
_SLOW_COMPILE = 8  # times the usual
_LEAST_COMPILE_LIMIT, _FIRST_COMPILE_LIMIT = 5.0, 60.0
# A slow yardstick takes up most of a trial. Each change passes its error on, so it takes a gain that no fluke explains.
_NEW_YARDSTICK = 0.5
_NEIGHBOURS = 3
_FINALISTS, _QUALIFIED = 4, 2
_TRIALS_PER_HEAT = 30
_TRIALS_TO_LEARN = 10
_TRAILING = 1.2
_REWRITES_SHARE = 0.2
_STAGE_GAIN = 0.97  # a stage that was timed alone leaves its starting point only for a gain that is more than noise


@dataclass(frozen=True)
class Workload:
    program: Program
    sizes: Mapping[str, int] | None = None
    examples: Mapping[str, Any] = field(default_factory=dict)  # the tensor arguments, of which arrays are used
    name: str = ""
    calls: float = 1.0  # how often it runs, relative to the other workloads


class Trial(NamedTuple):
    """A schedule that has been measured. One that the user already had has an `origin`."""

    directives: StageDirectives
    picks: Mapping[str, Pick]
    outcome: Outcome
    origin: str = ""
    was_asked_for: bool = False  # by name, so that a fault in it is the user's to mend


@dataclass
class Unit:
    """Root stages that do the same work, and so share one search."""

    stage: str | None  # what a job times; None if that is the whole op
    members: dict[str, list[Sketch]]
    search: Search
    cost: float  # of one member, as the scheduler estimates it
    profiled: float | None = None  # seconds, of all members as they run in the whole op
    trials: list[tuple[Pick, Outcome]] = field(default_factory=list)
    resumed: int = 0
    spent: float = 0.0
    running: int = 0
    exhausted: bool = False
    pace: float | None = None  # the time that the default schedule is taken to have; all others are scaled to it
    leader: Yardstick | None = None  # takes over from the default schedule as the yardstick

    @property
    def name(self) -> str:
        return next(iter(self.members))

    @property
    def best(self) -> float:
        return min((outcome.seconds for _, outcome in self.trials), default=math.inf)

    def job(self, directives: StageDirectives) -> Job:
        """The trial of a candidate."""
        compiles = [outcome.compile_seconds for _, outcome in self.trials if outcome.compile_seconds]
        limit = (
            max(_SLOW_COMPILE * statistics.median(compiles), _LEAST_COMPILE_LIMIT) if compiles else _FIRST_COMPILE_LIMIT
        )
        default = self.search.directives(self.search.default)
        yardstick = self.leader or (Yardstick(default, self.pace) if default and default != directives else None)
        to_beat = credible_best([outcome.seconds for _, outcome in self.trials])
        return Job(self.stage, (directives,), TRIAL_SECONDS, to_beat, limit, yardstick)

    def scaled(self, pick: Pick, outcome: Outcome) -> Outcome:
        beside = outcome.seconds if pick == self.search.default else outcome.beside
        if not beside or outcome.status != "ok":
            return outcome
        self.pace = self.pace or beside
        return replace(outcome, seconds=outcome.seconds * self.pace / beside, beside=None)

    def record(self, pick: Pick, outcome: Outcome) -> None:
        """`outcome` has been scaled."""
        if pick == self.search.default:
            self.pace = outcome.seconds
        standard = self.leader.seconds if self.leader else self.pace
        if standard and outcome.seconds < _NEW_YARDSTICK * standard and (directives := self.search.directives(pick)):
            self.leader = Yardstick(directives, outcome.seconds)
        self.trials.append((pick, outcome))
        self.search.learn(pick, outcome.seconds)


def _fastest(trials: list[Trial], count: int) -> list[Trial]:
    return sorted(trials, key=lambda each: each.outcome.seconds)[:count]


def _numbers(match: Match) -> list[float]:
    return [
        math.log1p(int(n)) for n in re.findall(r"\d+", " ".join([*match.inputs, *match.constants, match.attributes]))
    ]


def _distance(first: Match, second: Match) -> tuple[int, float]:
    """First by the words, such as a layout or a dtype, that differ; then by the ratios of sizes and attributes."""
    words = [
        set(re.findall(r"[A-Za-z_]\w*", f"{each.inputs} {each.attributes}".replace("x", " ")))
        for each in (first, second)
    ]
    return len(words[0] ^ words[1]), sum(abs(a - b) for a, b in zip(_numbers(first), _numbers(second), strict=False))


class Task:
    def __init__(
        self,
        workload: Workload,
        target: Target,
        precision: str,
        schedule: lookup.ScheduleArgument,
        output: Path | None,
        seed: int,
    ) -> None:
        program = self.program = workload.program
        self.name, self.calls, self.target = workload.name or program.name, workload.calls, target
        self.output = output or lookup.tuned_path(program.name, target)
        self.match = lookup.match_of(program, target, precision)
        sizes = typical_sizes(program.sizes, workload.sizes)
        graph = replace(graph_of(program, target, {}, precision), typical=sizes)
        roots = survey(graph, target, {})
        arrays = {name: x for name, x in workload.examples.items() if isinstance(x, np.ndarray)}
        self.problem = Problem(program, precision, sizes, arrays, tuple(stage.name for stage, _ in roots))
        self.units = self._units(roots, list(self._neighbours(output)), seed)
        self._variants = Variants(self.problem, target, graph)
        usual = self.merged({unit.name: unit.search.default for unit in self.units})
        self.rewrites = Unit(None, {"": []}, Search(self._variants.sketches(usual)), 0.0)
        self.rewrites.search.claim(self.rewrites.search.default)  # it is timed beside each of the others
        self.unmeasured = list(self._rivals(schedule, output, roots))
        self.incumbents: list[Trial] = []
        # The best of a thousand trials is mostly the luckiest, so the best of each stretch have to win a heat as well.
        self.finalists: list[Trial] = []  # since the last heat
        self.qualified: list[Trial] = []  # in the last heat
        self._since_heat = 0
        self.fallback = self.unmeasured[0]  # what stays if nothing can be measured
        self.compile_seconds = 0.0  # of the whole op
        self.enough: float | None = None  # a budget, if the one that it had was too small to learn from

    def _neighbours(self, output: Path | None) -> Iterator[Entry]:
        """The entries tuned for the most similar calls of the op."""
        entries = read_schedules(output) if output and output.exists() else []
        for path in lookup.tuned_path(self.program.name, self.target), lookup.shipped_path(self.target):
            entries = entries + lookup.stored_entries(path)
        alike = [e for e in entries if e.op == self.program.name and e.picks and e.match.target == self.match.target]
        return iter(sorted(alike, key=lambda entry: _distance(entry.match, self.match))[:_NEIGHBOURS])

    def _units(self, roots: list[tuple[Stage, list[Sketch]]], neighbours: list[Entry], seed: int) -> list[Unit]:
        groups: dict[str, dict[str, list[Sketch]]] = {}
        for stage, sketches in roots:
            groups.setdefault(fingerprint.stage_structure(stage), {})[stage.name] = sketches
        units = []
        for members in groups.values():
            name, sketches = next(iter(members.items()))
            hints = [entry.picks[name] for entry in neighbours if name in entry.picks]
            search = Search(sketches, hints, seed)
            units.append(Unit(name if len(roots) > 1 else None, members, search, sketches[0].cost))
        return units

    def _rivals(self, schedule: lookup.ScheduleArgument, output: Path | None, roots: Roots) -> Iterator[Trial]:
        """Every schedule that the user has today: the one named, the one in the output file, and the usual one."""
        question = self.program, self.target, self.problem.precision
        found = [lookup.find(*question, schedule)]
        if output and output.exists():
            found.append(lookup.find(*question, output, quiet=True))
        # Typical sizes steer the sketches, so with those their defaults are not what `tw.compile` would use.
        defaults = {} if self.problem.sizes else {unit.name: unit.search.default for unit in self.units}
        for each in {each.origin: each for each in found}.values():
            stages, picks = each.directives, each.entry.picks if each.entry else defaults
            if each.entry is None:
                stages = self.merged(defaults) if defaults else {}
            elif each.fit is not Fit.EXACT:
                stages = replay(each.entry, roots, trust_names=each.fit is not Fit.RENAMED)
            yield Trial(stages, picks, Outcome("timeout"), each.origin, each.was_asked_for and not picks)

    @property
    def searches(self) -> list[Unit]:
        return [*self.units, self.rewrites]

    @cached_property
    def parcel(self) -> Parcel:
        content = pack_problem(self.problem)
        return Parcel(hashlib.sha256(content).hexdigest()[:20], content)

    def subject_key(self, unit: Unit, hardware: str) -> str:
        """Trials with the same key can be compared with each other."""
        sizes = sorted(self.problem.sizes.items())
        parts = self.match.structure, self.match.precision, unit.stage, sizes, self.target.name, hardware
        return hashlib.sha256(repr((*parts, compiler_digest())).encode()).hexdigest()[:32]

    def merged(self, picks: Mapping[str, Pick]) -> StageDirectives:
        """The directives of the whole op, from one pick for each unit."""
        merged: dict[str, tuple[Directive, ...]] = {}
        for unit in self.units:
            sketch_name, choices = picks[unit.name]
            for sketches in unit.members.values():
                own = next((s.directives(choices) for s in sketches if s.name == sketch_name), None)
                merged.update(own or sketches[0].directives(sketches[0].default) or {})
        return merged

    def learn_profile(self, steps: Sequence[tuple[str, float]]) -> None:
        """A step that is no root, such as the copy of an operand, counts for the root that follows it."""
        units = {name: unit for unit in self.units for name in unit.members}
        pending = 0.0
        for name, seconds in steps:
            pending += seconds
            if name in units:
                units[name].profiled, pending = (units[name].profiled or 0.0) + pending, 0.0

    def seconds_of(self, unit: Unit) -> float | None:
        """What the unit now takes of a call, if anything is known. The search of rewrites has a fixed share."""
        if unit is self.rewrites:
            return _REWRITES_SHARE * min((each.outcome.seconds for each in self.incumbents), default=0.0)
        if unit.best == math.inf:
            return unit.profiled
        if unit.profiled is None:
            return len(unit.members) * unit.best
        return unit.profiled * unit.best / self.start_seconds(unit)

    @property
    def trials_lacking(self) -> int:
        """How many more it would take to learn something of the stages that take half of the time."""
        timed = any(unit.profiled for unit in self.units)
        weights = [(unit.profiled or 0.0) if timed else unit.cost * len(unit.members) for unit in self.units]
        left, lacking = sum(weights) / 2, 0
        for weight, unit in sorted(zip(weights, self.units, strict=True), key=lambda pair: -pair[0]):
            lacking += 0 if unit.exhausted else max(_TRIALS_TO_LEARN - len(unit.trials), 0)
            left -= weight
            if left <= 0:
                break
        return lacking

    def keep(self, trial: Trial) -> None:
        """Remember a trial of the whole op, if it is one of the best."""
        self.compile_seconds = self.compile_seconds or trial.outcome.compile_seconds
        self._since_heat += 1
        if trial.outcome.status == "ok" and (trial.outcome.kernel or not self.qualified):
            self.finalists = _fastest([*self.finalists, trial], _FINALISTS)

    def next_heat(self) -> list[Trial]:
        """Those that are due to be timed against each other, if any are."""
        if self._since_heat < _TRIALS_PER_HEAT or len(self.qualified) + len(self.finalists) <= _QUALIFIED:
            return []
        self._since_heat = 0
        return [*self.qualified, *self.finalists]

    def end_heat(self, entrants: list[Trial], timed: list[Trial]) -> None:
        if qualified := _fastest([each for each in timed if each.outcome.status == "ok"], _QUALIFIED):
            self.qualified = qualified
            self.finalists = [each for each in self.finalists if each not in entrants]

    @property
    def contenders(self) -> list[Trial]:
        """The best trials of the whole op, less those that trail by more than noise. Timing them again takes long."""
        best = [*self.qualified, *self.finalists]
        # Only times that were scaled alike can be compared, and a heat times its entrants afresh.
        least = min((each.outcome.seconds for each in self.finalists), default=math.inf)
        had = [rival.directives for rival in self.incumbents]
        hopeful = [each for each in best if each in self.qualified or each.outcome.seconds < _TRAILING * least]
        return [each for each in hopeful if each.directives not in had]

    def challengers(self) -> list[Trial]:
        """What goes into the play-off against the incumbents."""
        if self.units and self.units[0].stage is None:
            found = self.contenders
        else:
            picks = {unit.name: self._best_pick(unit) for unit in self.units}
            found = [Trial(self.merged(picks), picks, Outcome("ok"))]
        if variant := self.best_variant:
            picks = {unit.name: self._best_pick(unit) for unit in self.units}
            plain, tuned = (self._variants.directives(variant, each) for each in ({}, picks))
            found += [Trial(each, {}, Outcome("ok")) for each in [plain, tuned != plain and tuned] if each]
        had = [rival.directives for rival in (*self.incumbents, *self.unmeasured)]
        return [trial for trial in found if trial.directives not in had]

    @property
    def best_variant(self) -> str | None:
        """The choice of rewrites that beat the usual one, if any did."""
        unit = self.rewrites
        wins = [
            (each.seconds, pick.sketch) for pick, each in unit.trials if each.seconds < _STAGE_GAIN * (unit.pace or 0)
        ]
        return min(wins)[1] if wins else None

    def _best_pick(self, unit: Unit) -> Pick:
        start = self.fallback.picks.get(unit.name, unit.search.default)
        start = start if unit.search.directives(start) else unit.search.default
        scored = [(each.seconds * (_STAGE_GAIN if pick == start else 1), pick) for pick, each in unit.trials]
        return min([(math.inf, start), *scored], key=lambda score: score[0])[1]

    @property
    def counts(self) -> Counter[str]:
        """This run's trials, by status."""
        return Counter(outcome.status for unit in self.searches for _, outcome in unit.trials[unit.resumed :])

    def start_seconds(self, unit: Unit) -> float:
        """The time that a unit, which has had a successful trial, started from."""
        working = [(pick, outcome.seconds) for pick, outcome in unit.trials if outcome.status == "ok"]
        start = self.fallback.picks.get(unit.name, unit.search.default)
        return next((seconds for pick, seconds in working if pick == start), working[0][1])

    @property
    def speedup(self) -> float | None:
        """An estimate of the gain so far."""
        measured = [unit for unit in self.units if unit.best < math.inf]
        if not measured:
            return None
        firsts = [self.start_seconds(unit) for unit in measured]
        weights = [len(unit.members) for unit in measured]
        return float(np.dot(firsts, weights) / np.dot([unit.best for unit in measured], weights))
