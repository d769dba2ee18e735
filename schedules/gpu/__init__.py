"""The default scheduler for OpenCL: the sketches that fit a stage, each with a rough cost in seconds."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter

from tilewright.dsl.stages import Graph, Scan, Stage
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.directives import Directive
from tilewright.schedules.gpu.chains import chain_sketches
from tilewright.schedules.gpu.few_rows import few_rows_sketch
from tilewright.schedules.gpu.group_tiles import GroupTiles
from tilewright.schedules.gpu.parts import in_parts
from tilewright.schedules.gpu.points import point_sketches, single_points
from tilewright.schedules.gpu.profile import Profile
from tilewright.schedules.gpu.rows import row_sketches
from tilewright.schedules.gpu.scan import is_quicker_stored, scan_sketch, stepwise_sketch
from tilewright.schedules.gpu.scatter import atomic_sketch
from tilewright.schedules.gpu.sides import sides_of
from tilewright.schedules.gpu.tiles import TensorTiles, Tiles
from tilewright.schedules.patterns import size_of
from tilewright.schedules.sketch import Sketch
from tilewright.schedules.stepwise import is_worth_storing

_FEWEST_LINES = 8  # rows or columns that are worth a tile
_cost = attrgetter("cost")


def _product_sketches(profile: Profile) -> list[Sketch]:
    if (sides := sides_of(profile)) is None:
        return []
    can, found = profile.target.can, [few_rows_sketch(profile, sides)]
    fewest, most = sorted(size_of(side.dims) for side in sides)
    kinds = [Tiles, *[TensorTiles] * bool(can.matrix_unit)] if fewest >= _FEWEST_LINES else []
    kinds += [GroupTiles] if can.group_unit and fewest > 1 and most >= _FEWEST_LINES else []
    found += [kind(profile, sides).sketch() for kind in kinds]
    by_name = {sketch.name: sketch for sketch in found if sketch}
    if (one := by_name.get(TensorTiles.name)) and (four := by_name.get(GroupTiles.name)):
        # Its estimate leaves out waiting. Measured, it has never been much the faster.
        by_name[one.name] = replace(one, cost=max(one.cost, 1.1 * four.cost))
    return list(by_name.values())


def sketches(stage: Stage, graph: Graph, target: OpenClTarget) -> list[Sketch]:
    """Cheapest first. There is always one."""
    profile = Profile(stage, graph, target)
    if isinstance(stage, Scan):
        return [scan_sketch(profile, alone=False)]
    if chains := chain_sketches(profile):  # any other sketch would compute each score once for each column
        return [*chains, single_points(profile)]
    if atomic := atomic_sketch(profile):
        # Without atomics, each update waits for memory, and only many work-items hide that.
        apart = size_of([dim for dim in profile.spatial if dim.var in profile.analysis.independent])
        return [atomic, single_points(profile)][:: 1 if apart < profile.busy_items else -1]
    products = _product_sketches(profile)
    if products and target.is_gpu and (parts := in_parts(profile, min(products, key=_cost), _product_sketches)):
        products.append(parts)
    found = sorted([*point_sketches(profile), *products, *row_sketches(profile)], key=_cost)
    stepwise = stepwise_sketch(profile)
    if stepwise is None:
        return found
    return [*found, stepwise] if is_worth_storing(profile) or is_quicker_stored(profile) else [stepwise, *found]


def plain_loops(stage: Stage, graph: Graph, target: OpenClTarget, inside_another: bool) -> tuple[Directive, ...]:
    """Inside another stage there is only one work-item, which runs the loops as written."""
    if inside_another:
        return ()
    profile = Profile(stage, graph, target)
    sketch = scan_sketch(profile, alone=True) if isinstance(stage, Scan) else point_sketches(profile)[0]
    return (sketch.directives(sketch.default) or {})[stage.name]
