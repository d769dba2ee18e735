"""Join the loads, and the stores, of one straight run of statements that fall in the same aligned 16 bytes.

Unrolled loops leave many such neighbours, and a driver cannot join them, since it knows nothing of their alignment.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.codegen import ir
from tilewright.dsl.nodes import Expr
from tilewright.runtime.targets import ACCESS_BYTES


def widen_accesses(step: ir.Step, scatters: bool) -> ir.Step:
    """Unless the step `scatters`, different points of it never write different values to one element of a result."""
    return replace(step, body=_widen(step.body, itertools.count(-1, -1), scatters))


def _widen(block: ir.Block, serials: Iterator[int], scatters: bool) -> ir.Block:
    result: list[list[ir.Statement]] = []  # what takes the place of each statement
    open_groups: dict[ir.Buffer, dict[tuple[type, Expr, Expr | None], dict[int, int]]] = {}  # places by displacement

    def close(buffers: Sequence[ir.Buffer]) -> None:
        for buffer in buffers:
            for places in open_groups.pop(buffer, {}).values():
                _join(places, result, serials)

    for statement in block:
        if isinstance(statement, ir.Load | ir.Store):
            address, kind = statement.address, type(statement)
            lanes = (statement.target if isinstance(statement, ir.Load) else statement.value).lanes
            key, groups = (kind, address.base, statement.mask), open_groups.get(address.buffer, {})
            joins = lanes == 1 and address.buffer.memory != "private"
            if kind is ir.Store:  # it moves to the last of its group, so must pass nothing that could overlap it
                distinct = address.buffer.memory == "output" and not scatters
                apart = all(
                    address.displacement not in places if other[:2] == key[:2] else distinct and other[0] is kind
                    for other, places in groups.items()
                )
                close([] if joins and apart else [address.buffer])
            elif any(other[0] is ir.Store for other in groups):
                close([address.buffer])
            if joins:
                open_groups.setdefault(address.buffer, {}).setdefault(key, {}).setdefault(
                    address.displacement, len(result)
                )
        elif not isinstance(statement, ir.Let | ir.Check | ir.Allocate):
            close(list(open_groups))
        if isinstance(statement, ir.For):
            statement = replace(statement, body=_widen(statement.body, serials, scatters))
        elif isinstance(statement, ir.If):
            statement = ir.If(
                statement.cond, *[_widen(side, serials, scatters) for side in (statement.then, statement.otherwise)]
            )
        result.append([statement])
    close(list(open_groups))
    return tuple(itertools.chain.from_iterable(result))


def _join(places: dict[int, int], result: list[list[ir.Statement]], serials: Iterator[int]) -> None:
    accesses = {at: each for at, place in places.items() if isinstance(each := result[place][0], ir.Load | ir.Store)}
    anchor = max((each.address for each in accesses.values()), key=lambda address: address.multiple)
    buffer, model = anchor.buffer, accesses[anchor.displacement]
    width = math.gcd(ACCESS_BYTES // buffer.dtype.itemsize, anchor.multiple)
    while width > 1:
        windows: dict[int, list[int]] = {}
        for at in sorted(accesses):
            windows.setdefault(at - (at - anchor.displacement) % width, []).append(at)
        # An aligned window that holds an element of a buffer of whole windows lies inside it.
        may_gap = isinstance(model, ir.Load) and buffer.memory in ("input", "constant", "image")
        may_gap = may_gap and (buffer.size % width).constant == 0
        for start, members in windows.items():
            if len(members) < width and not (may_gap and members[0] < start + width // 2 <= members[-1]):
                continue
            address, joined = ir.Address(buffer, anchor.base, start, width), [accesses.pop(at) for at in members]
            if isinstance(model, ir.Load):
                whole = ir.Temp(buffer.name, next(serials), model.target.dtype, width)
                for at, load in zip(members, joined, strict=True):
                    assert isinstance(load, ir.Load)
                    result[places[at]] = [ir.Let(load.target, ir.Shuffle((whole,), (at - start,)))]
                result[min(places[at] for at in members)].insert(0, ir.Load(whole, address, model.mask))
            else:
                values = tuple(store.value for store in joined if isinstance(store, ir.Store))
                for at in members:
                    result[places[at]] = []
                store = ir.Store(address, ir.Shuffle(values, tuple(range(width))), model.mask)
                result[max(places[at] for at in members)] = [store]
        width //= 2
