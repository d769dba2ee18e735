"""Which schedule a compilation gets: the user's own, then a tuned one, then a shipped one, else the default."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tilewright.dsl import fingerprint
from tilewright.dsl.errors import Error, suggest, user_line
from tilewright.dsl.spec import Spec
from tilewright.dsl.tensors import Constant, Program, topological
from tilewright.runtime.cache import cache_dir
from tilewright.runtime.targets import OpenClTarget, Target
from tilewright.schedules.builder import Schedule, directives_of
from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.file import Entry, Match, read_schedules

ScheduleArgument: TypeAlias = str | os.PathLike[str] | Schedule | None

DEFAULT_ORIGIN = "default scheduler"
_TUNED, _SHIPPED = "tuned result", "shipped schedule"


class Found(NamedTuple):
    directives: StageDirectives  # empty for the default scheduler
    origin: str  # in words

    @property
    def was_asked_for(self) -> bool:
        return not self.origin.startswith((_TUNED, _SHIPPED))


class ScheduleWarning(UserWarning):
    """A schedule that was expected to apply, and does not."""


def warn(message: str) -> None:
    file, _, line = (user_line() or "tilewright:0").rpartition(":")
    warnings.warn_explicit(message, ScheduleWarning, file, int(line))


def format_spec(described: Spec) -> str:
    """As the command line takes it."""
    has_words = any(isinstance(size, str) and (len(size) > 1 or size == "x") for size in described.shape)
    shape = ("," if has_words else "x").join(map(str, described.shape)) or "()"
    quantisation = f":{described.scale}:{described.zero_point}" if isinstance(described.scale, float) else ""
    return f"{shape}:{described.dtype.name}{quantisation}"


def match_of(program: Program, target: Target, precision: str) -> Match:
    inputs = zip(program.inputs, program.input_specs, strict=True)
    constants = [array for array in topological(program.outputs) if isinstance(array, Constant)]
    attributes = ", ".join(f"{key}={value!r}" for key, value in program.attributes.items() if value is not None)
    return Match(
        target.family,
        precision,
        tuple(f"{array.name}={format_spec(described)}" for array, described in inputs),
        tuple(f"{array.name}={format_spec(Spec(array.shape, array.dtype))}" for array in constants),
        re.sub(r" at 0x[0-9a-f]+", "", attributes),
        fingerprint.structure(program),
    )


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


def stored_entries(path: Path) -> list[Entry]:
    """The entries of a file that the user did not name, which may be missing or damaged."""
    try:
        return read_schedules(path) if os.path.exists(path) else []
    except Error as error:
        warn(f"{error}. Its schedules are not used: mend or delete the file")
        return []


def _fits(entry: Entry, name: str, wanted: Match, target: Target) -> bool:
    given = entry.match
    kind = "opencl" if isinstance(target, OpenClTarget) else "cpu"
    if given.target not in ("", kind, target.family, target.name.lower()):
        return False
    if given.precision not in ("", wanted.precision):
        return False
    if given.structure:
        return given.structure == wanted.structure
    tensors_fit = set(given.inputs) <= set(wanted.inputs) and set(given.constants) <= set(wanted.constants)
    return entry.op == name and tensors_fit and given.attributes in ("", wanted.attributes)


def _best(entries: list[Entry], name: str, wanted: Match, target: Target) -> Entry | None:
    """The fitting entry that says most about what it is for."""
    fitting = [entry for entry in entries if _fits(entry, name, wanted, target)]
    return max(fitting, key=lambda entry: (sum(map(bool, vars(entry.match).values())), entry.op == name), default=None)


def _stale(entries: list[Entry], name: str, wanted: Match) -> Iterator[Entry]:
    """Entries for this very call, tuned for another definition of the op."""
    for entry in entries:
        if entry.op == name and entry.match != wanted == dataclasses.replace(entry.match, structure=wanted.structure):
            yield entry


def _no_entry(path: str | os.PathLike[str], entries: list[Entry], name: str, wanted: Match) -> str:
    if any(entry.op == name for entry in entries):
        call = ", ".join([*wanted.inputs, *wanted.constants])
        return f"{path} is not used: its entries for {name} are for other calls than {call} on {wanted.target}"
    return f"{path} is not used: it has no entry for {name}. {suggest(name, dict.fromkeys(e.op for e in entries))}"


def find_entry(
    program: Program, target: Target, precision: str, schedule: ScheduleArgument, *, quiet: bool = False
) -> tuple[Entry | None, str]:
    """The entry that applies, if any, and its origin in words. With `quiet`, the file `schedule` need not have one."""
    if isinstance(schedule, Schedule):
        return Entry(program.name, directives_of(schedule)), "tw.Schedule"
    places: list[tuple[str, str | os.PathLike[str], list[Entry]]] = []
    if isinstance(schedule, str | os.PathLike):
        places.append(("schedule file", schedule, read_schedules(schedule)))
    elif schedule is not None:
        raise Error(f"schedule must be the path of a file or a tw.Schedule, not {type(schedule).__name__}", user_line())
    for kind, path in (_TUNED, tuned_path(program.name, target)), (_SHIPPED, shipped_path(target)):
        places.append((kind, path, stored_entries(path)))
    if schedule is None and not any(entries for _, _, entries in places):
        return None, DEFAULT_ORIGIN
    wanted = match_of(program, target, precision)
    for kind, source, entries in places:
        best = _best(entries, program.name, wanted, target)
        # A user's op may share its name and shapes with one of the library: the shipped entry was never theirs.
        exact = best is not None and best.match.structure
        stale = None if exact or kind == _SHIPPED else next(_stale(entries, program.name, wanted), None)
        if stale:
            warn(f"{stale.where}: {program.name} has changed since this entry was tuned, so it is not used: tune again")
        if best:
            return best, f"{kind} for {target.family}" if kind == _SHIPPED else f"{kind} {best.where}"
        if source is schedule and not stale and not quiet:
            warn(_no_entry(source, entries, program.name, wanted))
    return None, DEFAULT_ORIGIN


def find(program: Program, target: Target, precision: str, schedule: ScheduleArgument) -> Found:
    entry, origin = find_entry(program, target, precision, schedule)
    return Found(entry.stages if entry else {}, origin)
