"""The inputs that every candidate is run on, and the results that it has to give."""

from __future__ import annotations

import fcntl
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilewright.dsl.dtypes import is_float, restore_bfloat16
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import can_fail
from tilewright.dsl.reference import evaluate_with_tolerances
from tilewright.dsl.stages import Stage, stages_as_written
from tilewright.dsl.tensors import Program
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.memory import HostArray, aligned_copy, empty_aligned
from tilewright.tuning.boxes import Boxes, work_of
from tilewright.tuning.labels import expected_labels
from tilewright.tuning.marking import MOST_WORK, Marker, SamplingMarker
from tilewright.tuning.measure import INTEGER_LIMITS, Stopwatch, place, random_array, value_of
from tilewright.tuning.problem import Problem

_Result = TypeVar("_Result")
_GUARD_BYTES = 256
_GUARD_VALUE = 0xA5


def _accepted(
    program: Program, stages: Sequence[Stage], problem: Problem, attempt: Callable[[list[HostArray]], _Result]
) -> _Result:
    """What `attempt` gives for the first inputs that the op accepts."""
    # An example of zeros only says what shape to expect, and would let nearly any kernel pass.
    examples = {name: x for name, x in problem.examples.items() if x.size and np.any(x != x.flat[0])}
    examples = {**expected_labels(program, stages, problem.sizes), **examples}
    for limit in INTEGER_LIMITS:
        inputs = [
            examples[array.name]
            if array.name in examples
            else random_array(tuple(value_of(e, problem.sizes) for e in array.shape), array.dtype, position, limit)
            for position, array in enumerate(program.inputs)
        ]
        try:
            return attempt(inputs)
        except Error as error:
            message = error.message
    raise Error(f"{message}. Give typical sizes, or example arrays, that {program.name} accepts")


def _solve(program: Program, stages: Sequence[Stage], problem: Problem) -> list[HostArray]:
    """The inputs, then the outputs, then their tolerances."""

    def attempt(inputs: list[HostArray]) -> list[HostArray]:
        outputs, tolerances = evaluate_with_tolerances(program, inputs, problem.sizes, problem.precision, stages)
        return [*inputs, *outputs, *tolerances]

    return _accepted(program, stages, problem, attempt)


def _shared(program: Program, stages: Sequence[Stage], problem: Problem, folder: Path) -> list[HostArray]:
    """The first worker to need them computes them; the others map its files."""
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.npy" for number in range(len(program.inputs) + 2 * len(program.outputs))]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            for path, array in zip(paths, _solve(program, stages, problem), strict=True):
                np.save(path, array)
            (folder / "complete").touch()
    return [restore_bfloat16(np.asarray(np.load(path, mmap_mode="r"))) for path in paths]


def _poison(want: HostArray) -> HostArray:
    """Wrong in every element, so that one left unwritten is noticed."""
    if not is_float(want.dtype):
        return np.asarray(~want)
    return np.asarray(np.where(np.isnan(want), want.dtype.type(77), want.dtype.type(np.nan)))


def _inputs_and_markers(
    program: Program, stages: Sequence[Stage], problem: Problem, folder: Path | None, usual: Callable[[], Kernel]
) -> tuple[list[HostArray], Sequence[Marker]]:
    if work_of(stages, problem.sizes) > MOST_WORK:
        boxes = Boxes(program, stages, problem.sizes, problem.precision)

        def attempt(inputs: list[HostArray]) -> tuple[list[HostArray], list[SamplingMarker]]:
            if any(can_fail(*each.expressions) for each in stages):  # a sample would pass over most checks
                usual()(*inputs, sizes=problem.sizes or None)
            return inputs, [SamplingMarker(output, boxes, inputs) for output in program.outputs]

        return _accepted(program, stages, problem, attempt)
    arrays = _shared(program, stages, problem, folder) if folder else _solve(program, stages, problem)
    first, count = len(program.inputs), len(program.outputs)
    known = zip(program.outputs, arrays[first : first + count], arrays[first + count :], strict=True)
    return arrays[:first], [Marker(output.name, values, tolerances) for output, values, tolerances in known]


class Exam:
    def __init__(
        self,
        program: Program,
        problem: Problem,
        folder: Path | None,
        usual: Callable[[], Kernel],
        stages: Sequence[Stage] = (),
    ) -> None:
        """`usual` gives the default kernel. `stages` are those of a part of an op, whose interface is `program`."""
        stages = stages or stages_as_written(program.outputs)
        inputs, self._markers = _inputs_and_markers(program, stages, problem, folder, functools.cache(usual))
        self._inputs: list[Any] = [aligned_copy(array) for array in inputs]
        self._sizes = problem.sizes
        sizes = [marker.accepted.nbytes + 2 * _GUARD_BYTES for marker in self._markers]
        self._memory = [empty_aligned((size,), np.dtype("uint8")) for size in sizes]
        self._outputs: list[Any] = []

    def stopwatch(self, kernel: Kernel) -> Stopwatch:
        """All kernels work on the same memory, since its placement affects their speed."""
        if not self._outputs:
            self._inputs = [place(kernel, array) for array in self._inputs]
            for memory, want in zip(self._memory, [marker.accepted for marker in self._markers], strict=True):
                inside = memory[_GUARD_BYTES:-_GUARD_BYTES].view(want.dtype).reshape(want.shape)
                self._outputs.append(place(kernel, inside))
        return Stopwatch(kernel, self._inputs, self._outputs, self._sizes)

    def start_again(self) -> None:
        for marker in self._markers:
            marker.start_again()

    def mistake(self, kernel: Kernel) -> str | None:
        """Run `kernel` once, and say what is wrong with its results."""
        watch = self.stopwatch(kernel)
        results = list(zip(self._markers, self._memory, self._outputs, strict=True))
        for marker, memory, out in results:
            memory[:_GUARD_BYTES] = memory[-_GUARD_BYTES:] = _GUARD_VALUE
            poison = _poison(marker.accepted)
            np.copyto(out, poison) if isinstance(out, np.ndarray) else out.set(poison)
        watch.sample()
        for marker, memory, out in results:
            if np.any(memory[:_GUARD_BYTES] != _GUARD_VALUE) or np.any(memory[-_GUARD_BYTES:] != _GUARD_VALUE):
                return f"it wrote outside {marker.name}"
            if found := marker.mistake(out if isinstance(out, np.ndarray) else out.get()):
                return found
        return None
