"""Every pass from a traced op to machine code, in order.

Setting TILEWRIGHT_PASSES prints each pass's result, verifies it and times it. The words `print`, `verify` and `time`,
with commas between them, pick some of the three.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from tilewright.codegen import ir
from tilewright.codegen.gpu.sharing import cooperate
from tilewright.codegen.in_place import find_in_place
from tilewright.codegen.ir_printer import print_module
from tilewright.codegen.legalise import legalise
from tilewright.codegen.llvm.emit import emit_llvm
from tilewright.codegen.lower.build_nest import build_nest
from tilewright.codegen.lower.simplify_nest import simplify_nest
from tilewright.codegen.lower.steps import Lowered, lower_nests
from tilewright.codegen.lower.whole_rows import version_whole_rows
from tilewright.codegen.nest import Nest, arrays_in
from tilewright.codegen.normalise import normalise
from tilewright.codegen.opencl.emit import emit_opencl
from tilewright.codegen.parts.linking import Generated, link_parts
from tilewright.codegen.printing import print_axes, print_bounds, print_nests, print_stages
from tilewright.codegen.rewrite import (
    chains,
    constants,
    dot_products,
    fusion,
    hoisting,
    layouts,
    lookups,
    masking,
    narrow_weights,
    phases,
    reductions,
    scales,
    scans,
)
from tilewright.codegen.step_notes import describe_steps
from tilewright.codegen.verify import Malformed, verify_graph, verify_module, verify_nest, verify_plans
from tilewright.dsl.editing import name_axes
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.facts import Facts
from tilewright.dsl.limits import MAX_EXPRESSION_DEPTH
from tilewright.dsl.stages import Graph, Precision
from tilewright.dsl.tensors import Program
from tilewright.runtime.artifact import Artifact, CpuCode, InPlace, OpenClCode, signature_of
from tilewright.runtime.llvm import compile_ir
from tilewright.runtime.switches import collector_paused, watched_passes
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.schedules import default, splitting
from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.file import format_schedule
from tilewright.schedules.plan.plans import Plan
from tilewright.schedules.rewrites import rewrites_of
from tilewright.schedules.scheduler import plan_graph
from tilewright.schedules.winograd.directive import apply_winograd

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Work:
    """What is being compiled, and what the passes so far have made of it. Each pass gives a new one."""

    program: Program
    target: Target
    directives: StageDirectives  # those that were given; after scheduling, all
    precision: Precision = "exact"
    strided: bool = False
    graph: Graph = Graph((), (), (), Facts())
    refused: default.Refused = frozenset()
    plans: Sequence[Plan] = ()
    nests: Sequence[Nest] = ()
    lowered: Lowered | None = None
    code: str | OpenClCode = ""  # LLVM IR as text, or OpenCL C with its launches
    object_code: bytes = b""

    @property
    def module(self) -> ir.Module:
        assert self.lowered is not None
        return self.lowered.module


def _normalise(work: Work) -> Work:
    return replace(work, graph=normalise(work.program, work.precision))


def _choose_layouts(work: Work) -> Work:
    graph = replace(work.graph, rewrites=rewrites_of(work.directives))
    return replace(work, graph=layouts.choose_layouts(graph, work.target))


def _rewrite(change: Callable[[Graph], Graph]) -> Callable[[Work], Work]:
    return lambda work: replace(work, graph=change(work.graph))


def _fuse_chains(work: Work) -> Work:
    return replace(work, graph=chains.fuse_chains(work.graph, work.target))


def _skip_masked_terms(work: Work) -> Work:
    return replace(work, graph=masking.skip_masked_terms(work.graph, unasked=isinstance(work.target, CpuTarget)))


def _name_axes(graph: Graph) -> Graph:
    return graph.with_stages(map(name_axes, graph.stages))


def _use_dot_products(work: Work) -> Work:
    return replace(work, graph=dot_products.use_dot_products(work.graph, work.target))


def _choose_sketches(work: Work) -> Work:
    graph = replace(work.graph, dense=not work.strided)
    return replace(work, graph=graph, directives=default.complete(graph, work.target, work.directives, work.refused))


def _winograd(work: Work) -> Work:
    return replace(work, graph=apply_winograd(work.graph, work.directives))


def _split_reductions(work: Work) -> Work:
    return replace(work, graph=splitting.split_reductions(work.graph, work.directives))


def _plan(work: Work) -> Work:
    plans, directives = plan_graph(work.graph, work.directives, work.target)
    return replace(work, plans=plans, directives=directives)


def _build_nests(work: Work) -> Work:
    return replace(work, nests=[build_nest(plan, work.target, work.precision == "tf32") for plan in work.plans])


def _cooperate(work: Work) -> Work:
    pairs = zip(work.nests, work.plans, strict=True)
    return replace(work, nests=[cooperate(nest, plan, work.target, work.precision == "tf32") for nest, plan in pairs])


def _version_whole_rows(work: Work) -> Work:
    if work.target.can.free_predicates:
        return work
    return replace(work, nests=[version_whole_rows(nest, work.graph.facts) for nest in work.nests])


def _simplify_nests(work: Work) -> Work:
    return replace(work, nests=[simplify_nest(nest, work.graph.facts) for nest in work.nests])


def _vectorise(work: Work) -> Work:
    signature = signature_of(work.program)
    return replace(work, lowered=lower_nests(work.graph, signature, work.plans, work.nests, work.target.can))


def _legalise(work: Work) -> Work:
    return replace(work, lowered=work.lowered and replace(work.lowered, module=legalise(work.module, work.target)))


def _emit(work: Work) -> Work:
    module, target = work.module, work.target
    return replace(
        work, code=emit_llvm(module, target) if isinstance(target, CpuTarget) else emit_opencl(module, target)
    )


def _assemble(work: Work) -> Work:
    """An OpenCL driver does this itself, when the kernel is first used."""
    if isinstance(work.code, str) and isinstance(work.target, CpuTarget):
        return replace(work, object_code=compile_ir(work.code, work.target))
    return work


class Form(NamedTuple):
    """What a pass produces: how to print it, and how to verify it."""

    text: Callable[[Work], str]
    verify: Callable[[Work], None] = lambda work: None


def _verify_nests(work: Work) -> None:
    whole = {array for plan in work.plans for array in plan.stage.arrays}
    for plan, nest in zip(work.plans, work.nests, strict=True):
        verify_nest(plan.stage.name, nest, whole)


STAGES = Form(lambda work: print_stages(work.graph), lambda work: verify_graph(work.graph))
SCHEDULE = Form(lambda work: format_schedule(work.program.name, work.directives), STAGES.verify)
BOUNDS = Form(lambda work: print_bounds(work.graph, work.plans), lambda work: verify_plans(work.plans))
LOOPS = Form(lambda work: print_nests(work.graph, work.plans, work.nests), _verify_nests)
IR = Form(lambda work: print_module(work.module), lambda work: verify_module(work.module))
SOURCE = Form(lambda work: work.code if isinstance(work.code, str) else work.code.source)  # LLVM or the driver verifies
OBJECT = Form(lambda work: f"{len(work.object_code)} bytes\n")

PASSES: dict[str, tuple[Callable[[Work], Work], Form]] = {
    "normalise": (_normalise, STAGES),
    "choose_layouts": (_choose_layouts, STAGES),
    "keep_weights_narrow": (_rewrite(narrow_weights.keep_weights_narrow), STAGES),
    "fold_constants": (_rewrite(constants.fold_constants), STAGES),
    "hoist_repeated_reductions": (_rewrite(hoisting.hoist_repeated_reductions), STAGES),
    "inline_lookups": (_rewrite(lookups.inline_lookups), STAGES),
    "fuse_stages": (_rewrite(fusion.fuse_stages), STAGES),
    "fold_into_scans": (_rewrite(scans.fold_into_scans), STAGES),
    "arrange_reductions": (_rewrite(hoisting.arrange_reductions), STAGES),
    "choose_reductions": (_rewrite(reductions.choose_reductions), STAGES),
    "fuse_chains": (_fuse_chains, STAGES),
    "skip_masked_terms": (_skip_masked_terms, STAGES),
    "fold_scales": (_rewrite(scales.fold_scales), STAGES),
    "split_phases": (_rewrite(phases.split_phases), STAGES),
    "pad_operands": (_rewrite(reductions.pad_operands), STAGES),
    "name_axes": (_rewrite(_name_axes), STAGES),
    "use_dot_products": (_use_dot_products, STAGES),
    "choose_sketches": (_choose_sketches, SCHEDULE),
    "winograd": (_winograd, STAGES),
    "split_reductions": (_split_reductions, STAGES),
    "plan": (_plan, BOUNDS),
    "build_nests": (_build_nests, LOOPS),
    "cooperate": (_cooperate, LOOPS),
    "version_whole_rows": (_version_whole_rows, LOOPS),
    "simplify_nests": (_simplify_nests, LOOPS),
    "vectorise": (_vectorise, IR),
    "legalise": (_legalise, IR),
    "emit": (_emit, SOURCE),
    "assemble": (_assemble, OBJECT),
}
_LAST_REWRITE = "use_dot_products"  # schedules are written against its result
_LAST_NEST = "simplify_nests"
_MANY_STAGES = 12  # that are computed whole


def run_passes(work: Work, after: str | None = None, last: str = "assemble") -> Work:
    names, watching = list(PASSES), watched_passes()
    # Some passes recurse on expressions, a few frames for each level.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 12 * MAX_EXPRESSION_DEPTH))
    with collector_paused():
        for name in names[names.index(after) + 1 if after else 0 : names.index(last) + 1]:
            run, form = PASSES[name]
            start = time.perf_counter()
            work = run(work)
            if watching & {"print", "time"}:
                seconds = f": {1000 * (time.perf_counter() - start):.1f} ms" if "time" in watching else ""
                print(f"# {work.program.name}, {name}{seconds}", file=sys.stderr)
            if "print" in watching:
                print(form.text(work), file=sys.stderr)
            if "verify" in watching:
                try:
                    form.verify(work)
                except Malformed as error:
                    raise Malformed(f"after {name}, {error}") from None
    return work


def rewritten(work: Work) -> Work:
    """With the graph that schedules speak of."""
    return run_passes(work, last=_LAST_REWRITE)


def _links_parts(work: Work) -> bool:
    """Few stages are not worth it, and an update in place needs the module's own entry, which can skip its copy."""
    if work.strided or len(work.nests) < _MANY_STAGES or watched_passes():
        return False
    return not find_in_place(work.graph, [plan.stage for plan in work.plans], [*map(arrays_in, work.nests)])


def _generate(work: Work, compiler: str | None) -> tuple[Generated, tuple[InPlace, ...]]:
    """The passes after the nests, over all of them or for each by itself."""
    if isinstance(work.target, CpuTarget) and _links_parts(work):
        nests = [(plan.stage.name, nest) for plan, nest in zip(work.plans, work.nests, strict=True)]
        with collector_paused():
            return link_parts(work.graph, signature_of(work.program), nests, work.target, compiler), ()
    work = run_passes(work, after=_LAST_NEST)
    lowered, module, code = work.lowered, work.module, work.code
    assert lowered is not None
    if not isinstance(code, str):
        return Generated(code, lowered.constants, lowered.failures), module.in_place
    assert isinstance(work.target, CpuTarget)
    built = CpuCode(work.target, work.strided, work.object_code, module.shared_scratch, module.worker_scratch, code)
    return Generated(built, lowered.constants, lowered.failures), module.in_place


def _down_the_ladder(work: Work, finish: Callable[[Work], _Result]) -> _Result:
    """`finish(work)`. Where a pass refuses what a sketch chose by default, the stage gets its next sketch."""
    while True:
        try:
            return finish(work)
        except ScheduleError as error:
            graph = replace(work.graph, dense=not work.strided)
            if (sketch := default.culprit(error.stage, graph, work.target, work.directives, work.refused)) is None:
                raise
            work = replace(work, refused=work.refused | {sketch})


def build(work: Work, origin: str, compiler: str | None = None) -> Artifact:
    """The rest of the way, for `work` that has been rewritten. Stages without directives get the default schedule.

    With `compiler`, a digest of this one, stages that are compiled by themselves are cached.
    """
    return _down_the_ladder(work, lambda work: _build(work, origin, compiler))


def _build(work: Work, origin: str, compiler: str | None) -> Artifact:
    work = run_passes(work, after=_LAST_REWRITE, last=_LAST_NEST)
    (code, constants, failures), in_place = _generate(work, compiler)
    sources = {"axes": print_axes(work.graph), "bounds": BOUNDS.text(work), "loops": LOOPS.text(work)}
    data = tuple(constant.data for constant in constants)
    signature, schedule = signature_of(work.program), SCHEDULE.text(work)
    steps, lines = describe_steps(work.graph, work.plans, work.nests), work.program.lines
    messages, dtypes = tuple(each.message for each in failures), tuple(each.dtype for each in failures)
    return Artifact(signature, code, data, messages, schedule, origin, sources, in_place, steps, lines, dtypes)


def print_ir(work: Work) -> str:
    """For `work` that has been rewritten."""
    return IR.text(_down_the_ladder(work, lambda work: run_passes(work, after=_LAST_REWRITE, last="vectorise")))
