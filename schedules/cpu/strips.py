"""The sketch for a sum of products that depends on large tensors row by row, as attention does on its scores.

Those tensors are computed for one strip of rows at a time, so they never exist whole, and each sum of products among
them keeps a register tile. Choices: the `rows` of a strip, and the `depth` of a block of terms that stays in L1.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.dsl.dtypes import is_float
from tilewright.dsl.expr import OPEN, Array, Read, can_fail
from tilewright.dsl.index import Index
from tilewright.dsl.stages import Gather, Stage
from tilewright.dsl.work import estimate
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import lane_count, single_terms
from tilewright.schedules.directives import ComputeAt, Directive, Pack, StageDirectives
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_ROWS = (12, 24, 36, 48, 96)  # multiples of the rows of every tile
_FEWEST_SHARING = 48  # rows; with fewer, fetching the other operands again for each strip takes longer than using them
_LONG = 1024  # the guess for a symbolic size of the tensors in between, which are too large if it turns out to be


class _Product(NamedTuple):
    """A sum of products whose tile has rows from `streamed`, and lanes from `packed`."""

    pattern: Pattern
    streamed: Read
    packed: Read
    row: Dim
    column: Dim


def _product(pattern: Pattern, row_position: int | None = None) -> _Product | None:
    stage, operands = pattern.stage, pattern.analysis.operands
    if not operands or not pattern.reducing or pattern.taps or len(pattern.spatial) < 2 or stage.nested_axes:
        return None
    if any(extent is OPEN for _, extent in stage.reduce_axes):
        return None
    column = pattern.spatial[-1]
    streamed, packed = sorted(operands, key=lambda read: column.var in read.variables)
    own = streamed.variables - packed.variables
    rows = [dim for dim in pattern.spatial if dim.var in own and dim.var.index in stage.at]
    rows = [dim for dim in rows if row_position in (None, stage.at.index(dim.var.index))]
    is_plain = all(read.static is not None for read in operands) and not can_fail(*stage.expressions)
    has_lanes = column.var in packed.variables - streamed.variables and is_float(stage.expressions[0].dtype)
    return _Product(pattern, streamed, packed, rows[-1], column) if rows and is_plain and has_lanes else None


def _period(stage: Stage, position: int) -> int:
    at = stage.at[position]
    return max((k for _, k in at.terms), default=1) if isinstance(at, Index) else 0


def _members(host: _Product, cut: list[int]) -> dict[Stage, list[int]]:
    """The producers of which a strip needs only its own part, each with the positions that the host's `cut` are."""
    graph, periods = host.pattern.graph, [_period(host.pattern.stage, position) for position in cut]
    found: dict[Stage, list[int]] = {host.pattern.stage: cut}
    for stage in reversed(graph.stages):
        consumers = [each for array in stage.arrays for each in graph.consumers[array]]
        is_free = isinstance(stage, Gather) and not graph.is_result(stage) and stage.name not in graph.pinned
        if not is_free or not consumers or any(each not in found for each in consumers):
            continue
        uses = [(each, read) for each in consumers for read in each.reads if read.array in stage.arrays]
        wanted = [([each.at[position] for position in found[each]], read.indices) for each, read in uses]
        if any(indices.count(index) != 1 for at, indices in wanted for index in at):
            continue
        own, *others = [[indices.index(index) for index in at] for at, indices in wanted]
        is_aligned = all(period % _period(stage, at) == 0 for period, at in zip(periods, own, strict=True))
        pattern = Pattern(stage, graph)
        if is_aligned and all(each == own for each in others) and (not _reuses(pattern) or _product(pattern, own[-1])):
            found[stage] = own
    del found[host.pattern.stage]
    return found


def _reuses(pattern: Pattern) -> bool:
    """Whether it needs a register tile."""
    operands = pattern.analysis.operands or ()
    return bool(operands) and all(any(dim.var not in read.variables for dim in pattern.spatial) for read in operands)


def _outweigh_the_rest(host: Pattern, members: list[Stage]) -> bool:
    """Whether the tensors in between are too large for the cache, and much larger than what comes in and goes out."""
    between = {array for stage in members for array in stage.arrays}
    others = {array for stage in [host.stage, *members] for array in [*stage.producers, *stage.arrays]} - between
    sizes = {var.name: _LONG for array in between for extent in array.shape for var in extent.variables} | host.typical

    def size(arrays: set[Array]) -> int:
        return sum(math.prod(estimate(extent, sizes) for extent in x.shape) * x.dtype.itemsize for x in arrays)

    return size(between) >= 2 * size(others)


def strips_sketch(pattern: Pattern, target: CpuTarget, host_cost: float) -> Sketch | None:
    host, stage = _product(pattern), pattern.stage
    if host is None or host.row.fixed and host.row.size < _ROWS[0]:
        return None
    moving = [dim for dim in pattern.spatial if dim.var in host.streamed.variables and dim not in pattern.phases]
    outer = [dim for dim in moving if dim is not host.row]
    cut = [next(at for at, index in enumerate(stage.at) if dim.var in index.variables) for dim in [*outer, host.row]]
    members = _members(host, cut)
    patterns = [Pattern(each, pattern.graph) for each in members]
    held = sum(pattern.bytes(array) for each in members for array in each.arrays)
    is_large = held > target.l2_bytes or not all(dim.fixed for each in patterns for dim in each.spatial)
    if len(set(cut)) < len(cut) or not is_large or not any(map(_reuses, patterns)):
        return None
    if not _outweigh_the_rest(pattern, list(members)):
        return None

    def directives(choices: Choices) -> StageDirectives:
        rows, recipe = int(choices["rows"]), Recipe(stage, pattern.graph, target)
        strips, within = recipe.split(host.row.var.name, rows, "guard", "strip", "within")
        tasks = [*[dim.var.name for dim in outer], strips]
        _tile(host, target, recipe, tasks, within, int(choices["depth"]))
        place = ComputeAt(f"{stage.name}.{strips}")
        inside = {
            each.name: (*_inner(Pattern(each, pattern.graph), at[-1], target), place) for each, at in members.items()
        }
        return {stage.name: recipe.finish(), **inside}

    fitting = target.l2_bytes // 2 * size_of([*outer, host.row]) // held
    rows = max(count for count in _ROWS if count <= max(fitting, _FEWEST_SHARING // size_of(pattern.phases), _ROWS[0]))
    terms = pattern.reducing[-1]
    depth = 0 if terms.fixed and terms.size <= 128 else 128
    cost = host_cost + sum(each.work for each in patterns) / (2 * lane_count(pattern, target))
    space = {"rows": _ROWS, "depth": (0, 32, 64, 128, 256)}
    return Sketch("strips", space, {"rows": rows, "depth": depth}, cost, directives)


def _inner(pattern: Pattern, row_position: int, target: CpuTarget) -> tuple[Directive, ...]:
    """A stage without a register tile is left to plain loops."""
    product = _product(pattern, row_position) if _reuses(pattern) else None
    if product is None:
        return ()
    recipe = Recipe(pattern.stage, pattern.graph, target)
    _tile(product, target, recipe, [], product.row.var.name, 0)
    return recipe.finish()


def _tile(product: _Product, target: CpuTarget, recipe: Recipe, tasks: list[str], rows: str, depth: int) -> None:
    """Each panel of the packed operand serves all of a strip's `rows`. Without `tasks`, the stage is inside another."""
    pattern, column, packed = product.pattern, product.column, product.packed
    lanes = lane_count(pattern, target)
    vectors = min(target.vector_registers // 8, -(-column.size // lanes) if column.fixed else 4)
    # Live at once: the accumulators, the vectors that they share, a broadcast and a product.
    height = max(count for count in (2, 3, 4, 6, 12) if (count + 1) * vectors + 2 <= target.vector_registers)
    row_tiles, row = recipe.split(rows, height, "peel", "tile", "row")
    panels, lane = recipe.split(column.var.name, vectors * lanes, "peel" if column.fixed else "pad", "tile", "lane")
    terms, blocks = [dim.var.name for dim in pattern.reducing], []
    if depth:
        block, term = recipe.split(terms[-1], depth, "guard", "block", "term")
        blocks, terms = [*terms[:-1], block], [term]
    others = [dim.var.name for dim in pattern.spatial if dim not in (product.row, column) and dim.var.name not in tasks]
    recipe.reorder([*tasks, *others, panels, *single_terms(pattern), *blocks, row_tiles, *terms, row, lane])
    recipe.unroll([row])
    recipe.vectorize([lane])
    recipe.parallel(tasks)
    recipe.partition([row_tiles])  # the last strip may be short
    along = [pattern.stride(packed, dim) for dim in (column, pattern.reducing[-1])]
    lies_packed = column.fixed and along == [1, vectors * lanes] and packed in (pattern.factors or ())
    if not lies_packed:
        recipe.add(Pack(packed.array.name, layout=(*blocks, *terms, lane), whole=not tasks))
