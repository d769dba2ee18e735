"""Apply directives to stages: each gets its loops, its place, and the part of its tensor that it computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.dsl.analysis import Role
from tilewright.dsl.conditions import TRUE, all_of
from tilewright.dsl.editing import AnyStage, inline, redirect, simplify_stage, substitute_axes, substitute_reduction
from tilewright.dsl.errors import ScheduleError, blame, suggest
from tilewright.dsl.expr import Array, Read, can_fail, reads
from tilewright.dsl.extents import longest_run
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Index, Var
from tilewright.dsl.names import Names
from tilewright.dsl.stages import Gather, Graph, Scan, Scatter, Stage
from tilewright.runtime.targets import Target
from tilewright.schedules import directives as d
from tilewright.schedules.plan.arrays import Local
from tilewright.schedules.plan.constants import as_image, with_aligned_rows
from tilewright.schedules.plan.loops import Guard, Loops
from tilewright.schedules.plan.packing import pack_by_loops, pack_with_padding, pad_reduction_tails, precompute
from tilewright.schedules.plan.plans import Place, Plan, Prefetching
from tilewright.schedules.plan.regions import Use, Window, follows_steps, infer_window
from tilewright.schedules.plan.sliding import Reading, early_counter, lead_of, retimed, slide, without_clamps


class Derived(NamedTuple):
    """A stage that planning another has added: a copy of an operand."""

    stage: Stage
    place: Place | None


class Planner:
    """Consumers are planned before their producers, whose regions follow from them."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.roots: list[Plan] = []  # the stages that are computed whole, last first
        self.plans: dict[str, Plan] = {}
        self.readers: dict[Array, list[Plan]] = {}
        self.names = Names(array.name for array in graph.stage_of)
        self.inlined: dict[Array, Gather] = {}
        self._inlined_at: dict[Array, str | None] = {}

    def inline(self, stage: Stage, directive: d.Inline) -> None:
        """Before any stage is opened, producers first."""
        self._check_movable(stage, "inline")
        if not isinstance(stage, Gather):
            raise ScheduleError("cannot inline a scan, whose elements follow from each other")
        if can_fail(*stage.expressions):
            raise ScheduleError("cannot inline a stage that checks its data: some checks would be lost")
        self.inlined.update(dict.fromkeys(stage.arrays, self._with_inlined(stage)))
        self._inlined_at.update(dict.fromkeys(stage.arrays, directive.where))

    def _check_movable(self, stage: Stage, action: str) -> None:
        if self.graph.is_result(stage):
            raise ScheduleError(f"cannot {action} a result of the op, which has to be stored whole")
        if isinstance(stage, Scatter):
            raise ScheduleError(f"cannot {action} a scatter, whose targets are known only as it runs")

    def _with_inlined(self, stage: AnyStage) -> AnyStage:
        for array in stage.producers:
            if array in self.inlined:
                stage = inline(self.inlined[array], stage)
                if array in stage.producers:
                    with blame(array.name, self._inlined_at[array]):
                        raise ScheduleError("cannot inline it, as it is read at loaded indices")
        return stage

    def open(
        self,
        stage: Stage,
        place: Place | None = None,
        placing: d.ComputeAt | None = None,
        storing: d.StoreAt | None = None,
    ) -> Plan:
        """The stage with one loop for each axis, over the region that is needed at its place."""
        with blame(stage.name, placing.where if placing else None):
            if placing and not place:
                self._check_movable(stage, "move")
                place = self._place(placing.place)
            if storing:
                with blame(stage.name, storing.where):
                    self._check_storage(storing, place if placing else None)
            return (
                self._placed(stage, place, bool(storing))
                if place
                else Plan(stage, Loops.of(stage, self.graph.facts, {}))
            )

    def shape(self, plan: Plan, directives: Sequence[d.Directive]) -> list[Derived]:
        """Finish an opened stage. Returns the copies that it now reads, which are to be planned next, last first."""
        name, place = plan.stage.name, plan.place
        for directive in directives:
            with blame(name, directive.where):
                plan.loops.apply(directive, self.target)
                if isinstance(directive, d.ReduceAcross):
                    plan.loops.reduce_across(directive.loop, place.around if place else None, self.target)
        with blame(name, directives[-1].where if directives else None):
            plan.loops.finish()
            self._check_nesting(plan)
        (place.host.attached if place else self.roots).append(plan)
        self.plans.setdefault(name, plan)  # a scatter's fill comes later, under the same name
        return self._express(plan, directives)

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

    def _check_storage(self, storing: d.StoreAt, place: Place | None) -> None:
        if self.target.can.work_groups:
            raise ScheduleError("store_at is for CPUs; on OpenCL use compute_at alone")
        if place is None:
            raise ScheduleError("store_at needs a compute_at, which names the loop to slide along")
        order, host = place.host.loops.order, place.host.stage.name
        *outside, loop = order[: order.index(place.loop) + 1]
        if loop.kind != "serial" or any(each.role is not Role.POINT for each in (*outside, loop)):
            raise ScheduleError(f"cannot slide along {loop.name!r}: pick a serial loop outside any reduction or scan")
        wanted = f"{host}.{outside[-1].name}" if outside else host
        if storing.place != wanted:
            raise ScheduleError(f"a window that slides along {loop.name!r} is stored just around it, at {wanted!r}")

    def _placed(self, stage: Stage, place: Place, slides: bool) -> Plan:
        readers = [(array, reader) for array in stage.arrays for reader in self.readers.get(array, [])]
        readings = [each for array, reader in readers for each in _readings(array, reader, place)]
        outside = self.graph.facts.over(loop.axis for loop in place.around[:-1])
        window, resumes = None, False
        if slides and readings and isinstance(stage, Gather) and not isinstance(stage.array, Local):
            early, window = slide(stage, readings, place.loop, outside) or (None, None)
            place = replace(place, early=early)
        if not place.early and (leads := [lead_of(x.counter, place.loop) for x in readings if x.counter != place.loop]):
            place = replace(place, early=early_counter(place.loop, max(leads)))
        facts = self.graph.facts.over(loop.axis for loop in place.around)
        if window is None:
            covering = readings if isinstance(stage.array, Local) else without_clamps(readings, place.loop)
            uses = [retimed(each, place.counter) for each in covering]
            resumes = isinstance(stage, Scan) and follows_steps(stage, uses, place.loop, place.host.loops.guards, facts)
            window = infer_window(stage, uses, facts, resumes)
        storage = {x: Local(x.name, window.shape, x.dtype, isinstance(x, Local)) for x in stage.arrays}
        plan = Plan(stage, _loops_over(stage, window, facts), place, window, storage, resumes)
        if isinstance(stage, Gather) and not self.target.can.work_groups:
            loops = _loops_over(stage, window, facts)
            plan.outline = Plan(simplify_stage(self._with_inlined(_in_loops(stage, loops)), facts), loops, place)
        return plan

    def _express(self, plan: Plan, shaping: Sequence[d.Directive]) -> list[Derived]:
        """Rewrite the stage in terms of its loops, reading through its packs."""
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
            with blame(name, each.where):
                if isinstance(each, d.Prefetch):
                    plan.prefetches.append(_prefetching(plan, each, {**sources, name: plan.stage.array}))
                self._cooperate(plan, each, sources)
        return copies

    def _pack(self, plan: Plan, pack: d.Pack, sources: dict[str, Array]) -> list[Derived]:
        """Make the stage read through copies, which take the tensor's name in `sources`. Returns those left to plan."""
        stage, loops = plan.stage, plan.loops
        with blame(stage.name, pack.where):
            if pack.tensor not in sources:
                raise ScheduleError(f"it reads no tensor {pack.tensor!r}. {suggest(pack.tensor, sources)}")
            array = sources[pack.tensor]
            if array not in stage.producers:
                stage = simplify_stage(self._with_inlined(stage), loops.facts)
            place = _place_in(plan, pack.at) if pack.at else None if pack.whole else plan.place
            if pack.whole and (pack.at or not pack.layout):
                raise ScheduleError("a `whole` copy needs a `layout`, and takes no `at`: it is made before all loops")
            if pack.layout:
                fixed = loops.order[: loops.order.index(place.loop) + 1] if pack.at and place else []
                around = plan.place.around if plan.place and pack.whole else []
                unpacks = stage.name in self.graph.rewrites.narrow_weights
                plan.stage, copies = pack_by_loops(stage, loops, array, pack, fixed, around, self.names.fresh, unpacks)
            else:
                outer = plan.place.around if plan.place else []
                plan.stage, copies = pack_with_padding(stage, loops, array, pack, outer, self.names.fresh)
            left: list[Derived] = []
            for copy in map(self._with_inlined, copies):
                constant = precompute(copy)
                if constant and pack.layout and self.target.can.work_groups:
                    constant = with_aligned_rows(constant, copy, loops)
                if pack.image:
                    constant = as_image(constant, self.target)
                if constant:
                    plan.stage = redirect(plan.stage, {copy.array: constant})
                else:
                    left.append(Derived(copy, place))
                sources[pack.tensor] = constant or copy.array
        return left

    def _cooperate(self, plan: Plan, directive: d.Directive, sources: dict[str, Array]) -> None:
        if not isinstance(directive, d.Share | d.TensorCores | d.TileChain):
            return
        if isinstance(plan.stage, Scan):
            raise ScheduleError("a scan cannot share its operands or use tensor cores; try pack")
        if not self.target.can.work_groups or plan.place:
            raise ScheduleError("only a stage that has OpenCL work-groups of its own can use local memory; try pack")
        loop = _place_in(plan, directive.at).loop
        if isinstance(directive, d.TensorCores):
            plan.tensor_cores = directive
            return
        if isinstance(directive, d.TileChain):
            plan.chain = directive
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
    spread = plan.loops.find(prefetch.spread) if prefetch.spread else None
    if spread and plan.loops.order.index(spread) >= plan.loops.order.index(at):
        raise ScheduleError(f"`spread` is a loop around {at.name!r}, and {spread.name!r} is not")
    return Prefetching(arrays[prefetch.tensor], at, ahead, prefetch.distance, spread)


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
        stage = replace(stage, reduction=substitute_reduction(stage.reduction, reducing, loops.values))
    return simplify_stage(substitute_axes(stage, own, loops.values), loops.facts)


def _loops_over(stage: Stage, window: Window, facts: Facts) -> Loops:
    loops = Loops.of(stage, facts, window.axes)
    loops.guards += [Guard(cond) for cond in window.guards(loops.values)]
    return loops


def _readings(array: Array, reader: Plan, place: Place) -> list[Reading]:
    """The reads of `array` by `reader`, each with the loops that run during one iteration of `place`."""
    if reader.outline and reader is not place.host and not isinstance(array, Local):
        reader = reader.outline if array in reader.outline.stage.producers else reader
    enclosing = (reader.place.enclosing if reader.place else []) + reader.loops.order
    stage, host = reader.stage, place.host.loops.order
    outside = place.loop not in enclosing
    in_reduction = any(loop.reduces for loop in host[: host.index(place.loop) + 1])
    if reader is place.host and stage.reduction and in_reduction:
        outside |= any(
            read.array is array for read in reads(*stage.epilogue, *stage.reduction.init, *stage.reduction.parameters)
        )
    if reader is place.host and isinstance(stage, Scan):  # its states are set before its steps, and their guards
        outside |= any(read.array is array for state in stage.states for read in reads(state.start))
        outside |= any(read.array is array for x in stage.states for read in reads(x.next)) and in_reduction
    if reader is place.host and in_reduction:  # where a loop ends is found before the reduction starts
        where = stage.where if isinstance(stage, Scatter) else stage.reduction.where if stage.reduction else TRUE
        ends = [longest_run(loop.var, where, ())[0] for loop in host if loop.open]
        outside |= any(read.array is array for read in reads(*ends))
    if outside:
        raise ScheduleError(
            f"cannot compute it inside {place.host.stage.name}.{place.loop.name}: {stage.name} also reads it "
            "outside that loop. Pick a loop around all of its reads."
        )
    counter, *loops = reader.counters[enclosing.index(place.loop) :]
    inner: dict[Var, Index] = {loop.var: loop.extent for loop in loops} | dict(stage.nested_axes)
    stored = all_of(guard.cond for guard in reader.loops.guards if not guard.of_terms)

    def facts(read: Read) -> Facts:
        nested = [axis for axis in stage.nested_axes if axis.var in read.variables]
        return reader.loops.facts_for(read).over(nested).assume(stored)

    return [Reading(Use(read, inner), counter, facts(read)) for read in stage.reads if read.array is array]
