"""What must hold after each pass. A failure here is a fault of the compiler, never of the op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from tilewright.codegen import ir
from tilewright.codegen.nest import Assign, Declare, Let, Nest, Repeat, When, evaluated
from tilewright.dsl.dtypes import BOOL
from tilewright.dsl.expr import Array, Call, Read, Reduce, Select, reads, reductions, walk
from tilewright.dsl.index import Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Graph, Scatter, Total, totals_of
from tilewright.dsl.tensors import Constant
from tilewright.schedules.plan.arrays import Local
from tilewright.schedules.plan.plans import Plan


class Malformed(AssertionError):
    pass


def _require(holds: object, place: str, what: str) -> None:
    if not holds:
        raise Malformed(f"{place}: {what}")


def _check_values(place: str, roots: Iterable[Expr], bound: Collection[Var]) -> None:
    roots = list(roots)
    free = {var.name for root in roots for var in root.variables if not var.is_size and var not in bound}
    _require(not free, place, f"nothing defines {', '.join(sorted(free))}")
    for node in walk(*roots):
        match node:
            case Read(array, indices):
                _require(len(indices) == len(array.shape), place, f"{array.name} is read with {len(indices)} indices")
            case Call(op, args):
                _require(len({arg.dtype for arg in args}) == 1, place, f"the operands of {op} differ in dtype")
            case Select(cond, then, otherwise):
                _require(cond.dtype == BOOL and then.dtype == otherwise.dtype, place, "a select mixes dtypes")
            case Reduce(reducer, _, _, _, init):
                dtypes = {tuple(value.dtype for value in values) for values in (init, reducer.init, reducer.step)}
                _require(len(dtypes) == 1, place, f"the totals of a {reducer.name} change their dtypes")


def verify_graph(graph: Graph) -> None:
    known: set[Array] = set(graph.inputs)
    names = Counter(array.name for array in graph.stage_of)
    for stage in graph.stages:
        _require(names[stage.name] == 1, stage.name, "two stages have this name")
        for array in stage.producers:
            _require(array in known or isinstance(array, Constant), stage.name, f"{array.name} is not computed yet")
        for part in (stage.fill, stage) if isinstance(stage, Scatter) else (stage,):
            writes = [Read(array, part.at) for array in part.arrays]
            _check_values(stage.name, [*part.expressions, part.domain, *writes], dict(part.axes))
            if not isinstance(part, Scatter):
                stored = [array.dtype for array in part.arrays]
                _require(stored == [value.dtype for value in part.epilogue], stage.name, "it stores another dtype")
                totals = {node for node in walk(*part.epilogue) if isinstance(node, Total)}
                own = totals_of(part.reduction) if part.reduction else ()
                _require(totals.issubset(own), stage.name, "its epilogue uses a total that it does not have")
        known.update(stage.arrays)
    _require(known.issuperset(graph.outputs), "the graph", "a result is never computed")


def verify_plans(plans: Iterable[Plan]) -> None:
    for plan in plans:
        stage, loops = plan.stage, [*(plan.place.around if plan.place else ()), *plan.loops.order]
        guards = [guard.cond for guard in plan.loops.guards]
        _check_values(stage.name, [*stage.expressions, *stage.at, *guards], {loop.var for loop in loops})
        verify_plans(plan.attached)


def verify_nest(place: str, nest: Nest, whole: Collection[Array], bound: Collection[Var] = ()) -> None:
    """`whole` are the arrays that need no declaration."""
    declared = set(whole)
    for node in nest:
        values = evaluated(node)
        _check_values(place, values, bound)
        _require(not reductions(*values), place, "a reduction has no loops")
        for read in reads(*values):
            is_there = read.array in declared or not isinstance(read.array, Local)
            _require(is_there, place, f"{read.array.name} is not declared")
        if isinstance(node, Declare):
            declared.add(node.array)
        elif isinstance(node, Assign):
            _require(node.value.dtype == node.array.dtype, place, f"{node.array.name} is given another dtype")
        elif isinstance(node, Repeat | Let):
            verify_nest(place, node.body, declared, {*bound, node.var})
        elif isinstance(node, When):
            verify_nest(place, node.body, declared, bound)
            verify_nest(place, node.otherwise, declared, bound)


def verify_module(module: ir.Module) -> None:
    given = [*[temp for _, temp in module.sizes], *module.strides]
    for step in module.steps + module.narrow_steps:
        _verify_block(step.name, step.body, {*given, *((step.grid.group, step.grid.item) if step.grid else ())})


def _verify_block(place: str, block: ir.Block, around: Collection[Expr]) -> None:
    """`around` holds the values that are known to be defined."""
    defined = set(around)

    def use(root: Expr) -> Expr:
        pending = [root]
        while pending:
            node = pending.pop()
            if node not in defined:
                if isinstance(node, ir.Temp):
                    raise Malformed(f"{place}: {node.name} is used where it is not defined")
                if isinstance(node, Call) and node.op != "mma":
                    _require(len({arg.lanes for arg in node.args}) == 1, place, f"the lanes of {node.op} differ")
                defined.add(node)
                pending += node.operands
        return root

    for statement in block:
        if isinstance(statement, ir.For):
            use(statement.start), use(statement.stop)
            _verify_block(place, statement.body, {*defined, statement.counter})
        elif isinstance(statement, ir.If):
            use(statement.cond)
            _verify_block(place, statement.then, defined)
            _verify_block(place, statement.otherwise, defined)
        else:
            ir.map_values((statement,), use)
            defined.update([statement.target] if isinstance(statement, ir.Let | ir.Load) else [])
