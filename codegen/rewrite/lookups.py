"""A stage of which a consumer looks up only a small part is computed at the looked-up places instead.

scaled[k, i] = x[k, i] * 2;  out[i] = scaled[choice[i], i]    becomes    out[i] = x[choice[i], i] * 2
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.dsl.dtypes import INT64
from tilewright.dsl.editing import simplify_stage, swap_reads
from tilewright.dsl.expr import Array, Read, call, can_fail, const, reductions, substitute, transform, walk
from tilewright.dsl.index import ZERO, Cond, Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Gather, Graph, Stage, positions
from tilewright.dsl.work import evaluations, operations, points

_LARGEST = 250  # operations in all the copies that one consumer gets


def inline_lookups(graph: Graph) -> Graph:
    """Consumers come first, so that a chain of stages can follow the same lookup."""
    later: list[Stage] = []
    looked_up: set[Array] = set()
    recorded: set[str] = set()
    asked = graph.rewrites
    for stage in reversed(graph.stages):
        changed, is_needed = [stage], True
        is_free = not graph.is_kept(stage) and stage.name not in asked.mentioned
        if stage.array in looked_up and isinstance(stage, Gather) and (is_free or stage.name in asked.looked_up):
            users = [user for user in later if stage.array in user.producers]
            chosen = [user for user in users if _pays(stage, user, stays=len(users) > 1)]
            inlined = {user: simplify_stage(_inlined(stage, user), graph.facts) for user in chosen}
            later = [inlined.get(user, user) for user in later]
            changed, is_needed = [stage, *inlined.values()], not chosen or chosen != users or not is_free
            recorded |= {stage.name} if chosen and is_needed else set()
        looked_up.update(read.array for each in changed for read in each.reads if read.static is None)
        later += [stage] if is_needed else []
    return replace(graph.with_stages(reversed(later)), rewrites=asked._replace(looked_up=frozenset(recorded)))


def _pays(producer: Gather, consumer: Stage, stays: bool) -> bool:
    """Each read that moves with a loaded index becomes a lookup of its own, which costs more than a dense load."""
    body, uses = producer.epilogue[0], [read for read in consumer.reads if read.array is producer.array]
    is_simple = len(producer.arrays) == 1 and producer.at == positions(producer.axes) and not reductions(body)
    if not isinstance(consumer, Gather) or not is_simple or can_fail(body) or any(read.static for read in uses):
        return False
    loaded = {var for read in uses for var in _loaded_axes(producer, read)}
    if not all(_takes_data(node, var) for node in walk(body) for var in loaded & node.variables):
        return False
    lookups = max(sum(not loaded.isdisjoint(read.variables) for read in producer.reads), 1)
    is_few = 2 * lookups * sum(evaluations(consumer, read) for read in uses) <= points(producer.axes)
    return is_few and not (stays and lookups > 1) and len(uses) * operations(body) <= _LARGEST


def _takes_data(node: Expr, var: Var) -> bool:
    """Whether `var` can be given a value that depends on data."""
    return node.stride(var) is not None if isinstance(node, Index) else not isinstance(node, Cond)


def _loaded_axes(producer: Gather, read: Read) -> dict[Var, Expr]:
    return {var: i for (var, _), i in zip(producer.axes, read.indices, strict=True) if not isinstance(i, Index)}


def _inlined(producer: Gather, consumer: Stage) -> Stage:
    return swap_reads(consumer, lambda read: _element(producer, read) if read.array is producer.array else read)


def _element(producer: Gather, read: Read) -> Expr:
    loaded = _loaded_axes(producer, read)
    known = {var: i for (var, _), i in zip(producer.axes, read.indices, strict=True) if isinstance(i, Index)}

    def with_data(node: Expr) -> Expr:
        if not isinstance(node, Index):
            return node
        moving = [(var, step) for var in loaded if (step := node.coefficient(var))]
        total = substitute(node, {var: ZERO for var, _ in moving})
        for var, step in moving:
            term = loaded[var] if step == 1 else call("mul", loaded[var], const(step, INT64))
            total = term if total is ZERO else call("add", total, term)
        return total

    return transform(substitute(producer.epilogue[0], known), with_data)
