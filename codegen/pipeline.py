"""The passes from stages to a finished artifact, in order."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial

from tilewright.codegen.ir_printer import print_module
from tilewright.codegen.legalise import legalise
from tilewright.codegen.llvm.emit import emit_llvm
from tilewright.codegen.lower import Lowered, lower
from tilewright.codegen.lower.print_nest import print_axes
from tilewright.codegen.lower.split_reduction import split_reductions
from tilewright.codegen.opencl.emit import emit_opencl
from tilewright.dsl.limits import MAX_EXPRESSION_DEPTH
from tilewright.dsl.stages import Graph
from tilewright.runtime.artifact import Artifact, CpuCode, OpenClCode, Signature
from tilewright.runtime.llvm import compile_ir
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.schedules import default
from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.file import format_schedule


def allow_deep_expressions() -> None:
    """Some passes recurse on expressions, a few frames for each level."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 12 * MAX_EXPRESSION_DEPTH))


def _lower(
    graph: Graph, signature: Signature, target: Target, directives: StageDirectives, strided: bool
) -> tuple[Lowered, StageDirectives]:
    allow_deep_expressions()
    graph = replace(graph, dense=not strided)
    directives = default.complete(graph, target, directives)
    graph = split_reductions(graph, directives)
    return lower(graph, signature, directives, target, partial(default.plain_loops, graph, target), strided), directives


def build(
    graph: Graph, signature: Signature, target: Target, directives: StageDirectives, origin: str, strided: bool = False
) -> Artifact:
    """Stages that `directives` does not mention get the default schedule."""
    lowered, used = _lower(graph, signature, target, directives, strided)
    module = legalise(lowered.module, target)
    code: CpuCode | OpenClCode
    if isinstance(target, CpuTarget):
        text = emit_llvm(module, target)
        code = CpuCode(target, strided, compile_ir(text, target), module.shared_scratch, module.worker_scratch, text)
    else:
        code = emit_opencl(module, target)
    constants = tuple(constant.data for constant in lowered.constants)
    sources = {"axes": print_axes(graph), "loops": lowered.loops}
    return Artifact(
        signature, code, constants, lowered.failures, format_schedule(signature.name, used), origin, sources
    )


def print_ir(graph: Graph, signature: Signature, target: Target, directives: StageDirectives) -> str:
    return print_module(_lower(graph, signature, target, directives, False)[0].module)
