"""What each kind of stage computes, in NumPy."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import assert_never

import numpy as np

from tilewright.dsl.conditions import TRUE, all_of
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import OPEN, Axis, const
from tilewright.dsl.extents import longest_run
from tilewright.dsl.index import Var, as_index
from tilewright.dsl.reference_blocks import Block, Run, Sum, flat_offsets, round_total
from tilewright.dsl.reference_scalars import Data, Value, either_fault, pick, unbounded_where
from tilewright.dsl.stages import Gather, Scan, Scatter, Stage, positions


def run_stage(stage: Stage, root: Block) -> list[Value]:
    """A value for each of its arrays."""
    match stage:
        case Gather():
            return _gather(stage, root)
        case Scatter():
            return _scatter(_with_closed_axes(stage, root), root)
        case Scan():
            return _scan(stage, root)
    assert_never(stage)


def raise_for(fault: Data, run: Run) -> None:
    if fault is not None and np.any(fault):
        raise Error(run.failures[int(np.max(fault)) - 1])


def _gather(stage: Gather, root: Block, into: list[Value] | None = None) -> list[Value]:
    shape = tuple(map(root.extent, stage.array.shape))
    results = into or [Value(np.zeros(shape, array.dtype)) for array in stage.arrays]
    is_plain = stage.at == positions(stage.axes) and stage.domain is TRUE
    for block in root.split(stage.axes, [[axis.var for axis in stage.axes]]):
        inside, place = None, block.spans
        if not is_plain:
            inside = np.broadcast_to(block.holds(stage.domain), block.lengths)
            if not inside.any():
                continue
            place = tuple(_only(inside, position.data) for position in block.evaluate(*stage.at))
        for number, value in enumerate(block.evaluate(*stage.values)):
            data, error, fault = (part if part is None or inside is None else _only(inside, part) for part in value)
            raise_for(fault, root.run)
            results[number].data[place] = data if place else np.reshape(data, ())
            if error is not None:
                if results[number].error is None:
                    results[number] = results[number]._replace(error=np.zeros(shape))
                results[number].error[place] = error if place else np.reshape(error, ())
    return results


def _with_closed_axes(stage: Scatter, root: Block) -> Scatter:
    axes = list(stage.axes)
    for at, (var, extent) in enumerate(axes):
        if extent is OPEN:
            (limit,) = root.evaluate(longest_run(var, stage.where, axes[:at] + axes[at + 1 :])[0])
            raise_for(limit.fault, root.run)
            axes[at] = Axis(var, as_index(max(int(limit.data), 0)))
    return replace(stage, axes=tuple(axes))


def _scan(stage: Scan, root: Block) -> list[Value]:
    """Step by step: each is a gather of the states, which then take the place of the previous ones."""
    step, states = stage.step.atom, stage.states
    assert isinstance(step, Var)
    others = tuple(axis for axis in stage.axes if axis.var is not step)
    previous = tuple(state.previous for state in states)
    results = [Value(np.empty(tuple(map(root.extent, array.shape)), array.dtype)) for array in stage.arrays]
    count = root.extent(dict(stage.axes)[step])
    start = Gather(previous, others, stage.cells, tuple(state.start for state in states))
    advance = Gather(previous, others, stage.cells, tuple(s.next for s in states), stage.domain, stage.reduction)
    store = Gather(
        stage.arrays, others, stage.at, stage.epilogue, all_of([stage.domain, stage.stored]), stage.reduction
    )
    current = _gather(start, root) if count else []
    for number in range(count):
        root.run.arrays.update(zip(previous, current, strict=True))
        block = Block(root.run, {**root.values, step: np.int64(number)})
        current, results = _gather(advance, block), _gather(store, block, results)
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
