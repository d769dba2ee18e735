"""Fuse stages into their consumers wherever that repeats little work: elementwise chains, views, and epilogues."""

from __future__ import annotations

import math
from collections.abc import Collection

from tilewright.codegen.normalise.phases import indices_in
from tilewright.codegen.normalise.rewrite import simplify_stage, swap_reads, value_at
from tilewright.dsl.conditions import TRUE, IsZero, conjuncts
from tilewright.dsl.expr import Array, Read, Reduce, Select, can_fail, reached, reads, walk
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond, Div, Mod
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Stage
from tilewright.dsl.work import estimate, operations, points

_CHEAP = 3  # operations that cost less to repeat than to store and load
_LARGEST = 250  # nodes in a fused body; the cap keeps the time to compile a long chain linear
_HEAVIEST = 200  # terms in a fused index: along a chain of reshapes they would multiply


def fuse_stages(stages: list[Stage], kept: Collection[Array], facts: Facts) -> list[Stage]:
    current = {stage.array: stage for stage in stages}
    readers: dict[Array, dict[Array, None]] = {stage.array: {} for stage in stages}
    for stage in stages:
        for array in stage.producers:
            readers.setdefault(array, {})[stage.array] = None
    pending = list(current)[::-1]
    while pending:
        array = pending.pop()
        if (producer := current.get(array)) is None:
            continue
        consumers = [current[reader] for reader in readers[array] if reader in current]
        if array in kept or producer.combine or not _worth_fusing(producer, consumers):
            continue
        del current[array]
        for consumer in consumers:
            current[consumer.array] = simplify_stage(inline(producer, consumer), facts)
            for source in producer.producers:
                readers[source][consumer.array] = None
        # In `v * sigmoid(v)`, only now does the sum `v` have a single consumer to be fused into.
        for source in producer.producers:
            readers[source].pop(array)
            if source in current and len(readers[source]) == 1 and _reductions(current[source]):
                pending.append(source)
    return _used(list(current.values()), kept)


def inline(producer: Stage, consumer: Stage) -> Stage:
    def change(read: Read) -> Expr:
        return value_at(producer, read.static) if read.array is producer.array and read.static is not None else read

    return swap_reads(consumer, change)


def _used(stages: list[Stage], kept: Collection[Array]) -> list[Stage]:
    """Simplification can remove the last read of a stage."""
    needed = set(kept)
    for stage in reversed(stages):
        if stage.array in needed or can_fail(stage.body, stage.where):
            needed.update([stage.array, *stage.producers])
    return [stage for stage in stages if stage.array in needed]


def _reductions(stage: Stage) -> list[Reduce]:
    return [node for node in walk(stage.body, stage.where) if isinstance(node, Reduce)]


def _worth_fusing(producer: Stage, consumers: list[Stage]) -> bool:
    uses = [(stage, read) for stage in consumers for read in stage.reads if read.array is producer.array]
    size = sum(1 for _ in walk(producer.body))
    if not uses or any(read.static is None for _, read in uses):
        return False
    if any(
        size * sum(c is stage for c, _ in uses) + sum(1 for _ in walk(stage.body)) > _LARGEST for stage in consumers
    ):
        return False
    if _heaviest(producer.body) * _heaviest(*[read for _, read in uses]) > _HEAVIEST:
        return False
    if _reductions(producer) or can_fail(producer.body):
        consumer, read = uses[0]
        alone = not (_reductions(consumer) and _reductions(producer))
        return len(uses) == 1 and alone and _reads_each_once(consumer, read)
    repeats = sum(_evaluations(stage, read) for stage, read in uses) / max(points(producer.axes), 1)
    if repeats <= 1.25 or _inserts_zeros(producer):
        return True
    if any(read in walk(*_reductions(stage)) for stage, read in uses) and repeats > 4 and not _is_view(producer):
        return False  # the scheduler computes it as it packs this operand
    return operations(producer.body) <= _CHEAP + _is_view(producer) or len(producer.reads) == 0


def _heaviest(*roots: Expr) -> int:
    return max((index.weight for index in indices_in(*roots)), default=0)


def _evaluations(stage: Stage, read: Read) -> int:
    around = [axis for node in _reductions(stage) if read in walk(node) for axis in node.axes]
    count = points([*stage.axes, *around])
    path = reached(stage.body).get(read, TRUE)
    if isinstance(path, Cond) and path is not TRUE:  # each branch of a concatenation covers only its own part
        return min(count, math.prod(map(estimate, read.array.shape)))
    return count


def _reads_each_once(consumer: Stage, read: Read) -> bool:
    """Whether the consumer's points are the producer's, in some order, and each certainly reads its element."""
    wanted = {axis.var.index: axis.extent for axis in consumer.axes if axis.extent.constant != 1}
    given = [(index, n) for index, n in zip(read.indices, read.array.shape, strict=True) if n.constant != 1]
    same = len(given) == len(wanted) and dict(given) == wanted
    return same and not consumer.combine and reached(consumer.body).get(read) is TRUE


def _is_view(stage: Stage) -> bool:
    """One affine read, perhaps converted, shifted or padded."""
    divides = any(isinstance(atom, Div | Mod) for index in indices_in(stage.body) for atom in index.atoms())
    return len(reads(stage.body)) == 1 and not divides and operations(stage.body) <= _CHEAP + 1


def _inserts_zeros(stage: Stage) -> bool:
    body = stage.body
    tests = conjuncts(body.cond) if isinstance(body, Select) and isinstance(body.cond, Cond) else ()
    divisibility = any(isinstance(test, IsZero) and isinstance(test.index.atom, Mod) for test in tests)
    return divisibility and operations(body) <= _CHEAP + 1
