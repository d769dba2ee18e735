"""Sliding windows: in each iteration of a loop, a producer computes only the rows that are new, into folded storage.

Every iteration is alike. To fill the window, the loop starts early for the producer, which therefore counts the
iterations by a counter of its own. So does every stage that such a producer reads at the same loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.dsl.bounds import Span, span
from tilewright.dsl.conditions import all_of, conjuncts, within
from tilewright.dsl.expr import Read, substitute
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Index, Max, Min, Var, as_index, ceil_div, fresh_var, linear, substitute_index
from tilewright.dsl.stages import Gather
from tilewright.runtime.targets import CACHE_LINE
from tilewright.schedules.plan.loops import Loop
from tilewright.schedules.plan.regions import Fold, Use, Window, infer_window

_SLACKS = (0, 1, 2, 3, 4, 8, 16, 32)  # rows by which a clamp may move a read out of the window that it would have had


class Reading(NamedTuple):
    use: Use
    counter: Loop  # the loop of the producer's place, or the reader's own counter for it
    facts: Facts  # wherever the value that is read counts


def lead_of(counter: Loop, loop: Loop) -> int:
    """The iterations by which `counter` starts before `loop`."""
    return (counter.extent - loop.extent).offset


def early_counter(loop: Loop, lead: int) -> Loop:
    return replace(loop, var=loop.var.fresh(), extent=loop.extent + lead)


def counted_by(index: Index, old: Loop, new: Loop) -> Index:
    """In terms of another counter for the same loop."""
    return substitute_index(index, {old.var: new.var.index + lead_of(old, new)})


def retimed(reading: Reading, counter: Loop) -> Use:
    (read, loops), own = reading.use, reading.counter
    values = {own.var: counted_by(own.var.index, own, counter)}
    moved = substitute(read, values)
    assert isinstance(moved, Read)
    return Use(moved, {var: substitute_index(extent, values) for var, extent in loops.items()})


def unclamped(index: Index) -> Index:
    """What `index` is away from the edges at which it is clamped."""
    total = as_index(index.offset)
    for atom, k in index.terms:
        moving = [part for part in atom.parts if not all(var.is_size for var in part.variables)]
        is_clamp = isinstance(atom, Min | Max) and len(moving) == 1
        total += unclamped(moving[0]) * k if is_clamp else linear([(atom, k)])
    return total


def _steady_span(uses: Sequence[Use], dim: int) -> Span | None:
    """What is read of `dim` away from clamped edges, if its ends lie a fixed distance apart."""
    ends: list[Index] = []
    for read, loops in uses:
        index = read.indices[dim]
        found = span(unclamped(index), loops, Facts()) if isinstance(index, Index) else None
        if found is None:
            return None
        ends += found
    if len({end.terms for end in ends}) != 1:
        return None
    return Span(min(ends, key=lambda end: end.offset), max(ends, key=lambda end: end.offset))


def _proved_span(readings: Sequence[Reading], dim: int, loop: Loop) -> Span | None:
    """A steady span in terms of `loop`, widened until the reads are proved to lie in it at the edges too."""

    def holds(end: Index, sign: int) -> bool:
        for (read, _), counter, facts in readings:
            index = read.indices[dim]
            if not isinstance(index, Index) or not facts.non_negative((counted_by(end, loop, counter) - index) * sign):
                return False
        return True

    region = _steady_span([retimed(reading, loop) for reading in readings], dim)
    if region is None:
        return None
    lo = next((region.lo - slack for slack in _SLACKS if holds(region.lo - slack, -1)), None)
    hi = next((region.hi + slack for slack in _SLACKS if holds(region.hi + slack, 1)), None)
    return None if lo is None or hi is None else Span(lo, hi)


def without_clamps(readings: Sequence[Reading], loop: Loop) -> list[Reading]:
    """Readings that cover these. Clamps would nest along a chain of stages, and hide how large a region is."""
    plain = list(readings)
    for dim, indices in enumerate(zip(*[each.use.read.indices for each in readings], strict=True)):
        is_clamped = any(isinstance(index, Index) and unclamped(index) is not index for index in indices)
        region = _proved_span(readings, dim, loop) if is_clamped else None
        if region is None or not region.lo.terms:
            continue
        within_it = fresh_var("position")
        for number, ((read, loops), counter, facts) in enumerate(plain):
            at = (*read.indices[:dim], counted_by(region.lo, loop, counter) + within_it.index, *read.indices[dim + 1 :])
            plain[number] = Reading(
                Use(Read(read.array, at), {**loops, within_it: region.hi - region.lo + 1}), counter, facts
            )
    return plain


def slide(stage: Gather, readings: Sequence[Reading], loop: Loop, facts: Facts) -> tuple[Loop, Window] | None:
    """The stage's counter and window, if what is read moves steadily forward. `facts` hold outside `loop`."""
    for dim, position in enumerate(stage.at):
        assert isinstance(position, Index)
        region = _proved_span(readings, dim, loop) if position.terms else None
        if region is None or (region.lo.stride(loop.var) or 0) <= 0:
            continue
        major, period = max(position.terms, key=lambda term: term[1])  # phases are always computed together
        assert isinstance(major, Var)
        if any(k % period for _, k in region.hi.terms):
            continue
        lo, hi = region.lo // period, region.hi // period
        step, rows = hi.coefficient(loop.var), (hi - lo).offset + 1
        lead = max(lead_of(each.counter, loop) for each in readings) + (rows - 1) // step
        counter, new = early_counter(loop, lead), min(step, rows)
        start = counted_by(hi, loop, counter) - (new - 1)

        # The other dimensions hold what any iteration reads, since rows outlive the iteration that computes them.
        plain = without_clamps(readings, loop)
        uses = [Use(read, {**loops, own.var: own.extent}) for (read, loops), own, _ in plain]
        whole = infer_window(stage, uses, facts)
        origin, shape, regions = list(whole.origin), list(whole.shape), list(whole.region)
        origin[dim], shape[dim], regions[dim] = ZERO, as_index(rows * period), region
        if dim < len(shape) - 1:
            shape[-1] = _in_whole_lines(shape[-1], stage.array.dtype.itemsize)
        needed = [cond for cond in conjuncts(whole.needed) if major not in cond.variables]
        needed.append(within(major.index, dict(stage.axes)[major]))
        axes = whole.axes | {major: (start, as_index(new))}
        fold = Fold(dim, new * period, lead)
        return counter, Window(tuple(origin), tuple(shape), axes, all_of(needed), tuple(regions), fold)
    return None


def _in_whole_lines(extent: Index, itemsize: int) -> Index:
    """Long rows start on cache lines."""
    line = CACHE_LINE // itemsize
    return ceil_div(extent, line) * line if extent.terms or extent.offset > 4 * line else extent
