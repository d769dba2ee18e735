"""From a traced program to a kernel: find the schedule, consult the cache, and generate code if need be."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

import tilewright
from tilewright.dsl.errors import Error, suggest, user_line
from tilewright.dsl.fingerprint import contents
from tilewright.dsl.index import Var
from tilewright.dsl.stages import Graph, Precision, Stage
from tilewright.dsl.tensors import Program
from tilewright.runtime import cache as disk_cache
from tilewright.runtime.artifact import Artifact, CpuCode, signature_of
from tilewright.runtime.cuda.ptx import with_ptx
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.switches import watched_passes
from tilewright.runtime.targets import CpuTarget, CudaTarget, Target
from tilewright.schedules import lookup
from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.replay import first_that_fits
from tilewright.schedules.sketch import Sketch


def check_options(options: Mapping[str, Any] | None) -> None:
    if options:
        raise Error(f"unknown options {options!r}: this release has none", user_line())


def as_precision(given: str | None) -> Precision:
    known: tuple[Precision, ...] = get_args(Precision)
    if given is not None and given not in known:
        raise Error(f"unknown precision {given!r}. {suggest(given, known)}", user_line())
    return known[known.index(given or "exact")]


def as_typical(sizes: Sequence[Var], given: Mapping[str, int] | None) -> dict[str, int]:
    """Checked values for some of `sizes`."""
    names = [var.name for var in sizes]
    if not isinstance(given, Mapping | None):
        raise Error(f'sizes must map names to numbers, as in sizes={{"H": 224}}, not {given!r}', user_line())
    for name, value in (given or {}).items():
        if name not in names:
            raise Error(f"there is no size {name!r}. {suggest(str(name), names)}", user_line())
        if not isinstance(value, Integral) or value < 1:
            raise Error(f"the size {name} must be a positive whole number, not {value!r}", user_line())
    return {name: int(given[name]) for name in names if given and name in given}


def compile_traced(program: Program, target: Target, schedule: lookup.ScheduleArgument, precision: Precision) -> Kernel:
    return compile_found(program, target, lookup.find(program, target, precision, schedule), precision)


def compile_found(
    program: Program,
    target: Target,
    found: lookup.Found,
    precision: Precision,
    typical: Mapping[str, int] | None = None,
) -> Kernel:
    def build(directives: StageDirectives, origin: str) -> Kernel:
        return compile_program(program, target, directives, origin, precision, typical=typical)

    roots = functools.cache(lambda: tunable(program, target, precision, typical))
    if precision == "fast" and found.entry is None:
        # Where the licence goes unused, what was tuned without it beats the default.
        exact = lookup.find(program, target, "exact", None)
        if exact.entry and not any(sketches[0].is_approximate for _, sketches in roots()):
            found = exact
    return first_that_fits(found, build, program.name, roots)


def graph_of(program: Program, target: Target, directives: StageDirectives, precision: str = "exact") -> Graph:
    """The stages that `directives` speak of."""
    from tilewright.codegen.pipeline import Work, rewritten

    return rewritten(Work(program, target, directives, as_precision(precision))).graph


@functools.cache
def compiler_digest() -> str:
    """Of the compiler's own source and LLVM's version, so that no change to either can meet a stale kernel."""
    import llvmlite

    package = Path(__file__).parent
    sources = [*package.glob(Path(__file__).name)]
    for layer in ("dsl", "runtime", "schedules", "codegen"):
        sources += sorted(path for path in (package / layer).rglob("*") if path.suffix in (".py", ".ll"))
    # The release counts too, as an application that is frozen into one file has no source.
    digest = hashlib.sha256(f"{tilewright.__version__} {llvmlite.__version__}".encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def compile_program(
    program: Program,
    target: Target,
    directives: StageDirectives,
    origin: str,
    precision: str = "exact",
    cache: bool = True,
    typical: Mapping[str, int] | None = None,
) -> Kernel:
    signature, sizes = signature_of(program), dict(typical or {})
    graph = functools.cache(lambda: replace(graph_of(program, target, directives, precision), typical=sizes))
    cache = cache and not watched_passes()
    hardware = [sorted(value) if isinstance(value, frozenset) else value for value in vars(target).values()]
    settings = hardware, dict(directives), precision, sizes
    identity = repr((compiler_digest(), contents(program), settings)) if cache else ""

    def artifact(strided: bool) -> Artifact:
        key = hashlib.sha256(f"{identity} {strided}".encode()).hexdigest()
        found = disk_cache.fetch(key) if cache else None
        if found:
            return replace(found, signature=signature, schedule_origin=origin, lines=program.lines)
        from tilewright.codegen.pipeline import Work, build

        work = Work(program, target, directives, as_precision(precision), strided, graph())
        built = build(work, origin, compiler_digest() if cache else None)
        if isinstance(target, CudaTarget):
            built = with_ptx(built)
        if cache:
            disk_cache.store(key, built)
        return built

    def source(kind: str) -> str:
        from tilewright.codegen.pipeline import Work, print_ir

        return print_ir(Work(program, target, directives, as_precision(precision), graph=graph()))

    has_strides = isinstance(target, CpuTarget) and any(x.ndim > 1 for x in signature.inputs + signature.outputs)
    dense = artifact(False)

    def for_views() -> Artifact:
        if not isinstance(dense.code, CpuCode) or not dense.code.parts:
            return artifact(True)
        from tilewright.codegen.parts.linking import with_copied_views

        return with_copied_views(dense)

    return Kernel(dense, strided=for_views if has_strides else None, source=source)


def tunable(
    program: Program, target: Target, precision: str = "exact", typical: Mapping[str, int] | None = None
) -> list[tuple[Stage, list[Sketch]]]:
    """Each stage that is computed whole, with the ways to compute it; the default scheduler's pick comes first."""
    from tilewright.schedules.default import survey

    return survey(replace(graph_of(program, target, {}, precision), typical=dict(typical or {})), target, {})
