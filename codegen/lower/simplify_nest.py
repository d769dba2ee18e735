"""Simplify a nest with what its loops imply, narrow loops to their guards, and part borders from interiors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.codegen.nest import Assign, Hint, Let, Nest, Node, Repeat, Update, When, evaluated, nodes, with_bodies
from tilewright.dsl.bounds import span, where_holds
from tilewright.dsl.conditions import FALSE, TRUE, NonNegative, all_of, comparisons, conjuncts, negate, non_negative
from tilewright.dsl.expr import Axis, call, can_fail, reads, split_condition, walk
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond, Index, Max, Min, Var, maximum, minimum
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify, simplify_cond, simplify_index
from tilewright.dsl.tensors import Constant, Input
from tilewright.schedules.plan.sliding import unclamped


def simplify_nest(nest: Nest, facts: Facts, lanes: frozenset[Var] = frozenset()) -> Nest:
    """`lanes` are the vector loops around `nest`. A guard on those is a mask, and no fact: masked lanes run too."""
    result: list[Node] = []
    for node in nest:
        match node:
            case Assign(_, at, value):
                result.append(replace(node, at=tuple(simplify(i, facts) for i in at), value=simplify(value, facts)))
            case Update(_, at, terms):
                at, terms = (tuple(simplify(value, facts) for value in values) for values in (at, terms))
                result.append(replace(node, at=at, terms=terms))
            case Let(var, extent, value, body):
                body = simplify_nest(body, facts.over([Axis(var, extent)]), lanes)
                result += [Let(var, extent, simplify(value, facts), body)] if body else []
            case Hint(array, at):
                result.append(Hint(array, tuple(simplify_index(index, facts) for index in at)))
            case When():
                result += _when(node, facts, lanes)
            case Repeat():
                result += _repeat(node, facts, lanes)
            case _:
                result.append(node)
    return tuple(result)


def _when(node: When, facts: Facts, lanes: frozenset[Var]) -> Nest:
    cond = simplify(node.cond, facts)
    if cond in (TRUE, FALSE):
        return simplify_nest(node.body if cond is TRUE else node.otherwise, facts, lanes)
    uniform = all_of(part for part in conjuncts(split_condition(cond)[0]) if lanes.isdisjoint(part.variables))
    body = simplify_nest(node.body, facts.assume(uniform), lanes)
    otherwise = simplify_nest(node.otherwise, facts.assume(negate(uniform)) if uniform is cond else facts, lanes)
    return (When(cond, body, otherwise),) if body or otherwise or can_fail(cond) else ()


def _repeat(loop: Repeat, facts: Facts, lanes: frozenset[Var]) -> Nest:
    if loop.extent.constant == 0:
        return ()
    start, stop = simplify_index(loop.start, facts), simplify_index(loop.stop, facts)
    inside = facts.over([Axis(loop.var, loop.extent)])
    lanes = lanes | {loop.var} if loop.kind == "vector" else lanes
    body, bounds = loop.body, loop.bounds
    if loop.kind == "serial" and loop.extent.constant != 1 and len(body) == 1 and isinstance(body[0], When):
        static, data = split_condition(simplify(body[0].cond, inside))
        uniform = [cond for cond in conjuncts(static) if lanes.isdisjoint(cond.variables) and not body[0].otherwise]
        limits = {cond: found for cond in uniform if (found := where_holds(cond, loop.var))}
        for first, end in limits.values():
            start = start if first is None else simplify_index(maximum(start, first), facts)
            stop = stop if end is None else simplify_index(minimum(stop, end), facts)
        if limits:
            others = all_of(cond for cond in conjuncts(static) if cond not in limits)
            body, bounds = (When(call("and", others, data), body[0].body),), all_of([bounds, *limits])
    inside = inside.assume(bounds)
    for guard in loop.peel if loop.var not in loop.partition else ():
        body = _version(body, _interior(body, loop.var, inside, lanes, simplify_cond(guard, inside)), inside, body)
    for var in reversed(loop.partition):
        interior = _interior(simplify_nest(body, inside, lanes), var, inside, lanes)
        if interior is FALSE and var is loop.var and loop.extent.constant == 2:  # two borders, each known in its copy
            interior = non_negative(var.index - 1)
        body = _version(body, interior, inside, _whole(body))
    body = simplify_nest(body, inside, lanes)
    if not body or loop.extent.constant == 1 and loop.kind in ("serial", "unroll"):
        return body
    simplified = replace(loop, start=start, stop=stop, body=body, bounds=bounds, partition=(), peel=())
    is_alone = loop.kind == "vector" and lanes == {loop.var} and len(body) == 1
    if is_alone and isinstance(body[0], When) and _is_shared(body[0], loop.var):
        return (When(body[0].cond, (replace(simplified, body=body[0].body),)),)
    return (simplified,)


def _is_shared(guard: When, lane: Var) -> bool:
    """Whether all lanes test the same inputs, so that one branch can serve every vector of them."""
    tested = reads(guard.cond)
    is_fixed = bool(tested) and all(isinstance(read.array, Input | Constant) for read in tested)
    return is_fixed and not guard.otherwise and lane not in guard.cond.variables


def _whole(nest: Nest) -> Nest:
    """Without further partitions: in a border they would multiply the code for little gain."""
    plain = [replace(node, partition=()) if isinstance(node, Repeat) else node for node in nest]
    return tuple(with_bodies(node, _whole) for node in plain)


def _version(body: Nest, interior: Cond, facts: Facts, border: Nest) -> Nest:
    """`body` once for the interior and again for the border; a border of one iteration gets a copy to itself."""
    if interior is TRUE:
        return body
    parts = conjuncts(interior)
    single = [part for part in parts if _fixes_a_loop(negate(part), facts)]
    rest = all_of(part for part in parts if part not in single)
    versioned: Nest = body if rest is TRUE else (When(rest, body, border),)
    for part in single:
        versioned = (When(part, versioned, border),)
    return versioned


def _fixes_a_loop(cond: Cond, facts: Facts) -> bool:
    if len(cond.variables) != 1:
        return False
    lo, hi = facts.assume(cond).interval(next(iter(cond.variables)).index)
    return bool(lo == hi)


def _interior(body: Nest, var: Var, facts: Facts, lanes: frozenset[Var], only: Cond | None = None) -> Cond:
    """Where every edge test in `body` that moves with `var` holds throughout the loops inside."""
    holding: list[Cond] = []
    tests = list(_edge_tests(body, {}, lanes)) if only is None else []
    if isinstance(only, NonNegative):
        loops = {node.var: node.extent for node in nodes(body) if isinstance(node, Repeat | Let)}
        tests = [(only.index, loops)]
    for index, around in tests:
        least = span(index, around, facts) if only is not None or var in index.variables else None
        cond = simplify_cond(non_negative(least.lo), facts) if least else FALSE
        if cond is not FALSE and lanes.isdisjoint(cond.variables):
            holding.append(cond)
    return simplify_cond(all_of(holding), facts)


def _edge_tests(
    nest: Nest, loops: Mapping[Var, Index], lanes: frozenset[Var]
) -> Iterator[tuple[Index, Mapping[Var, Index]]]:
    """Indices that are at least zero in the interior, each with the loops around it."""
    for node in nest:
        roots: tuple[Expr, ...] = ()
        if isinstance(node, Repeat):
            inner = {**loops, node.var: node.extent}
            yield from _edge_tests(
                (When(node.bounds, node.body),), inner, lanes | {node.var} if node.kind == "vector" else lanes
            )
        elif isinstance(node, Let):
            yield from _edge_tests(node.body, {**loops, node.var: node.extent}, lanes)
        elif isinstance(node, When):
            roots = (node.cond,)
            yield from _edge_tests(node.body + node.otherwise, loops, lanes)
        elif isinstance(node, Assign | Update):
            roots = evaluated(node)
        for expr in walk(*roots):
            if isinstance(expr, Cond):
                yield from ((part.index, loops) for part in comparisons(expr) if isinstance(part, NonNegative))
            for atom in expr.atoms() if isinstance(expr, Index) else ():
                if isinstance(atom, Min | Max):  # a clamp that differs between lanes would need a gather
                    for moving, limit in (atom.parts, atom.parts[::-1]):
                        if not lanes.isdisjoint(moving.variables) and lanes.isdisjoint(limit.variables):
                            yield (limit - unclamped(moving)) * (1 if isinstance(atom, Min) else -1), loops
