"""Directives for a tuned entry whose own no longer fit, from the choices that the tuner recorded beside them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.fingerprint import stage_structure
from tilewright.dsl.stages import Stage
from tilewright.schedules.directives import Directive, StageDirectives
from tilewright.schedules.file import Entry, Pick
from tilewright.schedules.lookup import DEFAULT_ORIGIN, Found, Source, warn
from tilewright.schedules.matching import Fit
from tilewright.schedules.sketch import Sketch

Roots: TypeAlias = Sequence[tuple[Stage, list[Sketch]]]
_Built = TypeVar("_Built")


def _outline(directives: Sequence[Directive]) -> list[object]:
    """What is left of directives when each name gives way to the order in which it first appears."""
    numbers: dict[str, int] = {}

    def nameless(value: object) -> object:
        if isinstance(value, tuple):
            return [nameless(each) for each in value]
        return numbers.setdefault(value, len(numbers)) if isinstance(value, str) else value

    return [(type(each), nameless(dataclasses.astuple(dataclasses.replace(each, where=None)))) for each in directives]


def _replayed(
    stage: str, sketches: Sequence[Sketch], pick: Pick, recorded: Sequence[Directive], trust_names: bool
) -> StageDirectives | None:
    """A sketch may be named after an axis, so it is also known by its choices and by the loops that they give."""
    ranked = []
    for sketch in sketches:
        is_named = sketch.name == pick.sketch
        if is_named or sketch.default.keys() == pick.choices.keys():
            own = dict(sketch.default) | {key: value for key, value in pick.choices.items() if key in sketch.default}
            nearest = sketch.nearest(pick.choices)
            offered = all(isinstance(value, int) or value == nearest[key] for key, value in own.items())
            if directives := offered and sketch.directives(own) or sketch.directives(nearest):
                is_alike = _outline(directives.get(stage, ())) == _outline(recorded)
                ranked.append(((is_named and trust_names, is_alike, is_named), directives))
    return max(ranked, key=lambda each: each[0])[1] if ranked else None


def replay(entry: Entry, roots: Roots, *, trust_names: bool) -> StageDirectives:
    """Empty if no choice applies. Stages without one are left to the default scheduler."""
    units: dict[str, dict[str, list[Sketch]]] = {}  # as in the tuner, where equal stages share the pick of the first
    for stage, sketches in roots:
        units.setdefault(stage_structure(stage), {})[stage.name] = sketches
    recorded = [next((name for name in members if name in entry.picks), None) for members in units.values()]
    if None in recorded and len(entry.picks) == len(units):
        unclaimed = (name for name in entry.picks if name not in recorded)
        recorded = [name or next(unclaimed) for name in recorded]
    merged: dict[str, tuple[Directive, ...]] = {}
    for members, name in zip(units.values(), recorded, strict=True):
        if name is not None:
            for member, sketches in members.items():
                found = _replayed(member, sketches, entry.picks[name], entry.stages.get(name, ()), trust_names)
                merged.update(found or {})
    return merged


def first_that_fits(
    found: Found, build: Callable[[StageDirectives, str], _Built], name: str, roots: Callable[[], Roots]
) -> _Built:
    """`build(directives, origin)` with what was found, or else with its choices replayed, or else with the default."""
    entry, renamed = found.entry, found.fit is Fit.RENAMED
    problem = ScheduleError("its stages or axes have been renamed")
    if not renamed:  # the old names might all exist still, and mean other loops
        try:
            return build(found.directives, found.origin)
        except ScheduleError as error:
            if entry is None:
                raise
            problem = error
    if entry and entry.picks and (directives := replay(entry, roots(), trust_names=not renamed)):
        with contextlib.suppress(ScheduleError):
            built = build(directives, f"{found.origin}, replayed from its choices")
            if found.fit is Fit.EXACT and found.source is not Source.SHIPPED:  # the cause may be a slip in editing
                warn(
                    f"the directives of the {found.origin} no longer fit {name}, so its choices are replayed: {problem}"
                )
            return built
    if found.was_asked_for:
        raise problem
    warn(f"the {found.origin} no longer fits {name}, so the default schedule is used: {problem}")
    return build({}, DEFAULT_ORIGIN)
