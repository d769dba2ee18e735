"""The inputs that every candidate is run on, and the results that it has to give."""

from __future__ import annotations

import fcntl
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.dsl.dtypes import is_float, restore_bfloat16
from tilewright.dsl.errors import Error
from tilewright.dsl.reference import evaluate_with_tolerances, mismatches
from tilewright.dsl.stages import Stage, stages_as_written
from tilewright.dsl.tensors import Program
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.memory import HostArray, aligned_copy, empty_aligned
from tilewright.tuning.labels import expected_labels
from tilewright.tuning.measure import INTEGER_LIMITS, Stopwatch, place, random_array, value_of
from tilewright.tuning.problem import Problem

_GUARD_BYTES = 256
_GUARD_VALUE = 0xA5


def _solve(program: Program, stages: Sequence[Stage], problem: Problem) -> list[HostArray]:
    """The inputs, then the outputs, then their tolerances."""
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
            outputs, tolerances = evaluate_with_tolerances(program, inputs, problem.sizes, problem.precision, stages)
        except Error as error:
            message = error.message
        else:
            return [*inputs, *outputs, *tolerances]
    raise Error(f"{message}. Give typical sizes, or example arrays, that {program.name} accepts")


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
    return np.asarray(np.where(np.isnan(want), 77, np.nan) if is_float(want.dtype) else ~want, want.dtype)


class Exam:
    def __init__(self, program: Program, problem: Problem, folder: Path | None, stages: Sequence[Stage] = ()) -> None:
        """`stages` are those of a part of an op, whose interface is `program`."""
        stages = stages or stages_as_written(program.outputs)
        arrays = _shared(program, stages, problem, folder) if folder else _solve(program, stages, problem)
        inputs, outputs = len(program.inputs), len(program.outputs)
        self._names = [array.name for array in program.outputs]
        self._inputs: list[Any] = [aligned_copy(array) for array in arrays[:inputs]]
        self._wanted, self._tolerances = arrays[inputs : inputs + outputs], arrays[inputs + outputs :]
        self._sizes = problem.sizes
        self._poisons = [_poison(want) for want in self._wanted]
        self._accepted = self._wanted.copy()
        self._memory = [empty_aligned((want.nbytes + 2 * _GUARD_BYTES,), np.dtype("uint8")) for want in self._wanted]
        self._outputs: list[Any] = []

    def stopwatch(self, kernel: Kernel) -> Stopwatch:
        """All kernels work on the same memory, since its placement affects their speed."""
        if not self._outputs:
            self._inputs = [place(kernel, array) for array in self._inputs]
            for memory, want in zip(self._memory, self._wanted, strict=True):
                inside = memory[_GUARD_BYTES:-_GUARD_BYTES].view(want.dtype).reshape(want.shape)
                self._outputs.append(place(kernel, inside))
        return Stopwatch(kernel, self._inputs, self._outputs, self._sizes)

    def mistake(self, kernel: Kernel) -> str | None:
        """Run `kernel` once, and say what is wrong with its results."""
        watch = self.stopwatch(kernel)
        for memory, out, poison in zip(self._memory, self._outputs, self._poisons, strict=True):
            memory[:_GUARD_BYTES] = memory[-_GUARD_BYTES:] = _GUARD_VALUE
            np.copyto(out, poison) if isinstance(out, np.ndarray) else out.set(poison)
        watch.sample()
        for position, (name, memory, out) in enumerate(zip(self._names, self._memory, self._outputs, strict=True)):
            if np.any(memory[:_GUARD_BYTES] != _GUARD_VALUE) or np.any(memory[-_GUARD_BYTES:] != _GUARD_VALUE):
                return f"it wrote outside {name}"
            got, want = out if isinstance(out, np.ndarray) else out.get(), self._wanted[position]
            if np.array_equal(got, self._accepted[position]):  # many candidates sum in the same order
                continue
            wrong = mismatches(got, want, self._tolerances[position])
            if wrong.any():
                at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                return f"{name}{list(at)} is {got[at]} instead of {want[at]}; {wrong.sum()} of {wrong.size} are wrong"
            self._accepted[position] = got.copy()
        return None
