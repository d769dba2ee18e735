"""How the loops of a reduction are divided among levels of accumulators.

Inner levels keep a tile in registers, and keep a float sum accurate: each addition to a total can cost half an eps of
it, so no term may pass through more than `MOST_ROUNDINGS` of them, whatever the schedule.

    for r in range(n):             for block in range(ceil(n / 160)):
        total += x[r]                  part = 0
                                       for r in range(160 * block, min(160 * block + 160, n)):
                                           part += x[r]
                                       total += part
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.dsl.analysis import Role
from tilewright.dsl.index import ceil_div, fresh_var
from tilewright.schedules.plan.loops import Loop

_COMPENSATED_ROUNDINGS = 4  # what a compensated sum of any length costs
_SHORTEST_BLOCK = 64  # terms; rather than use shorter blocks, the outer sum is compensated
_FEW_MERGES = 32  # that an outer level of a schedule takes without compensation


class Level(NamedTuple):
    """Each iteration of `outer` gathers the terms of `inner` in fresh accumulators, and merges those."""

    outer: list[Loop]
    inner: list[Loop]
    compensated: bool
    room: float  # the roundings that are left for the inner levels


def chain(loops: Sequence[Loop]) -> float:
    """How many times `loops` update one accumulator."""
    lengths = [_length(loop) for loop in loops if loop.reduces and loop.kind != "vector"]
    return 0 if 0 in lengths else math.prod(lengths)


def _length(loop: Loop) -> float:
    return loop.block[1] if loop.block else math.inf if loop.extent.terms else loop.extent.offset


def is_innermost(loops: Sequence[Loop]) -> bool:
    """Whether the schedule asks for no further level inside one that starts at the first of `loops`."""
    return _scheduled_cut(loops, True) is None


def _scheduled_cut(loops: Sequence[Loop], fresh: bool) -> int | None:
    rolled = [position for position, loop in enumerate(loops) if not loop.reduces and loop.kind == "serial"]
    for position, loop in enumerate(loops):
        after_rolled = rolled and position > rolled[-1] and not any(e.reduces for e in loops[rolled[-1] : position])
        if position and loop.reduces and loop.kind != "vector" and (loop.accumulate or after_rolled):
            return position
    return 0 if not fresh and any(loop.reduces and loop.kind == "vector" for loop in loops) else None


def next_level(loops: list[Loop], fresh: bool, room: float) -> Level | None:
    """None if one accumulator takes all of `loops`. With `fresh`, its lanes have accumulators of their own."""
    cut = _scheduled_cut(loops, fresh)
    if cut is None:
        return _blocks(loops, int(room)) if chain(loops) > room else None
    merges = chain(loops[:cut])
    is_long = merges + chain(loops[cut:]) > room and merges > min(_FEW_MERGES, room / 4)
    left = room - (_COMPENSATED_ROUNDINGS if is_long else merges) if room < math.inf else room
    return Level(loops[:cut], loops[cut:], is_long, max(left, 2 * _COMPENSATED_ROUNDINGS))


def _blocks(loops: list[Loop], room: int) -> Level:
    most = room - _COMPENSATED_ROUNDINGS
    at = next(at for at in reversed(range(len(loops))) if chain(loops[at:]) > most)
    loop, inside, around = loops[at], int(chain(loops[at + 1 :])), chain(loops[:at])
    extent = _length(loop)

    def is_plain(steps: int) -> bool:
        merges = around * math.ceil(extent / steps) if extent < math.inf else math.inf
        return steps * inside + merges <= room

    # Whole blocks have a trip count that the target's own compiler knows, and powers of two suit unknown extents.
    lengths = range(most // inside, max(math.ceil(min(_SHORTEST_BLOCK, most // 2) / inside), 1) - 1, -1)
    if extent < math.inf:
        even = [steps for steps in lengths if extent % steps == 0]
        steps = next(filter(is_plain, itertools.chain(even, lengths)), next(itertools.chain(even, lengths), 1))
    else:  # no length is plain, and in 16 bits there are a million of them
        power = 1 << lengths.start.bit_length() - 1
        steps = power if power in lengths else next(iter(lengths), 1)
    if steps == 1:
        return Level(loops[: at + 1], loops[at + 1 :], not is_plain(1), math.inf)
    block = Loop(
        fresh_var(f"{loop.name}_block"), ceil_div(loop.extent, steps), Role.TERM, loop.rank, loop.kind, open=loop.open
    )
    within = replace(loop, block=(block.var.index * steps, steps), accumulate=False, open=False)
    return Level([*loops[:at], block], [within, *loops[at + 1 :]], not is_plain(steps), math.inf)
