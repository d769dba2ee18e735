"""The part of a producer that one iteration of a consumer's loop needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.dsl.analysis import Analysis, Role
from tilewright.dsl.bounds import Span, largest_extent, span, union
from tilewright.dsl.conditions import NonNegative, all_of, conjuncts, non_negative, within
from tilewright.dsl.expr import Read, substitute_cond
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Cond, Index, Var, maximum
from tilewright.dsl.simplify import simplify_index
from tilewright.dsl.stages import Scan, Stage
from tilewright.schedules.plan.loops import Guard, Loop


class Use(NamedTuple):
    read: Read
    loops: Mapping[Var, Index]  # those that run while the part is kept, with their extents


class Fold(NamedTuple):
    """Along `dim`, a window slides: position `p` is stored at `p` modulo the window's extent."""

    dim: int
    new: int  # positions computed in each iteration
    lead: int  # iterations that fill the window beforehand


@dataclass(frozen=True)
class Window:
    """Storage of `shape` holds the array from `origin` on."""

    origin: tuple[Index, ...]
    shape: tuple[Index, ...]
    axes: dict[Var, tuple[Index, Index]]  # start and extent of the axes that do not run in full
    needed: Cond  # in terms of the stage's axes
    region: tuple[Span | None, ...]  # what is read of each dimension, where that is known
    fold: Fold | None = None

    def guards(self, values: Mapping[Var, Index]) -> tuple[Cond, ...]:
        return conjuncts(substitute_cond(self.needed, values))


def touched(uses: list[Use], dim: int, facts: Facts) -> Span | None:
    indices = [(use.read.indices[dim], use.loops) for use in uses]
    spans = [span(index, loops, facts) if isinstance(index, Index) else None for index, loops in indices]
    known = [each for each in spans if each]
    return union(known, facts) if known and len(known) == len(spans) else None


def follows_steps(scan: Scan, uses: list[Use], loop: Loop, guards: Sequence[Guard], facts: Facts) -> bool:
    """Whether the iterations of `loop` need the scan's steps in turn from the first, each for the same cells."""
    if scan.step not in scan.at or loop.kind not in ("serial", "unroll") or loop.role not in (Role.POINT, Role.STEP):
        return False
    along = scan.at.index(scan.step)
    regions = [touched(uses, dim, facts) for dim in range(len(scan.at))]
    steps = regions.pop(along)
    stride = steps.lo.stride(loop.var) if steps else None
    if not steps or not stride or steps.lo is not loop.var.index * stride or steps.hi is not steps.lo + (stride - 1):
        return False
    skips = any(loop.var in guard.cond.variables and not _ends(guard.cond, loop.var) for guard in guards)
    return not skips and all(loop.var not in end.variables for region in regions for end in region or ())


def _ends(cond: Cond, var: Var) -> bool:
    """Whether `cond`, once false, stays false as `var` grows."""
    return isinstance(cond, NonNegative) and (cond.index.stride(var) or 0) < 0


def _is_partial(stage: Stage, position: Index, resumes: bool) -> bool:
    """Whether the stage can compute a part of the dimension at `position`."""
    if not isinstance(stage, Scan):
        return bool(position.terms)
    roles = Analysis(stage).roles
    is_point = isinstance(position.atom, Var) and roles.get(position.atom) is Role.POINT
    return is_point or resumes and position is stage.step


def infer_window(stage: Stage, uses: list[Use], facts: Facts, resumes: bool = False) -> Window:
    origin, shape = [ZERO] * len(stage.at), list(stage.array.shape)
    axes: dict[Var, tuple[Index, Index]] = {}
    needed: list[Cond] = []
    regions = tuple(touched(uses, dim, facts) for dim in range(len(stage.at)))
    for dim, (position, region) in enumerate(zip(stage.at, regions, strict=True)):
        assert isinstance(position, Index)
        if region is None or not _is_partial(stage, position, resumes):
            continue
        major, period = max(position.terms, key=lambda term: term[1])  # phases are always computed together
        assert isinstance(major, Var)
        whole = dict(stage.axes)[major]
        lo, hi = (simplify_index(end // period, facts) for end in region)
        moves = not all(var.is_size for var in lo.variables | hi.variables)
        extent = largest_extent(Span(lo, hi), facts) if moves or not (lo.terms or hi.terms) else None
        is_step = isinstance(stage, Scan) and position is stage.step
        if extent is None or facts.non_negative(extent - whole) and not is_step:
            if not moves:
                continue
            lo, extent = simplify_index(maximum(lo, 0), facts), whole
        origin[dim], shape[dim] = lo * period, extent * period
        axes[major] = lo, extent
        needed += [within(major.index, whole), non_negative(hi - major.index)]
    return Window(tuple(origin), tuple(shape), axes, all_of(needed), regions)
