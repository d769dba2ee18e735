"""Which schedule a compilation gets: the user's own, then a tuned one, then a shipped one, else the default."""

from __future__ import annotations

import enum
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tilewright.dsl.errors import Error, suggest, user_line
from tilewright.dsl.tensors import Program
from tilewright.runtime.cache import cache_dir
from tilewright.runtime.targets import OpenClTarget, Target
from tilewright.schedules.builder import Schedule, directives_of
from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.file import Entry, Match, read_schedules
from tilewright.schedules.matching import Call, Fit

ScheduleArgument: TypeAlias = str | os.PathLike[str] | Schedule | None


class Source(enum.Enum):
    OBJECT = "tw.Schedule"
    FILE = "schedule file"
    TUNED = "tuned result"
    SHIPPED = "shipped schedule"
    DEFAULT = "default scheduler"


DEFAULT_ORIGIN = Source.DEFAULT.value


class Found(NamedTuple):
    entry: Entry | None = None
    origin: str = DEFAULT_ORIGIN  # for people
    source: Source = Source.DEFAULT
    fit: Fit = Fit.EXACT

    @property
    def directives(self) -> StageDirectives:
        return self.entry.stages if self.entry else {}

    @property
    def was_asked_for(self) -> bool:
        """Whether the user chose these directives for this very op, so that a fault in them is an error."""
        return self.source in (Source.OBJECT, Source.FILE) and self.fit is Fit.EXACT


class ScheduleWarning(UserWarning):
    """A schedule that was expected to apply, and does not."""


def warn(message: str) -> None:
    file, _, line = (user_line() or "tilewright:0").rpartition(":")
    warnings.warn_explicit(message, ScheduleWarning, file, int(line))


def match_of(program: Program, target: Target, precision: str) -> Match:
    return Call(program, target, precision).match


def _file_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text)[:60]


def tuned_folder() -> Path:
    return cache_dir() / "schedules"


def tuned_path(op_name: str, target: Target) -> Path:
    """Where results go that were not given a file. An OpenCL family spans devices that have little in common."""
    hardware = target.device if isinstance(target, OpenClTarget) else target.family
    return tuned_folder() / _file_name(hardware) / f"{_file_name(op_name)}.toml"


def shipped_path(target: Target) -> Path:
    return Path(__file__).with_name(f"{target.family}.toml")


def stored_entries(path: str | os.PathLike[str]) -> list[Entry]:
    """The entries of a file that the user did not name, which may be missing or damaged."""
    try:
        return read_schedules(path) if os.path.exists(path) else []
    except Error as error:
        warn(f"{error}. Its schedules are not used: mend or delete the file")
        return []


def _no_entry(path: str | os.PathLike[str], entries: list[Entry], call: Call) -> str:
    name = call.program.name
    if any(entry.op == name for entry in entries):
        tensors = ", ".join([*call.inputs, *call.constants])
        return f"{path} is not used: its entries for {name} are for other calls than {tensors} on {call.target.family}"
    return f"{path} is not used: it has no entry for {name}. {suggest(name, dict.fromkeys(e.op for e in entries))}"


def _candidates(entries: list[Entry], source: Source, call: Call) -> list[tuple[Entry, Fit]]:
    """The entries that bear on `call`, best first: those that say most about what they are for, then the surest."""
    name, author = call.program.name, call.program.provenance.author
    # A user's op may share its name and shapes with one of the library: the shipped entry was never theirs.
    least = Fit.CHANGED if source is not Source.SHIPPED or author == "library" else Fit.RENAMED

    def rank(candidate: tuple[Entry, Fit]) -> tuple[object, ...]:
        entry, fit = candidate
        said = sum(map(bool, vars(entry.match).values()))
        return fit > Fit.CHANGED, fit is not Fit.RENAMED, said, fit, entry.op == name

    return sorted([(entry, fit) for entry in entries if (fit := call.fit(entry)) >= least], key=rank, reverse=True)


def _choose(candidates: list[tuple[Entry, Fit]], source: Source, call: Call) -> Found | None:
    name, (entry, fit) = call.program.name, candidates[0]
    if fit is Fit.CHANGED or not entry.match.structure:
        for stale in [each for each, fit in candidates if fit is Fit.CHANGED][:1]:
            warn(f"{stale.where}: {name} has changed since this entry was tuned, so it is not used: tune again")
    if fit is Fit.CHANGED:
        return None
    origin = f"{source.value} for {call.target.family}" if source is Source.SHIPPED else f"{source.value} {entry.where}"
    if fit is Fit.REWRITTEN:
        origin += ", tuned for an earlier definition"
        if call.program.provenance.author != "library":  # one digest covers both parts, so either may have changed
            warn(
                f"{entry.where}: {name} has changed since this entry was tuned, perhaps only in what it takes from "
                "Tilewright, so the entry is used as far as it fits: tune again to be sure of it"
            )
    return Found(entry, origin, source, fit)


def find(program: Program, target: Target, precision: str, schedule: ScheduleArgument, *, quiet: bool = False) -> Found:
    """With `quiet`, the file `schedule` need not have an entry for the call."""
    if isinstance(schedule, Schedule):
        return Found(Entry(program.name, directives_of(schedule)), Source.OBJECT.value, Source.OBJECT)
    if not isinstance(schedule, str | os.PathLike | None):
        raise Error(f"schedule must be the path of a file or a tw.Schedule, not {type(schedule).__name__}", user_line())
    call = Call(program, target, precision)
    places = {} if schedule is None else {Source.FILE: schedule}
    places |= {Source.TUNED: tuned_path(program.name, target), Source.SHIPPED: shipped_path(target)}
    for source, path in places.items():
        entries = read_schedules(path) if source is Source.FILE else stored_entries(path)
        if candidates := _candidates(entries, source, call):
            if found := _choose(candidates, source, call):
                return found
        elif source is Source.FILE and not quiet:
            warn(_no_entry(path, entries, call))
    return Found()
