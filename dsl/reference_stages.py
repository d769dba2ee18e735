"""What each kind of stage computes, in NumPy."""

from __future__ import annotations

import math
from typing import assert_never

import numpy as np

from tilewright.dsl.conditions import TRUE
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import const
from tilewright.dsl.reference_blocks import Block, Run, Sum, flat_offsets, round_total
from tilewright.dsl.reference_scalars import Data, Value, either_fault, pick, unbounded_where
from tilewright.dsl.stages import Gather, Scatter, Stage, positions


def run_stage(stage: Stage, root: Block) -> list[Value]:
    """A value for each of its arrays."""
    match stage:
        case Gather():
            return _gather(stage, root)
        case Scatter():
            return _scatter(stage, root)
    assert_never(stage)


def raise_for(fault: Data, run: Run) -> None:
    if fault is not None and np.any(fault):
        raise Error(run.failures[int(np.max(fault)) - 1])


def _gather(stage: Gather, root: Block) -> list[Value]:
    shape = tuple(map(root.extent, stage.array.shape))
    results = [Value(np.empty(shape, array.dtype)) for array in stage.arrays]
    is_plain = stage.at == positions(stage.axes) and stage.domain is TRUE
    for block in root.split(stage.axes, [[axis.var for axis in stage.axes]]):
        inside, place = None, block.spans
        if not is_plain:
            inside = np.broadcast_to(block.holds(stage.domain), block.lengths)
            place = tuple(_only(inside, position.data) for position in block.evaluate(*stage.at))
        for number, value in enumerate(block.evaluate(*stage.values)):
            data, error, fault = (part if part is None or inside is None else _only(inside, part) for part in value)
            raise_for(fault, root.run)
            results[number].data[place] = data
            if error is not None:
                if results[number].error is None:
                    results[number] = results[number]._replace(error=np.zeros(shape))
                results[number].error[place] = error
    return results


def _scatter(stage: Scatter, root: Block) -> list[Value]:
    """The sum is exact here, so the further totals of a compensated one keep their start."""
    shape, dtype, run = tuple(map(root.extent, stage.array.shape)), stage.array.dtype, root.run
    operation = "add" if len(stage.arrays) > 1 else stage.reducer.operation()
    adds, term = operation == "add", stage.terms[0]
    adds_floats = adds and is_float(dtype)
    start, *others = _gather(stage.fill, root)
    placing = stage.where.variables.union(*[position.variables for position in stage.at])
    summed = [axis for axis in stage.axes if adds and axis.var not in placing]  # these can be a matrix product
    spread = [axis for axis in stage.axes if axis not in summed]
    depth = math.prod(root.extent(axis.extent) for axis in summed)
    size = math.prod(shape)
    data = start.data.reshape(size).astype(np.float64 if adds_floats else dtype)
    magnitude = np.nan_to_num(np.abs(data), posinf=0) if adds_floats and run.bounded else None
    error = None if start.error is None else start.error.reshape(size)
    for block in root.split(spread, [[axis.var for axis in spread]], ordered=not adds) if depth else ():
        where, *at = block.evaluate(stage.where, *stage.at)
        landed = where.data
        for position, extent in sorted(zip(at, shape, strict=True), key=lambda pair: np.size(pair[0].data)):
            landed = landed & ((position.data >= 0) & (position.data < extent))
        if adds:
            value, sizes = block.add_up(summed, term, TRUE, const(0, dtype))
        else:
            value, sizes = block.evaluate(term)[0], None
        misplaced = pick(where.data, either_fault(*[position.fault for position in at]), None)
        raise_for(either_fault(where.fault, misplaced, pick(landed, value.fault, None)), run)
        landed = np.broadcast_to(landed, block.lengths)
        offsets = _only(landed, flat_offsets([position.data for position in at], shape))
        _combine(operation, data, offsets, _only(landed, value.data))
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
        count = math.prod(root.extent(axis.extent) for axis in stage.axes) // max(size, 1) + depth
        result = round_total(Sum(result, magnitude), dtype, count, run.tf32)
    return [Value(result.data.reshape(shape), None if result.error is None else result.error.reshape(shape)), *others]


def _only(chosen: Data, part: Data) -> Data:
    return np.broadcast_to(part, chosen.shape)[chosen]


def _combine(operation: str | None, data: Data, offsets: Data, terms: Data) -> None:
    """Without an operation, the last term wins."""
    if operation == "add":
        np.add.at(data, offsets, terms)
    elif operation is None:
        data[offsets] = terms
    else:
        before = data[offsets]
        getattr(np, operation).at(data, offsets, terms)
        tied = (terms == 0) & (data[offsets] == 0)  # of 0.0 and -0.0, the first stays
        data[offsets[tied][::-1]] = np.where(before == 0, before, terms)[tied][::-1]
