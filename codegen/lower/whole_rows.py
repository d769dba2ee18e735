"""An innermost loop whose unrolled rows are each tested gets a second version, for when all of them pass.

    for j in range(n):                    if i + 3 < h:
        for u in unrolled(4):                 for j in range(n):
            if i + u < h:                         for u in unrolled(4):
                ...                                   ...
                                          else: as before

The branches are cheap, but rows cannot share loads or arithmetic across them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.codegen.nest import Let, Nest, Node, Repeat, When, nodes, with_bodies
from tilewright.dsl.conditions import FALSE, TRUE, NonNegative, all_of, conjuncts, non_negative
from tilewright.dsl.expr import Axis, split_condition
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond, substitute_index
from tilewright.dsl.simplify import simplify_cond

_SHORT_LOOP = 8  # iterations, which would not pay for the code


def version_whole_rows(nest: Nest, facts: Facts) -> Nest:
    """Before the nest is simplified, which then drops the tests of the first version."""
    return tuple(_versioned(node, facts) for node in nest)


def _versioned(node: Node, facts: Facts) -> Node:
    if not isinstance(node, Repeat) or node.kind != "serial" or any(map(_is_serial, nodes(node.body))):
        inside = facts.over([Axis(node.var, node.extent)]) if isinstance(node, Repeat | Let) else facts
        return with_bodies(node, lambda body: version_whole_rows(body, inside))
    if not node.extent.terms and node.extent.offset < _SHORT_LOOP:
        return node
    own = {each.var for each in nodes((node,)) if isinstance(each, Repeat | Let)}
    tests = [simplify_cond(test, facts) for test in _all_rows_pass(node.body) if own.isdisjoint(test.variables)]
    whole = simplify_cond(all_of(test for test in tests if test is not FALSE), facts)
    return node if whole in (TRUE, FALSE) else When(whole, (node,), (replace(node, partition=()),))


def _is_serial(node: Node) -> bool:
    return isinstance(node, Repeat) and node.kind == "serial" and node.extent.constant != 1


def _all_rows_pass(body: Nest) -> Iterator[Cond]:
    for loop in nodes(body):
        if isinstance(loop, Repeat) and loop.kind == "unroll" and loop.body and isinstance(guard := loop.body[0], When):
            for test in conjuncts(split_condition(guard.cond)[0]):
                if isinstance(test, NonNegative) and (step := test.index.stride(loop.var)):
                    worst = loop.start if step > 0 else loop.stop - 1
                    yield non_negative(substitute_index(test.index, {loop.var: worst}))
