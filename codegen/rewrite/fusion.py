"""Fuse stages into their consumers wherever that repeats little work: elementwise chains, views, and epilogues."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.codegen.in_place import copied_input
from tilewright.dsl.analysis import Analysis, indices_in
from tilewright.dsl.conditions import TRUE, IsZero, conjuncts
from tilewright.dsl.editing import inline, simplify_stage
from tilewright.dsl.expr import Array, Read, Reduce, Select, can_fail, reached, reads, reductions, walk
from tilewright.dsl.index import Cond, Div, Mod
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Gather, Graph, Scatter, Stage
from tilewright.dsl.work import evaluations, operations, points

_CHEAP = 3  # operations that cost less to repeat than to store and load
_LARGEST = 250  # nodes in a fused body; the cap keeps the time to compile a long chain linear
_HEAVIEST = 200  # terms in a fused index: along a chain of reshapes they would multiply


def fuse_stages(graph: Graph) -> Graph:
    current = {stage.array: stage for stage in _used(graph, graph.stages)}
    readers: dict[Array, dict[Array, None]] = {array: {} for array in graph.stage_of}
    for stage in current.values():
        for array in stage.producers:
            readers.setdefault(array, {})[stage.array] = None
    pending = list(current)[::-1]
    while pending:
        array = pending.pop()
        producer = current.get(array)
        if not isinstance(producer, Gather) or len(producer.arrays) > 1 or graph.is_kept(producer):
            continue
        consumers = [current[reader] for reader in readers[array] if reader in current]
        if not _worth_fusing(producer, consumers, graph) or _must_precede_updates(graph, producer, consumers):
            continue
        del current[array]
        for consumer in consumers:
            current[consumer.array] = simplify_stage(inline(producer, consumer), graph.facts)
            for source in producer.producers:
                readers[source][consumer.array] = None
        # In `v * sigmoid(v)`, only now does `v` have a single consumer to be fused into.
        for source in producer.producers:
            readers[source].pop(array)
            if source in current and len(readers[source]) == 1:
                pending.append(source)
    return graph.with_stages(_used(graph, list(current.values())))


def _used(graph: Graph, stages: Sequence[Stage]) -> list[Stage]:
    """Simplification can remove the last read of a stage, and a stage may have results that nothing reads."""
    needed = set(graph.outputs)
    used: list[Stage] = []
    for stage in reversed(stages):
        stays = graph.is_kept(stage) or can_fail(*stage.expressions)
        if not stays and needed.isdisjoint(stage.arrays):
            continue
        if not isinstance(stage, Scatter) and len(stage.arrays) > 1:
            wanted = [at for at, array in enumerate(stage.arrays) if array in needed or at == 0 and stays]
            arrays, values = tuple(stage.arrays[at] for at in wanted), tuple(stage.epilogue[at] for at in wanted)
            stage = replace(stage, arrays=arrays, epilogue=values)
        needed.update(stage.producers)
        used.append(stage)
    return used[::-1]


def _reductions(stage: Stage) -> list[Reduce]:
    return reductions(*stage.expressions)


def _size(stage: Stage) -> int:
    return sum(1 for _ in walk(*stage.expressions))


def _must_precede_updates(graph: Graph, producer: Gather, consumers: list[Stage]) -> bool:
    """Whether it reads an input that one of `consumers` may update in place."""
    return any(copied_input(stage, graph.outputs) in producer.producers for stage in consumers)


def _worth_fusing(producer: Gather, consumers: list[Stage], graph: Graph) -> bool:
    (body,) = producer.epilogue
    uses = [(stage, read) for stage in consumers for read in stage.reads if read.array is producer.array]
    if not uses or any(read.static is None for _, read in uses):
        return False
    if any(isinstance(stage, Scatter) and producer.array in stage.fill.producers for stage in consumers):
        return False
    size = _size(producer)
    if any(size * sum(c is stage for c, _ in uses) + _size(stage) > _LARGEST for stage in consumers):
        return False
    if _heaviest(body) * _heaviest(*[read for _, read in uses]) > _HEAVIEST:
        return False
    if _reductions(producer) or can_fail(body):
        consumer, read = uses[0]
        alone = not (_reductions(consumer) and _reductions(producer))
        return len(uses) == 1 and alone and _reads_each_once(consumer, read)
    repeats = sum(evaluations(stage, read) for stage, read in uses) / max(points(producer.axes), 1)
    if repeats <= 1.25 or _inserts_zeros(body):
        return True
    is_expected = any(source.name in graph.rewrites.mentioned for source in producer.producers)
    if Analysis(producer).transposes and not is_expected and any(_is_stencil(stage, read) for stage, read in uses):
        return False
    if any(read in walk(*_reductions(stage)) for stage, read in uses) and repeats > 4 and not _is_view(body):
        return False  # the scheduler computes it as it packs this operand
    return operations(body) <= _CHEAP + _is_view(body) or len(producer.reads) == 0


def _heaviest(*roots: Expr) -> int:
    return max((index.weight for index in indices_in(*roots)), default=0)


def _reads_each_once(consumer: Stage, read: Read) -> bool:
    """Whether the consumer's points are the producer's, in some order, and each certainly reads its element."""
    wanted = {axis.var.index: axis.extent for axis in consumer.axes if axis.extent.constant != 1}
    given = [(index, n) for index, n in zip(read.indices, read.array.shape, strict=True) if n.constant != 1]
    same = len(given) == len(wanted) and dict(given) == wanted
    return same and isinstance(consumer, Gather) and reached(consumer.epilogue[0]).get(read) is TRUE


def _is_view(body: Expr) -> bool:
    """One affine read, perhaps converted, shifted or padded."""
    divides = any(isinstance(atom, Div | Mod) for index in indices_in(body) for atom in index.atoms())
    return len(reads(body)) == 1 and not divides and operations(body) <= _CHEAP + 1


def _is_stencil(consumer: Stage, read: Read) -> bool:
    """Whether each index of the read follows an axis of the consumer. A contraction makes a copy that suits it."""
    own = dict(consumer.axes).keys()
    moving = [index.variables for index in read.indices if index.variables]
    return all(not own.isdisjoint(each) for each in moving) and own <= read.variables


def _inserts_zeros(body: Expr) -> bool:
    tests = conjuncts(body.cond) if isinstance(body, Select) and isinstance(body.cond, Cond) else ()
    divisibility = any(isinstance(test, IsZero) and isinstance(test.index.atom, Mod) for test in tests)
    return divisibility and operations(body) <= _CHEAP + 1
