"""Evaluate an op with NumPy, straight from its definition: the standard that compiled kernels are held to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tilewright.dsl.conditions import TRUE
from tilewright.dsl.dlpack import as_array
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.errors import Error, suggest
from tilewright.dsl.expr import Array, const
from tilewright.dsl.index import Var
from tilewright.dsl.reference_blocks import Block, Run, Total, flat_offsets, round_total
from tilewright.dsl.reference_scalars import Data, Value, either_fault, pick, unbounded_where, wide
from tilewright.dsl.tensors import Compute, Constant, Program, Scatter, producers, topological

NDArray: TypeAlias = npt.NDArray[Any]


def evaluate(program: Program, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[NDArray, ...]:
    """The outputs. `sizes` gives the symbolic sizes that the shapes of `inputs` do not."""
    return tuple(value.data for value in _run_program(program, inputs, sizes, Run()))


def evaluate_with_tolerances(
    program: Program, inputs: Sequence[Any], sizes: Mapping[str, int], precision: str = "exact"
) -> tuple[tuple[NDArray, ...], tuple[NDArray, ...]]:
    """The outputs and, for each element, how far a correct kernel may be from it: 0 for copies and integers.

    Rounding is followed through every stage, so that a tolerance is infinite only where rounding can decide a branch,
    an index or an overflow.
    """
    results = _run_program(program, inputs, sizes, Run(bounded=True, tf32=precision == "tf32"))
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
    """The values of stages that depend on constants alone."""
    with np.errstate(all="ignore"):
        return [value.data for value in _run_stages(arrays, Block(Run(), {}))]


def _run_program(program: Program, inputs: Sequence[Any], sizes: Mapping[str, int], run: Run) -> list[Value]:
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
        return _run_stages(program.outputs, root)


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


def _run_stages(outputs: Sequence[Array], root: Block) -> list[Value]:
    done = root.run.arrays
    order = topological(outputs)
    last_user = {producer: array for array in order for producer in producers(array)}
    for array in order:
        if isinstance(array, Constant):
            done[array] = Value(array.data)
        elif isinstance(array, Compute | Scatter):
            shape = tuple(map(root.extent, array.shape))
            try:
                done[array] = (
                    _compute(array, shape, root) if isinstance(array, Compute) else _scatter(array, shape, root)
                )
            except MemoryError:
                raise Error(f"there is not enough memory for {array.name} of shape {shape}") from None
        for producer in producers(array):
            if last_user[producer] is array and producer not in outputs:
                del done[producer]
    return [done[array] for array in outputs]


def _raise_for(fault: Data, run: Run) -> None:
    if fault is not None and np.any(fault):
        raise Error(run.failures[int(np.max(fault)) - 1])


def _compute(stage: Compute, shape: tuple[int, ...], root: Block) -> Value:
    data, error = np.empty(shape, stage.dtype), None
    for block in root.split(stage.axes, [[axis.var for axis in stage.axes]]):
        (value,) = block.evaluate(stage.body)
        _raise_for(value.fault, root.run)
        data[block.spans] = value.data
        if value.error is not None:
            error = np.zeros(shape) if error is None else error
            error[block.spans] = value.error
    return Value(data, error)


def _scatter(stage: Scatter, shape: tuple[int, ...], root: Block) -> Value:
    adds, run = stage.combine == "sum", root.run
    adds_floats = adds and is_float(stage.dtype)
    placing = stage.where.variables.union(*[position.variables for position in stage.at])
    summed = [axis for axis in stage.over if adds and axis.var not in placing]  # these can be a matrix product
    spread = [axis for axis in stage.over if axis not in summed]
    depth = math.prod(root.extent(axis.extent) for axis in summed)
    size = math.prod(shape)
    data = np.full(size, root.evaluate(stage.init)[0].data, np.float64 if adds_floats else stage.dtype)
    magnitude = np.nan_to_num(np.abs(data), posinf=0) if adds_floats and run.bounded else None
    error = None
    for block in root.split(spread, [[axis.var for axis in spread]], ordered=not adds) if depth else ():
        where, *at = block.evaluate(stage.where, *stage.at)
        landed = where.data
        for position, extent in sorted(zip(at, shape, strict=True), key=lambda pair: np.size(pair[0].data)):
            landed = landed & ((position.data >= 0) & (position.data < extent))
        if adds:
            value, sizes = block.add_up(summed, stage.value, TRUE, const(0, stage.dtype))
        else:
            value, sizes = block.evaluate(stage.value)[0], None
        misplaced = pick(where.data, either_fault(*[position.fault for position in at]), None)
        _raise_for(either_fault(where.fault, misplaced, pick(landed, value.fault, None)), run)
        landed = np.broadcast_to(landed, block.lengths)
        offsets = _only(landed, flat_offsets([position.data for position in at], shape))
        _combine(stage.combine, data, offsets, _only(landed, value.data))
        if magnitude is not None:
            np.add.at(magnitude, offsets, _only(landed, sizes))
        doubt = either_fault(where.error, *[position.error for position in at])
        if value.error is not None or doubt is not None:
            error = np.zeros(size) if error is None else error
            if value.error is not None:
                (np.add if adds else np.maximum).at(error, offsets, _only(landed, value.error))
            error = unbounded_where(None if doubt is None else np.max(doubt), error)
    result = Value(data, error)
    if adds_floats:
        count = math.prod(root.extent(axis.extent) for axis in stage.over) // max(size, 1) + depth
        result = round_total(Total(result, magnitude), stage.dtype, count, run.tf32)
    return Value(result.data.reshape(shape), None if result.error is None else result.error.reshape(shape))


def _only(chosen: NDArray, part: Data) -> Data:
    return np.broadcast_to(part, chosen.shape)[chosen]


def _combine(how: str, data: NDArray, offsets: Data, terms: Data) -> None:
    if how == "sum":
        np.add.at(data, offsets, terms)
    elif how == "last":
        data[offsets] = terms
    else:
        before = data[offsets]
        (np.maximum if how == "max" else np.minimum).at(data, offsets, terms)
        tied = (terms == 0) & (data[offsets] == 0)  # of 0.0 and -0.0, the first stays
        data[offsets[tied][::-1]] = np.where(before == 0, before, terms)[tied][::-1]
