"""The sketch that fits every stage: each work-item computes a small block of points by itself, in registers.

Neighbouring items take neighbouring blocks along the result's dense axis. The block grows along the axes where that
saves the most loads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import cached_property

from tilewright.dsl.expr import Axis, Read, reads
from tilewright.dsl.index import Index, Var, evaluate_index, product
from tilewright.dsl.stages import disjoint_axes
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import operations, widest_itemsize
from tilewright.schedules import directives as d
from tilewright.schedules.gpu_analysis import ACCESS_BYTES, WARP, Pen, Profile, names, padding
from tilewright.schedules.sketch import Choices, Sketch

_SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_MOST_POINTS = 128  # in a block; beyond that, accumulators spill
_MOST_STATEMENTS = 1500


def point_sketch(profile: Profile) -> Sketch:
    spreads = not profile.stage.combine and len(profile.axes) > len(profile.phases)
    return _Points(profile).sketch() if spreads else _single_points(profile)


def _group_sizes(profile: Profile) -> tuple[tuple[int, ...], int]:
    sizes = tuple(sorted({min(size, profile.target.max_group_size) for size in (32, 64, 128, 256)}))
    return sizes, min(128 if profile.target.is_gpu else 32, sizes[-1])


def _single_points(profile: Profile) -> Sketch:
    """One point for each item. In a scatter, only points that cannot meet go to different work-items."""
    stage = profile.stage
    spread = [axis for axis in profile.axes if axis.var in disjoint_axes(stage)]

    def directives(choices: Choices) -> d.StageDirectives:
        pen = Pen(stage)
        if spread:
            group, item = pen.split(pen.fuse(names(spread), "point"), int(choices["items"]), "group", "item")
            pen.add(d.Bind(group, "group"), d.Bind(item, "item"))
        return {stage.name: tuple(pen.directives)}

    sizes, usual = _group_sizes(profile)
    return Sketch("points", {"items": sizes}, {"items": usual}, profile.seconds(4, profile.size(*spread)), directives)


class _Points:
    def __init__(self, profile: Profile) -> None:
        self.profile, self.stage = profile, profile.stage
        self.is_gpu = profile.target.is_gpu
        self.phases: list[Axis] = []  # those that a block holds whole, so that their conditions fold away
        for axis in reversed(profile.phases):
            if profile.size(axis, *self.phases) <= (16 if self.is_gpu else 4):
                self.phases.insert(0, axis)
        self.axes = [axis for axis in profile.axes if axis not in self.phases]
        last = self.axes[-1]
        if self.is_gpu and profile.factors and len(self.axes) > 1 and not last.extent.terms:
            if last.extent.offset <= 8 and profile.size(last, *self.phases) <= 32:  # too few channels to spread
                self.phases.append(self.axes.pop())
        self.widest = ACCESS_BYTES // widest_itemsize(self.stage.body)
        self.run = self._dense_run()
        self.others = self.axes[: -len(self.run)]

    def _dense_run(self) -> list[Axis]:
        """The last axis or, if that is too short for whole wide stores, as many as make it long enough."""
        size = self.profile.size
        if self.phases or self.profile.factors or size(self.axes[-1]) >= WARP or not self.is_gpu:
            return self.axes[-1:]
        runs = [self.axes[-count:] for count in range(1, len(self.axes) + 1)]
        runs = [run for run in runs if not any(axis.extent.terms for axis in run)]
        whole = [run for run in runs if size(*run) % self.widest == 0]
        return next(iter(whole + [run for run in runs if size(*run) >= WARP]), self.axes[-1:])

    @cached_property
    def weights(self) -> list[Read]:
        """The constant factor of a sum of products, which gets packed in the order of its use."""
        found = [read for read in reads(*self.profile.factors) if isinstance(read.array, Constant)]
        spanned = [axis for axis in self.axes if found and axis.var in found[0].variables]
        fixed = not product(axis.extent for axis in spanned + self.profile.taps).terms
        alone = len(found) == 1 == sum(read.array is found[0].array for read in self.stage.reads)
        simple = alone and found[0].static is not None and not self.stage.nested_axes
        return found if simple and fixed and self.is_gpu and len(spanned) < len(self.axes) else []

    def _unrolled_taps(self, most: int) -> list[Axis]:
        """The innermost of the reduction's axes in the order in which they will run."""
        taken: list[Axis] = []
        for axis in reversed(self._tap_order):
            if axis.extent.terms or self.profile.size(axis, *taken) > most:
                break
            taken.insert(0, axis)
        return taken

    @cached_property
    def _tap_order(self) -> list[Axis]:
        """In a sum of products, windows go inside channels: neighbouring points share their loads."""
        spatial = {axis.var for axis in self.stage.axes}
        indices = [index for read in self.stage.reads for index in read.indices]
        sliding = {var for index in indices if index.variables & spatial for var in index.variables}
        return sorted(self.profile.taps, key=lambda axis: bool(self.profile.factors) and axis.var in sliding)

    def _block(self, choices: Choices) -> dict[Var, int]:
        block = {axis.var: int(choices.get(f"block_{axis.var.name}", 1)) for axis in self.others}
        block |= {axis.var: axis.extent.offset for axis in self.phases}
        return block | {self.run[-1].var: int(choices["lanes"])}

    def _loads(self, spans: Mapping[Var, int]) -> float:
        """Instructions' worth of distinct elements that a block reads; those that a warp shares come cheaper."""
        total = 0.0
        for array in self.stage.producers:
            own = [read for read in self.stage.reads if read.array is array]
            count = 1.0 if any(self.run[-1].var in read.variables for read in own) else 0.4
            for indices in zip(*[read.indices for read in own], strict=True):
                values: set[object] = set()
                for index in indices:
                    variables = list(index.variables)
                    for point in itertools.product(*[range(spans.get(var, 1)) for var in variables]):
                        at = dict(zip(variables, point, strict=True))
                        values.add(evaluate_index(index, at) if isinstance(index, Index) else point)
                count *= len(values)
            total += 4 * count
        return total

    def _cost(self, choices: Choices) -> float:
        profile, block = self.profile, self._block(choices)
        taps = self._unrolled_taps(int(choices["taps"]))
        points = math.prod(block.values())
        waste = math.prod(padding(profile.size(axis), block[axis.var]) for axis in self.others)
        loads = self._loads(block | {axis.var: axis.extent.offset for axis in taps}) / profile.size(*taps)
        addressing = 12 * len(self.axes) / profile.size(*profile.taps)
        dividing = 16 * (len(self.run) - 1) * block[self.run[-1].var] / points / profile.size(*profile.taps)
        arithmetic = (1 if profile.factors else 2) + dividing
        return profile.seconds(
            waste * (arithmetic + (loads + addressing) / points), profile.size(*profile.axes) / points
        )

    def _default(self, space: Mapping[str, tuple[int, ...]], items: int) -> Choices:
        profile = self.profile
        dense = profile.stride(profile.written, self.run[-1].var)
        whole = math.prod(axis.extent.offset for axis in self.run) if not self.run[0].extent.terms else 1
        lanes = math.gcd(whole, max(self.widest // max(dense, 1), 1), self.widest if self.is_gpu else 4)
        choices: dict[str, int] = dict.fromkeys(space, 1) | {"items": items, "lanes": lanes}
        if not self.is_gpu:  # PoCL gains little from more, and takes long to compile it
            return choices
        choices["taps"] = max(taps for taps in space["taps"] if taps == 1 or self._fits(choices | {"taps": taps}, 0.5))
        most_points = 64 if profile.factors else 4 * self.widest
        while True:
            larger = [choices | {key: side} for key in space if key.startswith("block_") for side in space[key]]
            points = math.prod(self._block(choices).values())
            larger = [each for each in larger if points < math.prod(self._block(each).values()) <= most_points]
            gains = [
                (math.log(self._cost(choices) / self._cost(each)) / math.log(size / points), number)
                for number, each in enumerate(larger)
                for size in [math.prod(self._block(each).values())]
                if self._fits(each, 0.5)
            ]
            if not gains or max(gains)[0] < 0.03:
                return choices
            choices = larger[max(gains)[1]]

    def _fits(self, choices: Choices, share: float = 1) -> bool:
        points = math.prod(self._block(choices).values())
        statements = points * self.profile.size(*self._unrolled_taps(int(choices["taps"])))
        weight = max(operations(self.stage.reduction or self.stage.body) / 8, 1)
        return points == 1 == statements or points <= _MOST_POINTS and statements * weight <= _MOST_STATEMENTS * share

    def sketch(self) -> Sketch:
        profile = self.profile
        sizes, usual = _group_sizes(profile)
        space = {"items": sizes, "lanes": tuple(n for n in (1, 2, 4, 8, 16) if n <= max(2 * self.widest, 4))}
        space["taps"] = tuple(
            sorted({1} | {profile.size(*self._unrolled_taps(most)) for most in (4, 9, 16, 25, 49, 81)})
        )
        for axis in self.others[-3:]:
            space[f"block_{axis.var.name}"] = tuple(side for side in _SIDES if side <= profile.size(axis))
        default = self._default(space, usual)
        return Sketch("points", space, default, self._cost(default), self._directives)

    def _directives(self, choices: Choices) -> d.StageDirectives | None:
        block = self._block(choices)
        if not self._fits(choices) and math.prod(block.values()) > self.widest * self.profile.size(*self.phases):
            return None
        pen, items = Pen(self.stage), int(choices["items"])
        weighted = {var for read in self.weights for var in read.variables}
        fused, groups, own_items, unrolled = [], [], [], []
        for axis in [*self.others, self.run[-1]]:
            name = loop = pen.fuse(names(self.run), "run") if axis is self.run[-1] else axis.var.name
            if block[axis.var] > 1:
                loop, inner = pen.split(name, block[axis.var], f"{name}_block", f"{name}_point", "pad")
                unrolled.append(inner)
            if axis.var not in weighted:
                fused.append(loop)
            elif axis is self.run[-1]:  # a packed operand needs loops that move with its own axes alone
                blocks = math.ceil(self.profile.size(axis) / block[axis.var])
                across = math.ceil(blocks / math.ceil(blocks / min(items, 64)))
                loop, item = pen.split(loop, across, f"{name}_group", f"{name}_item")
                groups, own_items, items = [*groups, loop], [item], max(items // across, 1)
            else:
                groups.append(loop)
        group, item = pen.split(pen.fuse(fused, "block"), items, "group", "item")
        taps = self._unrolled_taps(int(choices["taps"]))
        inner_loops = [*names(self._tap_order), *self._in_store_order(unrolled, block)]
        pen.reorder([group, *groups, item, *own_items, *inner_loops])
        pen.bind([group, *groups], "group")
        pen.bind([item, *own_items], "item")
        pen.unroll([*names(taps), *inner_loops[len(self._tap_order) :]])
        for read in self.weights:
            lanes = unrolled[-1:] if own_items and block[self.run[-1].var] > 1 else []
            layout = [*groups, *[loop for loop in inner_loops if loop not in lanes], *own_items, *lanes]
            pen.add(d.Pack(read.array.name, layout=tuple(layout)))
        return {self.stage.name: tuple(pen.directives)}

    def _in_store_order(self, unrolled: list[str], block: Mapping[Var, int]) -> list[str]:
        split = [axis for axis in [*self.others, self.run[-1]] if block[axis.var] > 1]
        loops = dict(zip(split, unrolled, strict=True)) | {axis: axis.var.name for axis in self.phases}
        return [loops[axis] for axis in self.profile.axes if axis in loops]
