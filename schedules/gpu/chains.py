"""The sketch for a chain, such as attention: a group keeps some rows with all their columns, and walks the keys."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from tilewright.dsl.chains import Chain, chain_in
from tilewright.dsl.dtypes import FLOAT32
from tilewright.dsl.expr import reads
from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.capabilities import WGMMA
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.profile import Profile, names, padding
from tilewright.schedules.gpu.tiles import digits
from tilewright.schedules.patterns import Dim, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_MOST_COLUMNS, _FEWEST_ROWS, _FEWEST_KEYS = 256, 16, 16
_FEW_KEYS = 512  # that a few groups walk as soon as several kernels would start
_FEW_TURNS = 32  # groups for each compute unit
_LONG = 1024  # the guess for a symbolic number of rows or keys


class _Shape(NamedTuple):
    chain: Chain
    batch: list[Dim]
    rows: Dim
    keys: Dim
    columns: list[Dim]

    @property
    def features(self) -> int:
        return self.chain.inner.axes[0].extent.offset


def _shape(profile: Profile) -> _Shape | None:
    reduction = profile.stage.reduction
    if reduction is None or (chain := chain_in(reduction)) is None or len(reduction.axes) != 1 or not profile.reducing:
        return None
    weighing = frozenset().union(*[each.variables for each in (chain.weight, *chain.others, reduction.where)])
    columns = [dim for dim in profile.spatial if dim.var in chain.value.variables - weighing]
    rows = [
        dim for dim in profile.spatial if dim.var in chain.query.variables - chain.key.variables - chain.value.variables
    ]
    if not rows or not columns or not all(dim.fixed for dim in columns) or size_of(columns) > _MOST_COLUMNS:
        return None
    if any(extent.constant == 0 for _, extent in profile.stage.axes):
        return None

    def guessed(dim: Dim) -> Dim:
        is_known = all(var.name in profile.graph.typical for var in dim.axes[0].extent.variables)
        return dim if is_known else Dim(dim.axes, _LONG)

    longest = max(reversed(rows), key=lambda dim: guessed(dim).size)
    batch = [dim for dim in profile.spatial if dim not in [longest, *columns]]
    return _Shape(chain, batch, guessed(longest), guessed(profile.reducing[0]), columns)


def is_worth_fusing(stage: Stage, graph: Graph, target: OpenClTarget) -> bool:
    """`stage` is what the fusing would give."""
    profile = Profile(stage, graph, target)
    shape = _shape(profile)
    if shape is None or shape.rows.size < _FEWEST_ROWS or shape.keys.size < _FEWEST_KEYS or not chain_sketches(profile):
        return False
    fills = 4 * size_of([*shape.batch, shape.rows]) >= WGMMA.rows * target.compute_units or shape.keys.size <= _FEW_KEYS
    # With no softmax in between, all that is saved is storing the scores.
    return fills and bool(shape.chain.rounding or shape.keys.size >= 8 * max(shape.features, size_of(shape.columns)))


def chain_sketches(profile: Profile) -> list[Sketch]:
    if (shape := _shape(profile)) is None:
        return []
    may_round = shape.chain.operand_dtype != FLOAT32 or profile.graph.precision == "tf32"
    plain = _Plain(profile, shape).sketch()
    on_unit = _OnGroupUnit(profile, shape).sketch() if profile.target.can.group_unit and may_round else None
    if plain and on_unit:  # the plain estimate is too low for the few small groups with which it could win
        plain = replace(plain, cost=max(plain.cost, 1.1 * on_unit.cost))
    return [sketch for sketch in (on_unit, plain) if sketch]


class _Plain:
    """`across` items share `item_rows` rows. They divide the `keys` of a step, and then the columns."""

    name = "chain"

    def __init__(self, profile: Profile, shape: _Shape) -> None:
        self.profile, self.shape, self.target = profile, shape, profile.target
        self._is_causal = profile.guards_together(shape.rows, shape.keys)

    def _space(self) -> dict[str, tuple[int, ...]]:
        rows = tuple(n for n in (8, 16, 32, 64, 128, 256) if n < 2 * max(self.shape.rows.size, 8))
        keys = tuple(n for n in (8, 16, 32, 64, 128) if n < 2 * max(self.shape.keys.size, 8))
        return {
            "rows": rows,
            "keys": keys,
            "item_rows": (1, 2, 4, 8),
            "across": (4, 8, 16, 32),
            "buffers": (1, 2),
        }

    def _own(self, choices: Choices) -> tuple[int, int, int]:
        """The rows, keys and columns of an item."""
        across, columns = int(choices["across"]), size_of(self.shape.columns)
        each = math.ceil(columns / across)
        return int(choices["item_rows"]), int(choices["keys"]) // across, each + -each % 4 if each > 2 else each

    def _items(self, choices: Choices) -> int:
        return int(choices["rows"]) // int(choices["item_rows"]) * int(choices["across"])

    def _local_bytes(self, choices: Choices) -> int:
        rows, keys, features = (
            int(choices["rows"]),
            int(choices["keys"]),
            self.shape.features + -self.shape.features % 4,
        )
        columns = self._own(choices)[2] * int(choices["across"]) + 8
        partials = (
            0 if self.target.can.warp_size else rows * int(choices["across"]) * (2 + len(self.shape.chain.others))
        )
        steps = int(choices["buffers"]) * (features * (keys + 8) + keys * columns)
        return 4 * ((features + keys) * (rows + 8) + steps + partials)

    def _registers(self, choices: Choices) -> float:
        rows, keys, columns = self._own(choices)
        return rows * (columns + max(keys, columns) + 8) + 40

    def _fits(self, choices: Choices) -> bool:
        can, items = self.target.can, self._items(choices)
        copied = max(int(choices["rows"]), int(choices["keys"])) * max(self.shape.features, size_of(self.shape.columns))
        return (
            min(self._own(choices)) > 0
            and copied / 128 <= items <= min(can.max_group_size, 512)
            and self._local_bytes(choices) <= can.local_bytes - 64
            and self._registers(choices) <= min(255, self.target.costs.registers / items)
        )

    def _is_usual(self, choices: Choices) -> bool:
        """Phones have fewer registers than NVIDIA's GPUs, and PoCL takes long to compile a large tile."""
        rows, keys, columns = self._own(choices)
        most = 128 if self.target.nvidia_capability else 32 if self.target.is_gpu else 16
        return rows * max(keys, columns) <= most and (self.target.is_gpu or choices["buffers"] == 1)

    def _step_cycles(self, choices: Choices) -> float:
        """Of a compute unit, for one step of one group."""
        (rows, keys, columns), costs = self._own(choices), self.target.costs
        first = keys * self.shape.features * (1 + 1 / rows + 1 / keys)
        second = int(choices["keys"]) * columns * (1 + 1 / rows + 1 / columns)
        own = rows * (first + second + costs.score_operations * keys + 2 * columns + 20) + 2 * costs.barrier
        items = self._items(choices)
        return own * items * padding(items, 32) * costs.cycles_per_second / costs.operations_per_second

    def _alone(self, choices: Choices) -> float:
        """The cycles that a step gains with no other group to fill its gaps."""
        return 0

    def _cost(self, choices: Choices) -> float:
        if not self._fits(choices):
            return math.inf
        shape, costs, items = self.shape, self.target.costs, self._items(choices)
        groups = size_of(shape.batch) * math.ceil(shape.rows.size / int(choices["rows"]))
        turns = math.ceil(groups / self.target.compute_units)
        by_memory = (self.target.can.local_bytes + 2048) // (self._local_bytes(choices) + 1024)
        together = max(min(turns, by_memory, costs.registers // (self._registers(choices) * items)), 1)
        tiles = (
            int(choices["keys"]) * (shape.features + size_of(shape.columns)) * reads(shape.chain.key)[0].dtype.itemsize
        )
        step = max(self._step_cycles(choices), tiles / costs.cached_bytes)
        step *= max(costs.busy_items / (together * items), 1) ** costs.few_warps
        step += (costs.load_latency * (choices["buffers"] == 1) + costs.step_gap + self._alone(choices)) / together**2
        work = max(turns / 2, 1) if self._is_causal and shape.rows.fixed else turns
        cycles = work * (math.ceil(shape.keys.size / int(choices["keys"])) * step + 3 * costs.load_latency / together)
        return self.profile.beside_memory(cycles / costs.cycles_per_second)

    def sketch(self) -> Sketch | None:
        space = self._space()
        every = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
        usual = [each for each in every if self._is_usual(each) and self._fits(each)]
        if not usual:
            return None
        default = min(usual, key=self._cost)
        return Sketch(self.name, space, default, self._cost(default), self._directives, self._cost)

    def _split(self, recipe: Recipe, rows: str, columns: str, choices: Choices) -> tuple[list[str], list[str]]:
        """The item loops, and those of an item's registers."""
        # A read takes half the time where the items of a pair, or two pairs, read the same.
        count = int(choices["rows"]) // int(choices["item_rows"])
        down = digits(
            recipe,
            "row",
            rows,
            {"run": count, "pair": math.gcd(count, 1 + self.target.costs.pairs_share_reads), "item": 1},
        )
        lanes = min(self._own(choices)[2], 4)
        along = digits(recipe, "column", columns, {"run": int(choices["across"]) * lanes, "item": lanes, "lane": 1})
        return [down["pair"], along["item"], down["item"]], [down["run"], along["run"], along["lane"]]

    def _has_uneven_end(self, choices: Choices) -> bool:
        """Under a causal mask, all long groups should start first. That costs reuse in the cache, if there are many."""
        shape = self.shape
        turns = size_of([*shape.batch, shape.rows]) / int(choices["rows"]) / self.target.compute_units
        return self._is_causal and turns <= _FEW_TURNS

    def _finish(self, recipe: Recipe, step: str) -> None:
        pass

    def _directives(self, choices: Choices) -> d.StageDirectives | None:
        if not self._fits(choices):
            return None
        shape, recipe = self.shape, self.profile.recipe()
        group, rows = recipe.split(shape.rows.var.name, int(choices["rows"]), "pad", "group", "tile", "row")
        width = self._own(choices)[2] * int(choices.get("across", WGMMA.item_columns))
        whole, columns = recipe.split(recipe.fuse(names(shape.columns)), width, "pad", "group", "tile", "column")
        items, held = self._split(recipe, rows, columns, choices)
        step, key = recipe.split(shape.keys.var.name, int(choices["keys"]), "guard", "step", "lane", "key")
        groups = [*[x for x in recipe.order if x not in (whole, group, *items, step, key, *held)], whole]
        groups = [group, *groups] if self._has_uneven_end(choices) else [*groups, group]
        recipe.reorder([*groups, *items, step, key, *held])
        recipe.bind(groups, "group")
        recipe.bind(items, "item")
        recipe.unroll(held)
        recipe.add(d.TileChain(step, int(choices["buffers"])))
        self._finish(recipe, step)
        return {self.profile.stage.name: recipe.finish()}


class _OnGroupUnit(_Plain):
    """`teams` of four warps divide the rows."""

    name = "chain_on_warp_groups"

    def _space(self) -> dict[str, tuple[int, ...]]:
        rows = tuple(n for n in (64, 128, 192, 256) if n < self.shape.rows.size + 64)
        keys = tuple(n for n in (16, 32, 64, 96, 128, 256) if n < 2 * max(self.shape.keys.size, 16))
        return {"rows": rows, "keys": keys, "teams": (1, 2, 3, 4), "buffers": (2, 3, 4)}

    def _own(self, choices: Choices) -> tuple[int, int, int]:
        blocks, rest = divmod(int(choices["rows"]), int(choices["teams"]) * WGMMA.rows)
        columns = size_of(self.shape.columns)
        return 2 * blocks * (not rest), int(choices["keys"]) // WGMMA.item_columns, math.ceil(columns / 16) * 4

    def _items(self, choices: Choices) -> int:
        return int(choices["teams"]) * WGMMA.items

    @property
    def _features(self) -> int:
        return self.shape.features + -self.shape.features % 16

    def _tile_elements(self, choices: Choices) -> int:
        return int(choices["keys"]) * (self._features + WGMMA.item_columns * self._own(choices)[2])

    def _local_bytes(self, choices: Choices) -> int:
        elements = int(choices["buffers"]) * self._tile_elements(choices) + int(choices["rows"]) * self._features
        return elements * self.shape.chain.operand_dtype.itemsize + 1024

    def _registers(self, choices: Choices) -> float:
        (rows, keys, columns), words = self._own(choices), self.shape.chain.operand_dtype.itemsize / 4
        copied = self._tile_elements(choices) / self._items(choices) if words == 1 or self.shape.features % 8 else 0
        return rows * (columns + keys * (1 + words / 2)) + copied + 32

    def _is_usual(self, choices: Choices) -> bool:
        """More keys take so many registers that a group is left alone on its compute unit."""
        return choices["buffers"] == 2 and int(choices["keys"]) <= 64 and choices["teams"] != 3

    def _step_cycles(self, choices: Choices) -> float:
        costs, itemsize = self.target.costs, self.shape.chain.operand_dtype.itemsize
        products = int(choices["rows"]) * self._tile_elements(choices) * itemsize / costs.group_product_bytes
        scores = int(choices["rows"]) * (int(choices["keys"]) * costs.score_operations + costs.row_operations)
        copying = self._tile_elements(choices) * costs.register_copy * (itemsize == FLOAT32.itemsize)
        return products + copying + scores * costs.cycles_per_second / costs.operations_per_second / 2

    def _alone(self, choices: Choices) -> float:
        return self._step_cycles(choices) / 2  # its products and its exponentials take turns

    def _split(self, recipe: Recipe, rows: str, columns: str, choices: Choices) -> tuple[list[str], list[str]]:
        steps = {"team": int(choices["rows"]) // int(choices["teams"]), "run": WGMMA.rows, "warp": 2 * WGMMA.item_rows}
        down = digits(recipe, "row", rows, steps | {"lane": WGMMA.item_rows, "item": 1})
        along = digits(recipe, "column", columns, {"run": 2 * WGMMA.item_columns, "item": 2, "lane": 1})
        items = [down["team"], down["warp"], down["item"], along["item"]]
        return items, [down["run"], down["lane"], along["run"], along["lane"]]

    def _finish(self, recipe: Recipe, step: str) -> None:
        recipe.add(d.TensorCores(step, WGMMA.warps))
