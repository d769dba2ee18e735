"""Refuse an op unless each of its reads is provably inside the tensor it reads."""

from __future__ import annotations

import itertools

from tilewright.dsl.analysis import indices_in
from tilewright.dsl.bounds import proves_by_divisibility
from tilewright.dsl.conditions import TRUE, all_of, any_of, conjuncts, holds, less, negate, within
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import Array, Axis, Call, Read, Reduce, Select, walk
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond, Index, Mod, evaluate_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import add_requirement, recording
from tilewright.dsl.tensors import Compute, Scanned, Scattered, axes_of_definition, expressions


def implied(cond: Expr, truth: bool = True, depth: int = 12) -> Cond:
    """What `cond` being `truth` says about indices."""
    if isinstance(cond, Cond):
        return cond if truth else negate(cond)
    if isinstance(cond, Call) and cond.op == "not":
        return implied(cond.args[0], not truth, depth)
    if isinstance(cond, Call) and cond.op in ("and", "or") and depth:
        parts = [implied(arg, truth, depth - 1) for arg in cond.args]
        return all_of(parts) if (cond.op == "and") == truth else any_of(parts)
    if isinstance(cond, Select) and truth and depth:
        branches = (True, cond.then), (False, cond.otherwise)
        return any_of(all_of([implied(cond.cond, t, depth - 1), implied(b, True, depth - 1)]) for t, b in branches)
    return TRUE


def _static_dims(read: Read) -> list[tuple[int, Index, Index]]:
    pairs = enumerate(zip(read.indices, read.array.shape, strict=True))
    return [(d, index, extent) for d, (index, extent) in pairs if isinstance(index, Index)]


def _inside(read: Read) -> Cond:
    return all_of(within(index, extent) for _, index, extent in _static_dims(read))


def check_reads(stage: Array, sizes: Facts) -> None:
    if not isinstance(stage, Compute | Scattered | Scanned):
        return
    axes = axes_of_definition(stage)
    # A scatter's `init` is at most one read, and tracing has required its shape.
    roots = (stage.value, stage.where, *stage.at) if isinstance(stage, Scattered) else expressions(stage)
    nodes = list(walk(*roots))
    every_axis = {axis.var: axis for node in nodes if isinstance(node, Reduce) for axis in node.axes}
    free = {var for root in roots for var in root.variables if not var.is_size} - {axis.var for axis in axes}
    if free:
        names = ", ".join(sorted(var.name for var in free))
        raise Error(f"{stage.name} uses the axis {names} of another stage: stages cannot be declared inside a lambda")
    base = sizes.over(axes)
    doubtful: set[Expr] = set()  # nodes above a read that needs the conditions around it
    for node in nodes:
        below = node.operands
        if isinstance(node, Select) and isinstance(node.then, Read):
            if set(conjuncts(_inside(node.then))) <= set(conjuncts(implied(node.cond))):
                below = (node.cond, node.otherwise, *node.then.indices)
        elif isinstance(node, Read):
            own = [axis for var, axis in every_axis.items() if var in node.variables]
            if not (base.over(own) if own else base).proves(_inside(node)):
                doubtful.add(node)
        if not doubtful.isdisjoint(below):
            doubtful.add(node)
    visited: set[tuple[Expr, frozenset[Cond], tuple[Axis, ...]]] = set()

    def visit(node: Expr, path: Cond, scope: tuple[Axis, ...]) -> None:
        key = node, frozenset(conjuncts(path)), scope
        if node not in doubtful or key in visited:
            return
        visited.add(key)
        if isinstance(node, Select):
            visit(node.cond, path, scope)
            visit(node.then, all_of([path, implied(node.cond)]), scope)
            visit(node.otherwise, all_of([path, implied(node.cond, False)]), scope)
            return
        if isinstance(node, Reduce):
            for start in node.init:
                visit(start, path, scope)
            scope += node.axes
            visit(node.where, path, scope)
            path = all_of([path, implied(node.where)])
        for operand in node.operands:
            visit(operand, path, scope)
        if isinstance(node, Read):
            _check(node, sizes.over(scope).assume(path), path, scope)

    if not isinstance(stage, Scattered):
        for root in roots:
            visit(root, TRUE, axes)
    else:
        visit(stage.where, TRUE, axes)
        counted = implied(stage.where)
        for position in stage.at:
            visit(position, counted, axes)
        landed = [within(at, n) for at, n in zip(stage.at, stage.shape, strict=True) if isinstance(at, Index)]
        visit(stage.value, all_of([counted, *landed]), axes)


def _check(read: Read, facts: Facts, path: Cond, scope: tuple[Axis, ...]) -> None:
    name = read.array.name
    for dim, index, extent in _static_dims(read):
        if facts.proves_by_cases(within(index, extent)):
            continue
        cannot_be_empty = f"axis {dim} of {name} is read at {index}, so it cannot be empty"
        if extent.terms and facts.assume(less(0, extent)).proves_by_cases(within(index, extent)):
            add_requirement(less(0, extent), cannot_be_empty)
            continue
        if _never_leaves(index, extent, path, scope):
            continue
        required = [requirement.cond for requirement in recording().requirements]
        if any(isinstance(atom, Mod) for each in indices_in(*required) for atom in each.atoms()):
            if proves_by_divisibility(within(index, extent), scope, all_of([*required, path])):
                continue
            if proves_by_divisibility(within(index, extent), scope, all_of([*required, path, less(0, extent)])):
                add_requirement(less(0, extent), cannot_be_empty)
                continue
        lo, hi = facts.interval(index)
        reach = f"runs from {lo} to {hi}" if hi - lo < float("inf") else "cannot be shown to stay inside"
        advice = ", or state the sizes with tw.require" if extent.terms else ""
        raise Error(
            f"{name}[{', '.join(str(i) if isinstance(i, Index) else '...' for i in read.indices)}] may read out of "
            f"bounds: axis {dim} has size {extent}, and {index} {reach}. "
            f"Use {name}.get(..., default=0), guard the read with tw.where{advice}.",
            recording().read_lines.get(read),
        )


def _never_leaves(index: Index, extent: Index, path: Cond, scope: tuple[Axis, ...]) -> bool:
    """Settle by trying every point what the prover cannot, where there are few points."""
    claim = any_of([negate(all_of(c for c in conjuncts(path) if c.variables & index.variables)), within(index, extent)])
    axes = [axis for axis in scope if axis.var in claim.variables]
    if any(var.is_size for var in claim.variables) or any(axis.extent.terms for axis in axes):
        return False
    counts = [range(evaluate_index(axis.extent, {})) for axis in axes]
    points = list(itertools.islice(itertools.product(*[count[:20_001] for count in counts]), 20_001))
    variables = [axis.var for axis in axes]
    return len(points) <= 20_000 and all(holds(claim, dict(zip(variables, p, strict=True))) for p in points)
