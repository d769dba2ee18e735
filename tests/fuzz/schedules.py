"""Random schedules. They are mostly legal; whichever directive the compiler refuses is dropped afterwards."""

import contextlib
import math
from dataclasses import dataclass

from tilewright.codegen.normalise import normalise
from tilewright.codegen.rewrite.layouts import dimension_names
from tilewright.compiler import graph_of, tunable
from tilewright.dsl.analysis import Analysis, Role
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import OPEN, reductions
from tilewright.dsl.stages import Scan, Scatter
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules import directives as d

MOST_UNROLLED, MOST_LANES, MOST_ITEMS = 8, 32, 32


@dataclass
class Loop:
    name: str
    extent: int | None
    reduces: bool
    kind: str = "serial"


def sketch_schedule(random, program, target):
    """What the tuner might try."""
    chosen = {}
    for stage, sketches in tunable(program, target)[::-1]:
        if stage.name in chosen:  # its consumer has taken it in
            continue
        sketch = random.choice(sketches)
        for _ in range(5):
            choices = {key: random.choice(values) for key, values in sketch.space.items()}
            # One producer that does not slide would stop all those before it.
            choices |= {
                key: "slide" for key, values in sketch.space.items() if "slide" in values and random.randrange(3)
            }
            found = sketch.directives(choices)
            if found is not None:
                chosen = {**found, **chosen}
                break
    return chosen


def product_schedule(random, program, target, precision):
    """Like `sketch_schedule`, but seldom a plain sketch, and with a few changes to choices that fit."""
    chosen = {}
    for stage, sketches in tunable(program, target, precision)[::-1]:
        if stage.name in chosen:  # its consumer has taken it in
            continue
        sketch = random.choices(
            sketches, [1 if "points" in each.name else 12 if "warp" in each.name else 4 for each in sketches]
        )[0]
        choices = dict(sketch.default)
        for key in random.choices(list(sketch.space), k=8) if sketch.space else ():
            changed = choices | {key: random.choice(sketch.space[key])}
            choices = changed if sketch.directives(changed) else choices
        chosen = {**(sketch.directives(choices) or {}), **chosen}
    return chosen


def directive_schedule(random, program, target):
    stages = normalise(program).stages
    kept = {stage.name: () for stage in stages if random.randrange(4)}
    for stage in [stage for stage in stages if stage.name in kept]:
        if stage.array not in program.outputs and stage.at and not isinstance(stage, Scan) and not random.randrange(8):
            kept[stage.name] += (d.Innermost(random.choice(dimension_names(stage))),)
        if len(reductions(*stage.expressions)) > 1:
            kept[stage.name] += tuple(random.sample([d.FuseReductions(), d.HoistReductions()], random.randrange(3)))
        if reductions(*stage.expressions) and random.randrange(2):
            kept[stage.name] += (d.NarrowWeights(),)
        if any(read.static is None and read.array is stage.array for each in stages for read in each.reads):
            kept[stage.name] += (d.InlineLookups(),) * random.randrange(2)
    for stage in graph_of(program, target, kept).stages:
        if stage.name in kept and Analysis(stage).factors and stage.reduction.dtype == "int32" and random.randrange(4):
            asked = {stage.name: (*kept[stage.name], d.DotProduct(random.choice(stage.reduce_axes).var.name))}
            with contextlib.suppress(ScheduleError):
                graph_of(program, target, kept | asked)
                kept |= asked
        if stage.name in kept and stage.reduction and random.randrange(2):
            kept[stage.name] += (d.SkipMasked(),)
    graph = graph_of(program, target, kept)
    chosen, places, around = {}, {}, {}
    for stage in reversed(graph.stages):
        hosts = [place for reader in graph.consumers[stage.array] for place in places.get(reader.name, [])]
        movable = not graph.is_result(stage) and not isinstance(stage, Scatter)
        style = random.randrange(12)
        if style == 0 and movable:
            chosen[stage.name], places[stage.name] = (d.Inline(),), hosts
        elif style != 1 or stage.name in kept:
            hosts += (
                [each.place for listed in chosen.values() for each in listed if isinstance(each, d.ComputeAt)]
                * 4
                * bool(hosts)
            )
            placed = [d.ComputeAt(random.choice(hosts))] if hosts and movable and style > 3 else []
            if placed and random.randrange(2):
                placed.append(d.StoreAt(around[placed[0].place]))
            shaper = Shaper(random, stage, isinstance(target, CpuTarget), bool(placed))
            if style not in (1, 4):
                shaper.shape()
                places[stage.name] = [f"{stage.name}.{name}" for name in shaper.places()] + hosts * bool(placed)
                own = [f"{stage.name}.{name}" for name in shaper.places()]
                around |= dict(zip(own, [stage.name, *own], strict=False))
            listed = (*shaper.directives, *placed, *kept.get(stage.name, ()))
            chosen[stage.name] = listed or (d.Inline(False),) * (style == 1)
    return kept | chosen


class Shaper:
    def __init__(self, random, stage, on_cpu, placed):
        self.random, self.stage, self.on_cpu, self.placed = random, stage, on_cpu, placed
        roles = Analysis(stage).roles
        axes = stage.axes + stage.reduce_axes
        self.loops = [
            Loop(var.name, None if extent is OPEN else extent.constant, roles[var] is Role.TERM) for var, extent in axes
        ]
        self.directives = []

    def shape(self):
        if isinstance(self.stage, Scan) and not self.placed and not self.random.randrange(8):
            self.directives.append(d.SplitReduction(str(self.stage.step), self.random.choice([2, 1, 3, 4, 7])))
            return
        if isinstance(self.stage, Scatter) and self.loops and not self.random.randrange(8):
            self.directives.append(d.SplitReduction(self.random.choice(self.loops).name, self.random.choice([2, 1, 7])))
            return
        if isinstance(self.stage, Scatter) and not self.on_cpu and self.random.randrange(2):
            self.directives.append(d.Atomic())
            self.loops = [Loop(loop.name, loop.extent, False) for loop in self.loops]
        if self.stage.reduction and not self.placed and not self.random.randrange(10):
            self.split_reduction()
        steps = [self.split, self.split, self.split, self.fuse, self.reorder, self.reorder]
        for _ in range(self.random.randint(0, 5)):
            if self.loops:
                self.random.choice(steps)()
        marks = [self.vectorize, self.vectorize, self.vectorize, self.unroll, self.unroll, self.parallel]
        marks += [self.partition, self.accumulate] + [self.bind, self.bind, self.reduce_across] * (not self.on_cpu)
        for _ in range(self.random.randint(0, 5)):
            self.random.choice(marks)()
        copies = [self.pack, self.pack, self.pack, self.prefetch] + [self.share] * 2 * (not self.on_cpu)
        for _ in range(self.random.choice([0, 0, 1, 1, 2]) if self.stage.producers and self.places() else 0):
            self.random.choice(copies)(self.random.choice(self.stage.producers).name)

    def places(self):
        return [loop.name for loop in self.loops if loop.kind != "vector"]

    def split_reduction(self):
        parts, axis = self.random.choice([2, 1, 3, 4, 7]), self.random.choice(self.stage.reduce_axes).var.name
        self.directives.append(d.SplitReduction(axis, parts))
        self.loops = [loop for loop in self.loops if not loop.reduces] + [Loop(f"{axis}_part", parts, True)]

    def split(self, loop=None, most=16):
        loop = loop or self.random.choice(self.loops)
        by = self.random.choice([n for n in (2, 1, 2, 3, 3, 4, 4, 5, 8, 8, 16) if n <= most])
        tails = ["guard", "peel", "pad"] + ["shift"] * 2 * (not loop.reduces and not isinstance(self.stage, Scatter))
        count = None if loop.extent is None else -(-loop.extent // by)
        halves = [Loop(f"{loop.name}o", count, loop.reduces), Loop(f"{loop.name}i", by, loop.reduces)]
        self.directives.append(d.Split(loop.name, by, (halves[0].name, halves[1].name), self.random.choice(tails)))
        at = self.loops.index(loop)
        self.loops[at : at + 1] = halves
        return halves[1]

    def fuse(self):
        reduces = self.random.choice(self.loops).reduces
        alike = [loop for loop in self.loops if loop.reduces == reduces]
        if len(alike) < 2:
            return
        parts = self.random.sample(alike, self.random.randint(2, min(len(alike), 3)))
        parts = sorted(parts, key=self.loops.index) if self.random.randrange(3) else parts
        sizes = [part.extent for part in parts]
        fused = Loop(f"f{len(self.directives)}", None if None in sizes else math.prod(sizes), reduces)
        self.directives.append(d.Fuse(tuple(part.name for part in parts), fused.name))
        self.loops = [fused if loop is parts[0] else loop for loop in self.loops if loop not in parts[1:]]

    def reorder(self):
        moved = self.random.sample(self.loops, self.random.randint(min(2, len(self.loops)), len(self.loops)))
        self.directives.append(d.Reorder(tuple(loop.name for loop in moved)))
        queue = iter(moved)
        self.loops = [next(queue) if loop in moved else loop for loop in self.loops]

    def mark(self, kind, directive, allowed=lambda loop: True, most=None):
        """Now and then on a loop that is not `allowed`: the compiler must then refuse, or still be right."""
        free = [x for x in self.loops if x.kind == "serial" and (allowed(x) or not self.random.randrange(12))]
        if not free:
            return
        loop = self.random.choice(free)
        if most:
            room = most // math.prod(max(x.extent, 1) for x in self.loops if x.kind == kind)
            loop = self.split(loop, max(room, 1)) if loop.extent is None or loop.extent > room else loop
        loop.kind = kind
        self.directives.append(directive(loop.name))

    def vectorize(self):
        self.mark(
            "vector", d.Vectorize, lambda loop: not (loop.reduces and isinstance(self.stage, Scatter)), MOST_LANES
        )

    def unroll(self):
        self.mark("unroll", d.Unroll, most=MOST_UNROLLED)

    def parallel(self):
        if self.on_cpu or not self.placed:
            first = [loop for loop in self.loops if loop.kind != "parallel"][:1]
            self.mark("parallel", d.Parallel, lambda loop: not loop.reduces and loop in first)

    def bind(self):
        to = self.random.choice(["group", "item", "item"])
        if not self.placed:
            self.mark(to, lambda name: d.Bind(name, to), lambda loop: not loop.reduces, MOST_ITEMS * (to == "item"))

    def reduce_across(self):
        self.mark("item", d.ReduceAcross, lambda loop: loop.reduces, MOST_ITEMS)

    def partition(self):
        self.mark("serial", d.Partition)

    def accumulate(self):
        if self.stage.reduction:
            self.mark("serial", d.Accumulate, lambda loop: loop.reduces)

    def layout(self, at):
        names = [loop.name for loop in self.loops]
        inner = names[names.index(at) + 1 :] if at else names
        return tuple(self.random.sample(inner, self.random.randint(0, min(len(inner), 2))))

    def pack(self, tensor):
        at = self.random.choice(["", self.random.choice(self.places())])
        layout = self.layout(at)
        last = 0 if not layout and len(self.directives) % 3 == 0 else -1
        whole = self.placed and bool(layout) and not at and len(self.directives) % 2 == 0
        self.directives.append(d.Pack(tensor, at, layout, whole=whole, last=last, narrow=len(self.directives) % 4 == 1))

    def prefetch(self, tensor):
        ahead, at = sorted(self.random.choices(self.places(), k=2), key=self.places().index)
        tensor = self.random.choice([tensor, tensor, self.stage.name])
        self.directives.append(d.Prefetch(tensor, at, self.random.choice([1, 2, 64]), ahead))

    def share(self, tensor):
        at = self.random.choice(self.places())
        pad, double = self.random.choice([0, 0, 1, 4]), self.random.choice([False, True])
        buffers = 1 + double * (len(self.directives) % 4)
        self.directives.append(d.Share(tensor, at, self.layout(at), pad, double, buffers))
