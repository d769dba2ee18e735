"""The reference for a box of one result, from only those parts of the earlier stages that the box needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import TypeAlias

from tilewright.dsl.editing import point_at, swap_reads
from tilewright.dsl.expr import Array, Axis, Read, Reduce, reads, reductions, substitute, walk
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Index, as_index, fresh_var, substitute_index
from tilewright.dsl.inversion import invert
from tilewright.dsl.reference import evaluate_with_tolerances
from tilewright.dsl.stages import Gather, Scatter, Stage, plain_gather
from tilewright.dsl.tensors import Program
from tilewright.dsl.work import estimate, points
from tilewright.runtime.memory import HostArray

Box: TypeAlias = tuple[range, ...]
_LEAST_SAVING, _TOLERABLE = 0.5, 4  # factors of the work
_TERMS_PER_NODE = 8  # the evaluator gets through so many terms of a sum in the time of one elementwise operation


def work_of(stages: Iterable[Stage], sizes: Mapping[str, int]) -> float:
    """Roughly, the elementwise operations that evaluating them takes."""

    def of_terms(node: Reduce) -> float:
        looks_up = any(read.static is None for read in reads(*node.terms))
        return points(node.axes, sizes) / (1 if looks_up else _TERMS_PER_NODE)

    def at_a_point(stage: Stage) -> float:
        return sum(1 for _ in walk(*stage.expressions)) + sum(map(of_terms, reductions(*stage.expressions)))

    return sum(points(stage.axes, sizes) * at_a_point(stage) for stage in stages)


def _hull(first: Box, second: Box) -> Box:
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


class Boxes:
    def __init__(self, program: Program, stages: Sequence[Stage], sizes: Mapping[str, int], precision: str) -> None:
        self._program, self._sizes, self._precision = program, sizes, precision
        self._stages = [isinstance(stage, Scatter) and invert(stage, Facts()) or stage for stage in stages]
        self._values = {var: as_index(sizes[var.name]) for var in program.sizes}
        self._cropped, self._sides = functools.cache(self._crop), functools.cache(self._find_sides)

    def whole(self, array: Array) -> Box:
        return tuple(range(estimate(extent, self._sizes)) for extent in array.shape)

    def _facts(self, stage: Stage) -> Facts:
        axes = [*stage.axes, *stage.reduce_axes, *stage.nested_axes]
        return Facts().over(Axis(var, substitute_index(extent, self._values)) for var, extent in axes)

    def _reach(self, read: Read, facts: Facts) -> Box:
        """All that `read` can touch. It is never empty, since a read that is not needed may still be evaluated."""
        box = []
        for index, whole in zip(read.indices, self.whole(read.array), strict=True):
            if not isinstance(index, Index) or not whole:
                box.append(whole)
                continue
            ends = facts.interval(substitute_index(index, self._values))
            low, high = (int(min(max(end, 0), whole[-1])) for end in ends)
            box.append(range(low, max(low, high) + 1))
        return tuple(box)

    def _crop(self, output: Array, box: Box) -> tuple[list[Stage], Array, Box]:
        """Stages that give an array for `output`, and the box that this holds: only a gather can be cropped."""
        needed, stages = {output: box}, []
        parts: dict[Array, tuple[Array, Box]] = {}
        for stage in reversed(self._stages):
            wanted = [needed[array] for array in stage.arrays if array in needed]
            if not wanted:
                continue
            if isinstance(stage, Gather):
                own = wanted[0]
                for other in wanted[1:]:
                    own = _hull(own, other)
                axes = [Axis(fresh_var("i"), as_index(len(span))) for span in own]
                point = point_at(stage, [axis.var.index + span.start for axis, span in zip(axes, own, strict=True)])
                arrays = [Array(each.name, tuple(axis.extent for axis in axes), each.dtype) for each in stage.arrays]
                parts.update({old: (new, own) for old, new in zip(stage.arrays, arrays, strict=True)})
                stage = plain_gather(arrays, axes, [substitute(value, point) for value in stage.values])
                facts = self._facts(stage)
                for read in stage.reads:
                    reach = self._reach(read, facts)
                    needed[read.array] = _hull(reach, needed.get(read.array, reach))
            else:
                needed.update({array: self.whole(array) for array in stage.producers})
            stages.append(stage)

        def moved(read: Read) -> Read:
            if read.array not in parts:
                return read
            array, held = parts[read.array]
            pairs = zip(read.indices, held, strict=True)
            return Read(array, tuple(at - span.start if isinstance(at, Index) else at for at, span in pairs))

        return [swap_reads(stage, moved) for stage in stages[::-1]], *parts.get(output, (output, self.whole(output)))

    def work(self, output: Array, box: Box) -> float:
        return work_of(self._cropped(output, box)[0], self._sizes)

    def _box(self, output: Array, at: Sequence[int], sides: Sequence[int]) -> Box:
        ends = [len(whole) - side for whole, side in zip(self.whole(output), sides, strict=True)]
        starts = [min(max(middle - side // 2, 0), end) for middle, side, end in zip(at, sides, ends, strict=True)]
        return tuple(range(start, start + side) for start, side in zip(starts, sides, strict=True))

    def _find_sides(self, output: Array, work: float) -> list[int]:
        """For a box in the middle, which needs the most. It stops shrinking where the borders are all that is left."""
        sides = [len(whole) for whole in self.whole(output)]
        middle, excess = [side // 2 for side in sides], work_of(self._stages, self._sizes) / work
        while math.prod(sides) > 1 and excess > 1:
            for _ in range(math.ceil(math.log2(excess)) + 1):
                sides[sides.index(max(sides))] = -(-max(sides) // 2)
            before, excess = excess, self.work(output, self._box(output, middle, sides)) / work
            if excess > _LEAST_SAVING * before and excess < _TOLERABLE:
                break
        return sides

    def around(self, output: Array, at: Sequence[int], work: float) -> Box:
        """A box that holds the element `at`, and takes about `work` or less if any does."""
        return self._box(output, at, self._sides(output, work))

    def evaluate(self, output: Array, box: Box, inputs: Sequence[HostArray]) -> tuple[HostArray, HostArray]:
        """The values in `box`, and their tolerances."""
        stages, array, held = self._cropped(output, box)
        program = replace(self._program, outputs=(array,))
        (values,), (tolerances,) = evaluate_with_tolerances(program, inputs, self._sizes, self._precision, stages)
        inside = slices(tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(box, held, strict=True)))
        return values[inside], tolerances[inside]


def slices(box: Box) -> tuple[slice | EllipsisType, ...]:
    """The index of `box`, which gives an array even without axes."""
    return *[slice(span.start, span.stop) for span in box], ...
