"""A loop along which producers slide starts early for them, so that their windows are full when it needs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.codegen.nest import Declare, Let, Nest, Node, Repeat, guarded
from tilewright.dsl.conditions import non_negative
from tilewright.dsl.expr import Axis
from tilewright.schedules.plan.plans import Plan


def with_warm_up(loop: Repeat, producers: Sequence[tuple[Plan, Nest]]) -> Nest:
    """`producers` have counters of their own for `loop`. They run in every iteration, whatever guards its body."""
    if not producers:
        return (loop,)
    parts = [(plan.place.counter.axis, nest) for plan, nest in producers if plan.place]
    parts.append((Axis(loop.var, loop.extent), loop.body))
    longest = max((counter.extent for counter, _ in parts), key=lambda extent: extent.offset)
    tick = loop.var.fresh(f"{loop.var.name}_tick")
    body: list[Node] = []
    for (var, extent), nest in parts:
        value = tick.index - (longest - extent)
        body += guarded(non_negative(value), (Let(var, extent, value, nest),))
    declared = [Declare(array) for plan, _ in producers for array in plan.storage.values()]
    return (*declared, replace(loop, var=tick, extent=longest, stop=longest, body=tuple(body), partition=(), peel=()))
