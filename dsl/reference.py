"""Evaluate an op with NumPy, straight from its definition: the standard that compiled kernels are held to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tilewright.dsl.dlpack import as_array
from tilewright.dsl.errors import Error, suggest
from tilewright.dsl.expr import Array
from tilewright.dsl.index import Var
from tilewright.dsl.reference_blocks import Block, Run
from tilewright.dsl.reference_scalars import Data, Value, wide
from tilewright.dsl.reference_stages import run_stage
from tilewright.dsl.stages import Stage, stages_as_written
from tilewright.dsl.tensors import Constant, Program

NDArray: TypeAlias = npt.NDArray[Any]


def evaluate(program: Program, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[NDArray, ...]:
    """The outputs. `sizes` gives the symbolic sizes that the shapes of `inputs` do not."""
    return tuple(value.data for value in _run_program(program, inputs, sizes, Run()))


def evaluate_with_tolerances(
    program: Program,
    inputs: Sequence[Any],
    sizes: Mapping[str, int],
    precision: str = "exact",
    stages: Sequence[Stage] = (),
) -> tuple[tuple[NDArray, ...], tuple[NDArray, ...]]:
    """The outputs and, for each element, how far a correct kernel may be from it: 0 for copies and integers.

    Rounding is followed through every stage, so that a tolerance is infinite only where rounding can decide a branch,
    an index or an overflow. `stages` take the place of the program's own definitions.
    """
    run = Run(bounded=True, tf32=precision == "tf32", fast=precision == "fast")
    results = _run_program(program, inputs, sizes, run, stages)
    bounds = [np.broadcast_to(0.0, data.shape) if error is None else error for data, error, _ in results]
    return tuple(value.data for value in results), tuple(bounds)


def tolerances(
    program: Program, inputs: Sequence[Any], sizes: Mapping[str, int], precision: str = "exact"
) -> tuple[NDArray, ...]:
    return evaluate_with_tolerances(program, inputs, sizes, precision)[1]


def mismatches(got: NDArray, want: NDArray, tolerance: NDArray) -> NDArray:
    """Where `got` is wrong. NaN and the infinities match only themselves, unless the tolerance is infinite."""
    with np.errstate(all="ignore"):
        same = (got == want) | (got != got) & (want != want)
        near = (tolerance > 0) & (np.abs(wide(got) - want) <= tolerance)
        return np.asarray(~(same | near | np.isinf(tolerance)))


def evaluate_arrays(arrays: Sequence[Array]) -> list[NDArray]:
    """The values of tensors that depend on constants alone."""
    return evaluate_stages(stages_as_written(arrays), arrays)


def evaluate_stages(stages: Sequence[Stage], outputs: Sequence[Array]) -> list[NDArray]:
    """The same, from the stages that compute them."""
    with np.errstate(all="ignore"):
        return [value.data for value in _run_stages(stages, outputs, Block(Run(), {}))]


def _run_program(
    program: Program, inputs: Sequence[Any], sizes: Mapping[str, int], run: Run, stages: Sequence[Stage] = ()
) -> list[Value]:
    given = [as_array(x) for x in inputs]
    root = Block(run, _bind_sizes(program, given, sizes))
    with np.errstate(all="ignore"):
        for array, data in zip(program.inputs, given, strict=True):
            shape = tuple(map(root.extent, array.shape))
            if (data.shape, data.dtype.name) != (shape, array.dtype.name):
                raise Error(f"{array.name} must be {array.dtype} of shape {shape}, not {data.dtype} of {data.shape}")
            run.arrays[array] = Value(np.asarray(data, array.dtype, order="C"))
        for cond, message in program.requirements:
            if not root.holds(cond):
                raise Error(f"{program.name}: {message}")
        return _run_stages(stages or stages_as_written(program.outputs), program.outputs, root)


def _bind_sizes(program: Program, inputs: Sequence[NDArray], sizes: Mapping[str, int]) -> dict[Var, Data]:
    names = [var.name for var in program.sizes]
    for name, value in sizes.items():
        if name not in names:
            raise Error(f"{program.name} has no size named {name!r}. {suggest(name, names)}")
        if not isinstance(value, int | np.integer) or not 0 <= value < 2**63:
            raise Error(f"the size {name} must be a whole number, 0 or more, not {value!r}")
    known = dict(sizes)
    for array, data in zip(program.inputs, inputs, strict=True):
        for extent, length in zip(array.shape, data.shape, strict=False):
            if isinstance(extent.atom, Var):
                known.setdefault(extent.atom.name, length)
    for name in set(names).difference(known):
        raise Error(f"{program.name} needs the size {name}: pass sizes={{{name!r}: ...}}")
    return {var: np.int64(known[var.name]) for var in program.sizes}


def _run_stages(stages: Sequence[Stage], outputs: Sequence[Array], root: Block) -> list[Value]:
    done = root.run.arrays
    last_user = {producer: stage for stage in stages for producer in stage.producers}
    done.update({array: Value(array.data) for array in [*last_user, *outputs] if isinstance(array, Constant)})
    for stage in stages:
        try:
            done.update(zip(stage.arrays, run_stage(stage, root), strict=True))
        except MemoryError:
            shape = tuple(map(root.extent, stage.array.shape))
            raise Error(f"there is not enough memory for {stage.name} of shape {shape}") from None
        for producer in stage.producers:
            if last_user[producer] is stage and producer not in outputs:
                del done[producer]
    return [done[array] for array in outputs]
