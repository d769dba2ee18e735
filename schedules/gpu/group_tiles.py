"""`tiles` on the target's `GroupUnit`, Hopper's `wgmma`, with copies that run several steps ahead."""

from __future__ import annotations

import math

from tilewright.dsl.analysis import narrowed, narrowest_float
from tilewright.dsl.cached import cached_property
from tilewright.dsl.dtypes import FLOAT32
from tilewright.dsl.expr import Read, Select
from tilewright.runtime.capabilities import LINGERING_BUFFERS, WGMMA
from tilewright.runtime.targets import ACCESS_BYTES
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.profile import padding
from tilewright.schedules.gpu.sides import Side
from tilewright.schedules.gpu.tiles import TensorTiles, digits
from tilewright.schedules.patterns import size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices
from tilewright.schedules.winograd.phases import share_of_taps

_MOST_REGISTERS = 255


def _longest(*cycles: float) -> float:
    """Of things that run side by side, and get a little in each other's way."""
    return float(sum(each**4 for each in cycles) ** 0.25)


class GroupTiles(TensorTiles):
    """`teams` of four warps divide the rows of a tile, and each takes all of its columns."""

    name = "warp_groups"

    def _sides_space(self) -> dict[str, tuple[int, ...]]:
        rows, columns = (size_of(side.dims) for side in self.sides)
        return {
            "rows": tuple(n for n in (64, 128, 192, 256) if n < rows + 64),
            "columns": tuple(n for n in (16, 32, 48, 64, 96, 128, 192, 256) if n < max(2 * columns, 17)),
        }

    def _space(self) -> dict[str, tuple[int, ...]]:
        depths = tuple(size // self.itemsize for size in (64, 128, 256))
        return {"teams": (1, 2, 3, 4), "depth": depths, "buffers": (1, 2, 3, 4, 5, 6)}

    def _is_fetched(self, side: Side, choices: Choices) -> bool:
        """Whether its tile is copied without passing through registers."""
        return self._fetched[side.name, bool(choices.get("fuse_taps"))]

    @cached_property
    def _fetched(self) -> dict[tuple[str, bool], bool]:
        return {(x.name, fused): self._fetches(x, {"fuse_taps": fused}) for x in self.sides for fused in (False, True)}

    def _fetches(self, side: Side, choices: Choices) -> bool:
        if side.is_packed or not self.profile.target.can.async_copies:
            return self.profile.target.can.async_copies
        dtype, run = narrowest_float(*[each.factor for each in self.sides]), ACCESS_BYTES // self.itemsize
        value = narrowed(side.factor, dtype) or side.factor
        while isinstance(value, Select):
            value = value.then
        deepest, last = self._depth_dims(choices)[-1], side.dims[-1]
        is_whole = (side.read.array.shape[-1] % run).constant == 0 and isinstance(value, Read)
        if self._strides[side.name, deepest] == 1:
            return is_whole and deepest.size % run == 0 and (dtype != FLOAT32 or side is self.sides[0])
        is_dense = self._strides[side.name, last] == 1 and last.size % run == 0 and not self.profile.taps
        return is_whole and is_dense and dtype != FLOAT32

    def _local_bytes(self, choices: Choices) -> int:
        return (int(choices["rows"]) + int(choices["columns"])) * int(choices["depth"]) * self.itemsize

    def _copied(self, choices: Choices) -> int:
        """Elements of a step that go through registers."""
        lines = sum(int(choices[f"{side.name}s"]) for side in self.sides if not self._is_fetched(side, choices))
        return lines * int(choices["depth"])

    def _registers(self, choices: Choices) -> float:
        """Of an item: its totals, what it is copying or multiplying, and where its fetches come from."""
        costs, rows, depth = self.costs, int(choices["rows"]), int(choices["depth"])
        held = rows * int(choices["columns"]) + self._copied(choices) * costs.copied_registers
        if self.itemsize == 4 and not self.sides[0].is_packed and self._is_fetched(self.sides[0], choices):
            held += rows * depth
        if self.profile.taps and not self.sides[0].is_packed:
            held += rows * depth * self.itemsize / ACCESS_BYTES * costs.fetch_registers
        return costs.spare_registers + held / (int(choices["teams"]) * WGMMA.items)

    def _fits(self, choices: Choices) -> bool:
        can, teams = self.profile.target.can, int(choices["teams"])
        most_registers = min(_MOST_REGISTERS, self.costs.registers // (teams * WGMMA.items))
        return (
            int(choices["rows"]) % (teams * WGMMA.rows) == 0
            and teams * WGMMA.items <= can.max_group_size
            and self._local_bytes(choices) * int(choices["buffers"]) <= can.local_bytes
            and self._registers(choices) <= most_registers
        )

    def _is_usual(self, choices: Choices) -> bool:
        """Copying through registers needs many more of them unless the items divide a tile's lines evenly."""
        copied = [int(choices[f"{side.name}s"]) for side in self.sides if not self._is_fetched(side, choices)]
        return choices["buffers"] != 1 and all(
            n.bit_count() == 1 for n in [*copied, *[int(choices["teams"])] * bool(copied)]
        )

    def _step_cycles(self, choices: Choices) -> tuple[float, float]:
        """How long a step keeps the busiest part of a compute unit, and how long it takes a group that is alone."""
        costs, staged, copied = self.costs, self._local_bytes(choices), self._copied(choices)
        rows, columns, depth, buffers = (int(choices[key]) for key in ("rows", "columns", "depth", "buffers"))
        products = rows * columns * depth * self.itemsize / costs.group_product_bytes
        local = (rows * (1 + columns / WGMMA.rows) * depth * self.itemsize + staged) / costs.local_bytes
        copying = copied * costs.register_copy * (costs.fused_copy if choices.get("fuse_taps") else 1)
        cached = staged / costs.cached_bytes * (costs.half_lines if depth * self.itemsize < 128 else 1)
        busy = _longest(products, local, cached, copying) + costs.step_cycles
        lingers = self.itemsize == 2 and buffers >= LINGERING_BUFFERS
        issuing = staged / ACCESS_BYTES / (int(choices["teams"]) * WGMMA.items) * costs.fetch_cycles
        alone = busy + (0 if lingers else costs.step_gap * self.itemsize / 4 + issuing)
        waiting = costs.load_latency + cached
        if buffers == 1:
            return busy, alone + waiting
        return busy, _longest(alone + copying, waiting / (1 if copied else buffers - 1 - lingers))

    def _cost(self, choices: Choices) -> float:
        """The groups that share a compute unit hide each other's waiting."""
        profile, costs, can = self.profile, self.costs, self.profile.target.can
        rows, columns, depth, teams = (int(choices[key]) for key in ("rows", "columns", "depth", "teams"))
        groups = size_of(self.batch) * math.prod(-(-size_of(x.dims) // int(choices[f"{x.name}s"])) for x in self.sides)
        steps = size_of(profile.reducing) * padding(size_of(self._depth_dims(choices)), depth) / depth
        steps *= self._share_of_taps
        busy, alone = self._step_cycles(choices)
        storing = rows * columns * profile.stage.array.dtype.itemsize / costs.stored_bytes
        busy, alone = steps * busy + storing, steps * alone + storing + costs.group_start
        by_memory = (can.local_bytes + 2048) // (self._local_bytes(choices) * int(choices["buffers"]) + 1024)
        together = max(min(by_memory, costs.registers // (self._registers(choices) * teams * WGMMA.items)), 1)
        rounds, rest = divmod(math.ceil(groups / profile.target.compute_units), together)
        cycles = rounds * _longest(together * busy, alone) + (rest and _longest(rest * busy, alone))
        return profile.beside_memory(cycles / costs.cycles_per_second)

    @cached_property
    def _share_of_taps(self) -> float:
        return share_of_taps(self.profile.stage) or 1

    def _split(self, recipe: Recipe, side: Side, tile: str, choices: Choices) -> dict[str, str]:
        if side is self.sides[0]:
            steps = {"team": int(choices["rows"]) // int(choices["teams"]), "run": WGMMA.rows}
            return digits(
                recipe, side.name, tile, steps | {"warp": 2 * WGMMA.item_rows, "lane": WGMMA.item_rows, "item": 1}
            )
        # An operand that lies across its terms gives an item pairs of columns, and trading those for runs has a cost.
        is_transposed = self._is_fetched(side, choices) and not side.is_packed and not self._is_dense_in_depth(side)
        widest = max(ACCESS_BYTES // self.profile.stage.array.dtype.itemsize, 2)
        is_traded = widest >= 8 and int(choices["columns"]) % 32 == 0 and int(choices["buffers"]) > 1
        widest = widest if not is_transposed else 8 if is_traded else 2
        lanes = math.gcd(widest, int(choices["columns"]) // WGMMA.item_columns)
        return digits(recipe, side.name, tile, {"run": WGMMA.item_columns * lanes, "item": lanes, "lane": 1})

    def _item_loops(self, rows: dict[str, str], columns: dict[str, str]) -> list[str]:
        return [rows["team"], rows["warp"], rows["item"], columns["item"]]

    def _split_depth(self, recipe: Recipe, depth: str, choices: Choices) -> list[str]:
        return [depth]

    def _layout(self, side: Side, loops: list[str], depths: list[str]) -> tuple[list[str], int]:
        return [*loops, *depths], 0

    def _finish(self, recipe: Recipe, step: str, depths: list[str], registers: list[str]) -> None:
        recipe.unroll(registers)
        recipe.add(d.TensorCores(step, WGMMA.warps))
