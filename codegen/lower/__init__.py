"""From stages and their directives to the loop IR."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.codegen import ir
from tilewright.codegen.gpu.sharing import cooperate
from tilewright.codegen.gpu.widen import widen_accesses
from tilewright.codegen.lower.build_nest import build_nest
from tilewright.codegen.lower.indices import Speller
from tilewright.codegen.lower.nest import Assign, Nest, When, nodes
from tilewright.codegen.lower.plan import DefaultLoops, Plan, blame, plan_graph
from tilewright.codegen.lower.print_nest import declaration, nest_lines
from tilewright.codegen.lower.simplify_nest import simplify_nest
from tilewright.codegen.lower.storage import Memory
from tilewright.codegen.lower.vectorise import Vectoriser
from tilewright.dsl.expr import Array, reads
from tilewright.dsl.index import ZERO, Index, product
from tilewright.dsl.stages import Graph
from tilewright.dsl.tensors import Constant
from tilewright.runtime.artifact import Signature
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.schedules.directives import StageDirectives


@dataclass(frozen=True)
class Lowered:
    module: ir.Module
    constants: tuple[Constant, ...]
    failures: tuple[str, ...]
    loops: str


def lower(
    graph: Graph,
    signature: Signature,
    directives: StageDirectives,
    target: Target,
    default: DefaultLoops,
    strided: bool,
) -> Lowered:
    on_cpu = isinstance(target, CpuTarget)
    plans = plan_graph(graph, directives, target, default)
    nests = [build_nest(plan, target) for plan in plans]
    if not isinstance(target, CpuTarget):
        nests = [cooperate(*each, target, graph.precision == "tf32") for each in zip(nests, plans, strict=True)]
    nests = [simplify_nest(nest, graph.facts) for nest in nests]
    last_use = {array: step for step, nest in enumerate(nests) for array in _arrays(nest)}
    memory, speller = Memory(graph, on_cpu, strided), Speller(narrow=not on_cpu)
    sizes = tuple((var, speller.define(var)) for var in signature.sizes)
    strides = tuple(map(speller.define, memory.stride_vars))
    vectoriser = Vectoriser(memory, speller, target)
    steps: list[ir.Step] = []
    lines: list[str] = []
    whole = {plan.stage.array for plan in plans}
    for position, (plan, nest) in enumerate(zip(plans, nests, strict=True)):
        with blame(plan.stage.name, None):
            steps.append(vectoriser.step(plan.stage.name, nest, graph.facts, None if on_cpu else _launch(plan)))
        steps[-1] = steps[-1] if on_cpu else widen_accesses(steps[-1], bool(plan.stage.combine))
        memory.end_step({array for array in whole if last_use.get(array, 0) > position})
        is_new = plan.stage.array not in graph.outputs and not plan.stage.combine
        lines += [declaration(plan.stage.array)] * is_new + list(nest_lines(nest))
    settled, slots = memory.finish()
    shared = sum(slots, ZERO) if on_cpu else ZERO
    module = ir.Module(
        signature.name,
        tuple(replace(step, body=ir.map_parts(step.body, ir.Buffer, settled)) if slots else step for step in steps),
        sizes,
        strides,
        shared,
        memory.worker_bytes,
        () if on_cpu else slots,
        len(graph.inputs) + len(graph.outputs),
    )
    return Lowered(module, tuple(memory.constants), tuple(vectoriser.failures), "\n".join(lines) + "\n")


def _launch(plan: Plan) -> tuple[Index, int]:
    groups, items = (product(x.extent for x in plan.loops.order if x.kind == kind) for kind in ("group", "item"))
    return groups, max(items.offset, 1)


def _arrays(nest: Nest) -> set[Array]:
    found: set[Array] = set()
    for node in nodes(nest):
        if isinstance(node, Assign):
            found |= {node.array, *[read.array for read in reads(node.value, *node.at)]}
        elif isinstance(node, When):
            found |= {read.array for read in reads(node.cond)}
    return found
