"""The sketch that fits every stage: each work-item computes a small block of points by itself, in registers.

Neighbouring items take neighbouring blocks along the result's dense axis. The block grows along the axes where that
saves the most loads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from tilewright.dsl.cached import cached_property
from tilewright.dsl.expr import OPEN, Read, reads
from tilewright.dsl.index import Index, Var, evaluate_index
from tilewright.dsl.stages import Scatter
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import operations, widest_itemsize
from tilewright.runtime.targets import ACCESS_BYTES
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.profile import WARP, Profile, names, padding
from tilewright.schedules.patterns import Dim, size_of
from tilewright.schedules.sketch import Choices, Sketch

_SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_MOST_POINTS = 128  # in a block; beyond that, accumulators spill
_MOST_STATEMENTS = 1500
_SECTOR_BYTES, _LINE_BYTES = 32, 128


def point_sketches(profile: Profile) -> list[Sketch]:
    if isinstance(profile.stage, Scatter) or len(profile.spatial) == len(profile.phases):
        return [single_points(profile)]
    whole: list[Dim] = []  # axes that a block holds whole, so that their conditions fold away
    for dim in reversed(profile.phases):
        if size_of([dim, *whole]) <= (16 if profile.target.is_gpu else 4):
            whole.insert(0, dim)
    *others, last = [dim for dim in profile.spatial if dim not in whole]
    if not profile.target.is_gpu:
        return [_Points(profile, whole).sketch("points")]
    if profile.factors and others and last.fixed and last.size <= 8 and size_of([last, *whole]) <= 32:
        whole.append(last)  # too few channels to spread over items
    found = [_Points(profile, whole).sketch("points")]
    # Left to neighbouring items, the innermost of those axes costs more arithmetic but gives denser stores.
    narrow = profile.spatial[-1].size * profile.stage.array.dtype.itemsize < 2 * _SECTOR_BYTES
    spread = [dim for dim in profile.spatial[-1 - narrow :] if dim in whole][-1:]
    if spread and (spread[0].size > 2 or spread[0] != profile.spatial[-1]):
        found.append(_Points(profile, [dim for dim in whole if dim not in spread]).sketch("dense_points"))
    return found


def group_sizes(profile: Profile) -> tuple[tuple[int, ...], int]:
    sizes = tuple(sorted({min(size, profile.target.max_group_size) for size in (32, 64, 128, 256)}))
    return sizes, min(128 if profile.target.is_gpu else 32, sizes[-1])


def single_points(profile: Profile) -> Sketch:
    """One point for each item. In a scatter, only points that cannot meet go to different work-items."""
    stage = profile.stage
    spread = [dim for dim in profile.spatial if dim.var in profile.analysis.independent]

    def directives(choices: Choices) -> d.StageDirectives:
        recipe = profile.recipe()
        if spread:
            group, item = recipe.split(recipe.fuse(names(spread)), int(choices["items"]), "guard", "group", "item")
            recipe.add(d.Bind(group, "group"), d.Bind(item, "item"))
        return {stage.name: recipe.finish()}

    sizes, usual = group_sizes(profile)
    return Sketch("points", {"items": sizes}, {"items": usual}, profile.seconds(4, size_of(spread)), directives)


class _Points:
    def __init__(self, profile: Profile, whole: list[Dim]) -> None:
        self.profile, self.stage, self.whole = profile, profile.stage, whole
        self.is_gpu = profile.target.is_gpu
        self.widest = ACCESS_BYTES // widest_itemsize(*self.stage.expressions)
        dims = [dim for dim in profile.spatial if dim not in whole]
        *self.others, self.last = dims if profile.factors or profile.phases else profile.merged(dims)
        self.dims = [*self.others, self.last]
        # Neighbouring items differ along these, so a block along one would scatter a warp's stores.
        self.in_warp = [self.last]
        while len(self.in_warp) < len(self.dims) and self._lanes() == 1 and size_of(self.in_warp) < WARP // 2:
            self.in_warp.insert(0, self.dims[-len(self.in_warp) - 1])
        # In a sum of products, windows go inside channels: neighbouring points then share their loads.
        self.terms = sorted(profile.reducing, key=lambda dim: bool(profile.factors) and dim in profile.taps)
        self._weight = max(operations(self.stage.expressions[0]) / 8, 1)

    def _lanes(self) -> int:
        """As many neighbours along the last axis as make one widest store."""
        step = self.profile.stride(self.profile.store, self.last) or 1
        fixed = math.prod(axis.extent.offset for axis in self.last.axes if not axis.extent.terms)
        return math.gcd(fixed, max(self.widest // step, 1), self.widest if self.is_gpu else 4)

    @cached_property
    def weights(self) -> list[Read]:
        """The constant factor of a sum of products, which gets packed in the order of its use."""
        found = [read for read in reads(*self.profile.factors or ()) if isinstance(read.array, Constant)]
        spanned = [dim for dim in self.dims if found and dim.var in found[0].variables]
        fixed = all(dim.fixed for dim in spanned + self.terms)
        alone = len(found) == 1 == sum(read.array is found[0].array for read in self.stage.reads)
        simple = alone and not self.stage.nested_axes and not any(var.is_size for var in found[0].variables)
        return found if simple and fixed and self.is_gpu and len(spanned) < len(self.dims) else []

    def _unrolled_terms(self, most: int) -> list[Dim]:
        taken: list[Dim] = []
        for dim in reversed(self.terms):
            if not dim.fixed or size_of([dim, *taken]) > most:
                break
            taken.insert(0, dim)
        return taken

    def _block(self, choices: Choices) -> dict[Var, int]:
        block = {dim.var: int(choices.get(f"block_{dim.var.name}", 1)) for dim in self.others}
        return block | {dim.var: dim.size for dim in self.whole} | {self.last.var: int(choices["lanes"])}

    def _loads(self, spans: Mapping[Var, int]) -> float:
        """What the distinct elements that a block reads cost, in instructions."""
        total = 0.0
        for array in self.stage.producers:
            own = [read for read in self.stage.reads if read.array is array]
            count = self._element_cost(own[0], spans)
            for indices in zip(*[read.indices for read in own], strict=True):
                values: set[object] = set()
                for index in indices:
                    variables = list(index.variables)
                    for point in itertools.product(*[range(spans.get(var, 1)) for var in variables]):
                        at = dict(zip(variables, point, strict=True))
                        values.add(evaluate_index(index, at) if isinstance(index, Index) else point)
                count *= len(values)
            total += count
        return total

    def _element_cost(self, read: Read, block: Mapping[Var, int]) -> float:
        """A warp's load takes a turn of the cache for each line that it touches."""
        if read in self.weights:
            return 4 if self.last.var in read.variables else 2
        offsets, size = [0], read.dtype.itemsize
        for dim in reversed(self.dims):
            step, count = self._strides[read, dim] * block[dim.var], math.ceil(dim.size / block[dim.var])
            offsets = [offset + n * step for n in range(min(count, WARP)) for offset in offsets]
            if len(offsets) >= WARP:
                break
        lines = len({offset * size // _LINE_BYTES for offset in offsets[:WARP]})
        return 5 * lines / (block[self.last.var] if self._strides[read, self.last] in (1, 2) else 1)

    @cached_property
    def _strides(self) -> dict[tuple[Read, Dim], int]:
        pairs = itertools.product(self.stage.reads, self.dims)
        return {pair: 1 if (step := self.profile.stride(*pair)) is None else abs(step) for pair in pairs}

    def _sector_visits(self, block: Mapping[Var, int]) -> float:
        """How many of a warp's stores touch each sector of the result."""
        size = own = self.stage.array.dtype.itemsize  # bytes that an item stores side by side
        for dim in reversed(self.profile.spatial):
            own *= block.get(dim.var, 1)
            if block.get(dim.var, 1) != dim.size:
                break
        visits = min(own, _SECTOR_BYTES) / math.gcd(own, ACCESS_BYTES)
        row = self.last.size * size
        interleaved = len(self.profile.spatial) > 1 and self.profile.spatial[-2] in self.whole
        return max(visits, 1 + _SECTOR_BYTES / row) if interleaved and row % _SECTOR_BYTES else visits

    def _cost(self, choices: Choices) -> float:
        profile, block = self.profile, self._block(choices)
        unrolled = self._unrolled_terms(int(choices["taps"]))
        points = math.prod(block.values())
        waste = math.prod(padding(dim.size, block[dim.var]) for dim in self.dims)
        loads = self._loads(block | {dim.var: dim.size for dim in unrolled}) / size_of(unrolled)
        addressing = sum(15 if dim.fixed else profile.costs.symbolic_axis for dim in self.dims) / size_of(self.terms)
        waiting = 1.4 if size_of(self.terms) > 32 * size_of(unrolled) else 1  # nothing loads ahead
        instructions = ((1 if profile.factors else 2) + (loads + addressing) / points) * waiting
        return profile.seconds(waste * instructions, size_of(profile.spatial) / points, self._sector_visits(block))

    def _points(self, choices: Choices) -> int:
        return math.prod(self._block(choices).values())

    def _fits(self, choices: Choices, share: float = 1) -> bool:
        statements = self._points(choices) * size_of(self._unrolled_terms(int(choices["taps"])))
        return self._points(choices) <= _MOST_POINTS and statements * self._weight <= _MOST_STATEMENTS * share

    def _default(self, space: Mapping[str, tuple[int, ...]], items: int) -> Choices:
        choices: dict[str, int] = dict.fromkeys(space, 1) | {"items": items, "lanes": self._lanes()}
        if not self.is_gpu:  # PoCL gains little from more, and takes long to compile it
            return choices
        window = size_of(self.profile.taps) if self.profile.factors and self.profile.taps else max(space["taps"])
        fitting = [taps for taps in space["taps"] if taps <= window and self._fits(choices | {"taps": taps}, 0.6)]
        choices["taps"] = max(fitting, default=1)
        if any(
            extent is OPEN for _, extent in self.stage.reduce_axes
        ):  # a block would run as long as its longest point
            return choices
        most_points = self.widest * (4 if self.terms else 1.5)
        if self.profile.factors:
            most_points = 64 if self.profile.target.nvidia_capability else 32
        while True:
            points, cost = self._points(choices), self._cost(choices)
            larger = [choices | {key: side} for key in space if key.startswith("block_") for side in space[key][:8]]
            larger = [each for each in larger if points < self._points(each) <= most_points and self._fits(each, 0.6)]
            gains = [math.log(cost / self._cost(each), self._points(each) / points) for each in larger]
            if max(gains, default=0) < 0.04:
                return choices
            choices = larger[gains.index(max(gains))]

    def sketch(self, name: str) -> Sketch:
        sizes, usual = group_sizes(self.profile)
        space = {"items": sizes, "lanes": tuple(n for n in (1, 2, 4, 8, 16) if n <= max(self.widest, 4))}
        space["taps"] = tuple(sorted({size_of(self._unrolled_terms(most)) for most in (1, 4, 9, 16, 25, 49, 81)}))
        for dim in [dim for dim in self.others if dim not in self.in_warp or self.profile.factors][-3:]:
            space[f"block_{dim.var.name}"] = tuple(side for side in _SIDES if side <= dim.size)
        default = self._default(space, usual)
        return Sketch(name, space, default, self._cost(default), self._directives, self._cost)

    def _directives(self, choices: Choices) -> d.StageDirectives | None:
        block = self._block(choices)
        smallest = choices["taps"] == 1 and self._points(choices) <= self.widest * size_of(self.whole)
        if not smallest and not self._fits(choices):
            return None
        recipe, items = self.profile.recipe(), int(choices["items"])
        weighted = {var for read in self.weights for var in read.variables}
        fused: list[str] = []
        groups: list[str] = []
        own_items: list[str] = []
        held = {dim.var: dim.var.name for dim in self.whole}
        for dim in self.dims:
            loop = recipe.fuse(dim.names)
            if block[dim.var] > 1:
                loop, held[dim.var] = recipe.split(loop, block[dim.var], "pad", "block", "point")
            if dim.var not in weighted:
                fused.append(loop)
            elif dim is self.last:  # a packed operand needs loops that move with its own axes alone
                blocks = math.ceil(dim.size / block[dim.var])
                across = math.ceil(blocks / math.ceil(blocks / min(items, 64)))
                loop, item = recipe.split(loop, across, "guard", "group", "item")
                groups, own_items, items = [*groups, loop], [item], max(items // across, 1)
            else:
                groups.append(loop)
        group, item = recipe.split(recipe.fuse(fused), items, "guard", "group", "item")
        registers = [held[dim.var] for dim in self.profile.spatial if dim.var in held]
        recipe.reorder([group, *groups, item, *own_items, *names(self.terms), *registers])
        recipe.bind([group, *groups], "group")
        recipe.bind([item, *own_items], "item")
        recipe.unroll([*names(self._unrolled_terms(int(choices["taps"]))), *registers])
        for read in self.weights:
            lanes = [held[self.last.var]] if own_items and self.last.var in held else []
            layout = [*groups, *names(self.terms), *[x for x in registers if x not in lanes], *own_items, *lanes]
            recipe.add(d.Pack(read.array.name, layout=tuple(layout)))
        return {self.stage.name: recipe.finish()}
