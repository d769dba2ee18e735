"""What results are held to: the whole reference or, where that would take seconds, a sample of it and each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.dsl.dtypes import float_limits, is_float
from tilewright.dsl.expr import Array
from tilewright.dsl.reference import mismatches
from tilewright.dsl.reference_scalars import wide
from tilewright.runtime.memory import HostArray
from tilewright.tuning.boxes import Box, Boxes, slices

BOX_WORK = 2e6
MOST_WORK = 2.5e7  # about a second at most
_DISPUTES = 4  # elements that are looked into, for each result
_ROUNDINGS = (
    64  # of the largest element; results that are closer than this are not disputed, if nothing better is known
)


class Known(NamedTuple):
    """Part of the reference."""

    box: Box
    values: HostArray
    tolerances: HostArray

    def mistake(self, name: str, result: HostArray) -> str | None:
        got = result[slices(self.box)]
        wrong = mismatches(got, self.values, self.tolerances)
        if not wrong.any():
            return None
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        place = [span[index] for span, index in zip(self.box, at, strict=True)]
        return f"{name}{place} is {got[at]} instead of {self.values[at]}; {wrong.sum()} of {wrong.size} are wrong"


class Marker:
    """For one result, all of whose reference is known."""

    def __init__(self, name: str, values: HostArray, tolerances: HostArray) -> None:
        self.name, self.accepted = name, values  # the latest that passed
        self._known = [Known(tuple(map(range, values.shape)), values, tolerances)]

    def _is_accepted(self, result: HostArray) -> bool:
        return np.array_equal(result, self.accepted)  # many candidates sum in the same order

    def _known_mistake(self, result: HostArray) -> str | None:
        return next(filter(None, (known.mistake(self.name, result) for known in self._known)), None)

    def mistake(self, result: HostArray) -> str | None:
        if self._is_accepted(result):
            return None
        found = self._known_mistake(result)
        self.accepted = self.accepted if found else result.copy()
        return found

    def start_again(self) -> None:
        """The next result comes from a kernel that the later ones have to answer to."""


class SamplingMarker(Marker):
    """A result must be right in a few boxes, and is compared in every element with the first that was.

    Where the two differ most, the reference is evaluated too, and decides.
    """

    def __init__(self, output: Array, boxes: Boxes, inputs: Sequence[HostArray]) -> None:
        self._output, self._boxes, self._inputs = output, boxes, inputs
        shape = tuple(map(len, boxes.whole(output)))
        self.name, self.accepted, self._known = output.name, np.zeros(shape, output.dtype), []
        self._has_standard = False
        # Loops go wrong at their ends, and between those all elements are much alike.
        for at in ([0] * len(shape), [n - 1 for n in shape], [n * 3 // 7 for n in shape]) if math.prod(shape) else ():
            box = boxes.around(output, at, BOX_WORK)
            if boxes.work(output, box) > MOST_WORK:
                break
            self._learn(box)
            self.accepted[slices(box)] = self._known[-1].values

    @property
    def has_sample(self) -> bool:
        return bool(self._known)

    def _learn(self, box: Box) -> None:
        self._known.append(Known(box, *self._boxes.evaluate(self._output, box, self._inputs)))

    def _disputed(self, result: HostArray) -> list[tuple[int, ...]]:
        """The elements that are furthest from the standard, of those that rounding does not easily explain."""
        got, other = result.reshape(-1), self.accepted.reshape(-1)
        places = np.flatnonzero((got != other) & ((got == got) | (other == other)))
        if is_float(result.dtype) and places.size:
            usual = [np.max(each.tolerances, where=np.isfinite(each.tolerances), initial=0) for each in self._known]
            with np.errstate(all="ignore"):
                theirs = wide(other[places])
                gaps = np.nan_to_num(np.abs(wide(got[places]) - theirs), nan=np.inf)
                scale = np.max(np.abs(theirs), where=np.isfinite(theirs), initial=0)
            allowed = float(np.median(usual)) if usual else _ROUNDINGS * float(float_limits(result.dtype).eps) * scale
            places, gaps = places[gaps > allowed], gaps[gaps > allowed]
            places = places[np.argsort(-gaps)]
        return [tuple(map(int, np.unravel_index(place, result.shape))) for place in places[:_DISPUTES]]

    def mistake(self, result: HostArray) -> str | None:
        if self._has_standard and self._is_accepted(result):
            return None
        for at in self._disputed(result) if self._has_standard else ():
            if not any(all(map(range.__contains__, known.box, at)) for known in self._known):
                box = self._boxes.around(self._output, at, BOX_WORK)
                is_dear = self._boxes.work(self._output, box) > MOST_WORK  # so that it is never needed again
                self._learn(self._boxes.whole(self._output) if is_dear and not self._known else box)
        found = self._known_mistake(result)
        if not found and not self._has_standard:
            self.accepted, self._has_standard = result.copy(), True
        return found

    def start_again(self) -> None:
        self._has_standard = False
