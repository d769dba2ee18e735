"""Apply a schedule to a graph: each stage gets its loops, its place, and the part of its tensor that it computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tilewright.codegen.gpu.constants import as_image, with_aligned_rows
from tilewright.codegen.lower.loops import Guard, Loop, Loops
from tilewright.codegen.lower.nest import Local
from tilewright.codegen.lower.packing import pack_by_loops, pack_with_padding, pad_reduction_tails, precompute
from tilewright.codegen.lower.regions import Use, infer_window
from tilewright.codegen.normalise.fusion import inline
from tilewright.codegen.normalise.rewrite import redirect, simplify_stage, substitute_axes, substitute_reduction
from tilewright.codegen.normalise.rewrite import with_reduction as replace_reduction
from tilewright.dsl.errors import ScheduleError, suggest
from tilewright.dsl.expr import Array, Axis, can_fail, reads
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import Index, Var, fresh_var
from tilewright.dsl.names import Names
from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.schedules import directives as d

# The directives for a stage that lowering derives, or that a schedule only places; told whether it runs inside another.
DefaultLoops = Callable[[Stage, bool], Sequence[d.Directive]]


@dataclass(eq=False)
class Plan:
    """A stage whose expressions are in terms of its loops."""

    stage: Stage
    loops: Loops
    place: Place | None = None
    storage: Local | None = None  # for a stage that has a place: it holds the array from `origin` on
    origin: tuple[Index, ...] = ()
    attached: list[Plan] = field(default_factory=list)  # computed inside these loops; consumers first
    prefetches: list[Prefetching] = field(default_factory=list)
    shares: list[tuple[Array, Loop, d.Share]] = field(default_factory=list)
    tensor_cores: d.TensorCores | None = None


@dataclass(frozen=True)
class Prefetching:
    array: Array
    at: Loop
    ahead: Loop
    distance: int


@dataclass(frozen=True)
class Place:
    host: Plan
    loop: Loop

    @property
    def around(self) -> list[Loop]:
        """Every loop that encloses this place, outermost first."""
        order = self.host.loops.order
        return (self.host.place.around if self.host.place else []) + order[: order.index(self.loop) + 1]


@contextmanager
def blame(stage: str, directive: d.Directive | None) -> Iterator[None]:
    """Say which stage and line a refusal is about."""
    try:
        yield
    except ScheduleError as error:
        if error.message.startswith("stage "):
            raise
        raise ScheduleError(f"stage {stage!r}: {error.message}", directive.where if directive else None) from None


def plan_graph(graph: Graph, directives: d.StageDirectives, target: Target, default: DefaultLoops) -> list[Plan]:
    """The stages that are computed whole, in the order in which they run."""
    planner = _Planner(graph, directives, target, default)
    for stage in reversed(graph.stages):
        planner.add(stage)
    known = [*planner.names, *graph.absorbed]
    for name in directives.keys() - set(known):
        where = next((directive.where for directive in directives[name]), None)
        raise ScheduleError(f"there is no stage {name!r}. {suggest(name, known)}", where)
    return planner.roots[::-1]


class _Planner:
    """Consumers are planned before their producers, whose regions follow from them."""

    def __init__(self, graph: Graph, directives: d.StageDirectives, target: Target, default: DefaultLoops) -> None:
        self.graph, self.directives, self.target, self.default = graph, directives, target, default
        self.roots: list[Plan] = []
        self.plans: dict[str, Plan] = {}
        self.readers: dict[Array, list[Plan]] = {}
        self.names = Names(stage.name for stage in graph.stages)
        self.inlined: dict[Array, Stage] = {}
        for stage in graph.stages:
            for directive in directives.get(stage.name, ()):
                if isinstance(directive, d.Inline) and directive.enabled:
                    with blame(stage.name, directive):
                        self._check_movable(stage, "inline")
                        if len(directives[stage.name]) > 1:
                            raise ScheduleError("an inlined stage has no loops, so it takes no other directive")
                        if can_fail(stage.body):
                            raise ScheduleError("cannot inline a stage that checks its data: some checks would be lost")
                    self.inlined[stage.array] = self._with_inlined(stage)

    def _check_movable(self, stage: Stage, action: str) -> None:
        if stage.array in self.graph.outputs:
            raise ScheduleError(f"cannot {action} a result of the op, which has to be stored whole")
        if stage.combine:
            raise ScheduleError(f"cannot {action} a scatter, whose targets are known only as it runs")

    def _with_inlined(self, stage: Stage) -> Stage:
        for array in stage.producers:
            if array in self.inlined:
                stage = inline(self.inlined[array], stage)
                if array in stage.producers:
                    with blame(array.name, self.directives[array.name][0]):
                        raise ScheduleError("cannot inline it, as it is read at loaded indices")
        return stage

    def add(self, stage: Stage, place: Place | None = None) -> None:
        if stage.array in self.inlined:
            return
        given = self.directives.get(stage.name)
        placing = next((each for each in given or () if isinstance(each, d.ComputeAt)), None)
        with blame(stage.name, placing):
            if placing and not place:
                self._check_movable(stage, "move")
                place = self._place(placing.place)
            plan = self._placed(stage, place) if place else Plan(stage, Loops.of(stage, self.graph.facts, {}))
        settled = d.ComputeAt | d.Inline | d.Innermost | d.SplitReduction
        shaping = [each for each in given or () if not isinstance(each, settled)]
        if not shaping and given != ():
            extents = [loop.extent for loop in plan.loops.order]
            axes = tuple(Axis(axis.var, extent) for axis, extent in zip(stage.axes, extents, strict=False))
            shaping = list(self.default(replace(stage, axes=axes), place is not None))
        for directive in shaping:
            with blame(stage.name, directive):
                self._shape(plan.loops, directive)
                if isinstance(directive, d.ReduceAcross):
                    plan.loops.reduce_across(directive.loop, place.around if place else None, self.target)
        with blame(stage.name, shaping[-1] if shaping else None):
            plan.loops.finish()
            self._check_nesting(plan)
        (place.host.attached if place else self.roots).append(plan)
        self.plans[stage.name] = plan
        self._express(plan, shaping)
        if stage.combine:
            self.roots.append(self._filling(stage))

    def _filling(self, scatter: Stage) -> Plan:
        """What gives a scatter's array its first value."""
        axes = tuple(Axis(fresh_var(f"i{dim}"), extent) for dim, extent in enumerate(scatter.array.shape))
        stage = Stage(scatter.array, axes, tuple(axis.var.index for axis in axes), scatter.init)
        loops = Loops.of(stage, self.graph.facts, {})
        for directive in self.default(stage, False):
            self._shape(loops, directive)
        loops.finish()
        return Plan(_in_loops(stage, loops), loops)

    def _shape(self, loops: Loops, directive: d.Directive) -> None:
        match directive:
            case d.Split():
                loops.split(directive)
            case d.Fuse():
                loops.fuse(directive)
            case d.Reorder():
                loops.reorder(directive)
            case d.Unroll(name):
                loops.mark(name, "unroll", self.target)
            case d.Vectorize(name):
                loops.mark(name, "vector", self.target)
            case d.Parallel(name):
                loops.mark(name, "parallel", self.target)
            case d.Bind(name, to):
                loops.mark(name, to, self.target)
            case d.Partition(name):
                loops.partition(name)
            case d.Accumulate(name):
                loops.accumulate(name)

    def _check_nesting(self, plan: Plan) -> None:
        kinds = {loop.kind for loop in plan.loops.order}
        around = {loop.kind for loop in plan.place.around} if plan.place else set()
        if plan.place and kinds & {"group", "item"} or "parallel" in kinds & around:
            raise ScheduleError("it is computed inside another stage's threads, so it cannot start threads of its own")

    def _place(self, text: str) -> Place:
        for name in sorted(self.plans, key=len, reverse=True):
            if text.startswith(f"{name}."):
                return _place_in(self.plans[name], text[len(name) + 1 :])
        places = [f"{name}.{loop.name}" for name, plan in self.plans.items() for loop in plan.loops.order]
        raise ScheduleError(f"cannot compute it at {text!r}, which is no loop of a consumer. {suggest(text, places)}")

    def _placed(self, stage: Stage, place: Place) -> Plan:
        around = place.around
        facts = self.graph.facts.over(loop.axis for loop in around)
        uses = [use for reader in self.readers.get(stage.array, []) for use in _uses(stage.array, reader, place)]
        window = infer_window(stage, uses, facts)
        loops = Loops.of(stage, facts, window.axes)
        loops.guards += [Guard(cond) for cond in window.guards(loops.values)]
        is_pack = isinstance(stage.array, Local)
        return Plan(stage, loops, place, Local(stage.name, window.shape, stage.array.dtype, is_pack), window.origin)

    def _express(self, plan: Plan, shaping: list[d.Directive]) -> None:
        """Rewrite the stage in terms of its loops, reading through its packs; then plan those."""
        name, loops = plan.stage.name, plan.loops
        sources = {array.name: array for array in [*self._with_inlined(plan.stage).producers, *plan.stage.producers]}
        packs = [each for each in shaping if isinstance(each, d.Pack)]
        copies = [copy for pack in packs if not pack.layout for copy in self._pack(plan, pack, sources)]
        plan.stage = pad_reduction_tails(_in_loops(plan.stage, loops), loops)
        copies += [copy for pack in packs if pack.layout for copy in self._pack(plan, pack, sources)]
        plan.stage = simplify_stage(self._with_inlined(plan.stage), loops.facts)
        for array in plan.stage.producers:
            self.readers.setdefault(array, []).append(plan)
        for each in shaping:
            with blame(name, each):
                if isinstance(each, d.Prefetch):
                    plan.prefetches.append(_prefetching(plan, each, {**sources, name: plan.stage.array}))
                self._cooperate(plan, each, sources)
        for copy, place in reversed(copies):
            self.add(copy, place)

    def _pack(self, plan: Plan, pack: d.Pack, sources: dict[str, Array]) -> list[tuple[Stage, Place | None]]:
        """Make the stage read through copies, which take the tensor's name in `sources`. Returns those left to plan."""
        stage, loops = plan.stage, plan.loops
        with blame(stage.name, pack):
            if pack.tensor not in sources:
                raise ScheduleError(f"it reads no tensor {pack.tensor!r}. {suggest(pack.tensor, sources)}")
            array = sources[pack.tensor]
            if array not in stage.producers:
                stage = simplify_stage(self._with_inlined(stage), loops.facts)
            place = _place_in(plan, pack.at) if pack.at else plan.place
            if pack.layout:
                fixed = loops.order[: loops.order.index(place.loop) + 1] if pack.at and place else []
                plan.stage, copies = pack_by_loops(stage, loops, array, pack, fixed, self.names.fresh)
            else:
                outer = plan.place.around if plan.place else []
                plan.stage, copies = pack_with_padding(stage, loops, array, pack, outer, self.names.fresh)
            left: list[tuple[Stage, Place | None]] = []
            for copy in map(self._with_inlined, copies):
                constant = precompute(copy)
                if constant and pack.layout and not isinstance(self.target, CpuTarget):
                    constant = with_aligned_rows(constant, copy, loops)
                if pack.image:
                    constant = as_image(constant, self.target)
                if constant:
                    plan.stage = redirect(plan.stage, {copy.array: constant})
                else:
                    left.append((copy, place))
                sources[pack.tensor] = constant or copy.array
        return left

    def _cooperate(self, plan: Plan, directive: d.Directive, sources: dict[str, Array]) -> None:
        if not isinstance(directive, d.Share | d.TensorCores):
            return
        if isinstance(self.target, CpuTarget) or plan.place:
            raise ScheduleError("only a stage that has OpenCL work-groups of its own can use local memory; try pack")
        loop = _place_in(plan, directive.at).loop
        if isinstance(directive, d.TensorCores):
            plan.tensor_cores = directive
            return
        if sources.get(directive.tensor) not in plan.stage.producers:
            raise ScheduleError(f"it reads no tensor {directive.tensor!r}. {suggest(directive.tensor, sources)}")
        if any(share.tensor == directive.tensor for _, _, share in plan.shares):
            raise ScheduleError(f"{directive.tensor} is already shared")
        launched = [each for each in plan.loops.order if each.kind in ("group", "item")]
        plan.shares.append((sources[directive.tensor], launched[-1] if loop in launched else loop, directive))


def _prefetching(plan: Plan, prefetch: d.Prefetch, arrays: dict[str, Array]) -> Prefetching:
    if prefetch.tensor not in arrays:
        raise ScheduleError(f"it touches no tensor {prefetch.tensor!r}. {suggest(prefetch.tensor, arrays)}")
    at, ahead = _place_in(plan, prefetch.at).loop, plan.loops.find(prefetch.ahead or prefetch.at)
    if plan.loops.order.index(ahead) > plan.loops.order.index(at):
        raise ScheduleError(f"`ahead` is {at.name!r} or a loop around it, and {ahead.name!r} lies inside")
    return Prefetching(arrays[prefetch.tensor], at, ahead, prefetch.distance)


def _place_in(host: Plan, name: str) -> Place:
    loop = host.loops.find(name)
    following = host.loops.order[host.loops.order.index(loop) + 1 :]
    if loop.kind == "vector":
        raise ScheduleError(f"nothing can be computed inside the vector loop {name!r}: pick a loop around it")
    if loop.kind in ("parallel", "group", "item") and following and following[0].kind == loop.kind:
        raise ScheduleError(f"{name!r} and {following[0].name!r} run in parallel as one: pick the innermost of them")
    return Place(host, loop)


def _in_loops(stage: Stage, loops: Loops) -> Stage:
    """The stage with its loops as its axes."""
    own = [loop.axis for loop in loops.order if not (loop.reduces and stage.reduction)]
    if stage.reduction:
        reducing = [loop.axis for loop in loops.order if loop.reduces]
        stage = replace_reduction(stage, substitute_reduction(stage.reduction, reducing, loops.values))
    return simplify_stage(substitute_axes(stage, own, loops.values), loops.facts)


def _uses(array: Array, reader: Plan, place: Place) -> list[Use]:
    """The reads of `array` by `reader`, each with the loops that run during one iteration of `place`."""
    around = (reader.place.around if reader.place else []) + reader.loops.order
    stage, host = reader.stage, place.host.loops.order
    outside = place.loop not in around
    if reader is place.host and stage.reduction and any(loop.reduces for loop in host[: host.index(place.loop) + 1]):
        outside |= any(read.array is array for read in reads(swap(stage.body, {stage.reduction: stage.reduction.init})))
    if outside:
        raise ScheduleError(
            f"cannot compute it inside {place.host.stage.name}.{place.loop.name}: {stage.name} also reads it "
            "outside that loop. Pick a loop around all of its reads."
        )
    inner: dict[Var, Index] = {loop.var: loop.extent for loop in around[around.index(place.loop) + 1 :]}
    inner |= dict(stage.nested_axes)
    return [Use(read, inner) for read in stage.reads if read.array is array]
