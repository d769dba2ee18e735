"""Choose which axis of each intermediate tensor is dense in memory.

A sum of products runs best with its lanes along the axis that only its weights move with: the channels. So where
such stages feed each other, their results and all that lies between them are stored with the channels innermost.

    a[n, c, y, x] = sum(...);  b = pool(a);  out = sum(b[n, i, ...] * w[...])    keeps    a[n, y, x, c], b[n, y, x, c]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tilewright.dsl.analysis import Walk, motion, summed_factors
from tilewright.dsl.editing import AnyStage, swap_reads
from tilewright.dsl.errors import ScheduleError, blame, suggest
from tilewright.dsl.expr import Array, Read, Select, reductions
from tilewright.dsl.index import Mod
from tilewright.dsl.stages import Graph, Scan, Scatter, Stage
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import estimate
from tilewright.runtime.targets import Target

Item = TypeVar("Item")


class _Contraction(NamedTuple):
    image: Array
    channels: int  # the dimension of the result


def dimension_names(stage: Stage) -> list[str]:
    """Each dimension is named after the first axis that moves along it."""
    return [
        next((var.name for var, _ in stage.axes if var in position.variables), f"i{dim}")
        for dim, position in enumerate(stage.at)
    ]


def _operands(stage: Stage) -> list[tuple[Read, Read]]:
    """The two tensors of each sum of products in the stage, whether or not a condition selects the product."""
    sums = [(node.reducer, node.terms[0]) for node in reductions(*stage.expressions)]
    if isinstance(stage, Scatter):
        sums = [(stage.reducer, stage.terms[0])]
    found = [summed_factors(reducer, term.then if isinstance(term, Select) else term) for reducer, term in sums]
    return [factors.sources for factors in found if factors and factors.sources]


def _spanned(stage: Stage, weights: Read, lanes: int) -> list[int]:
    """The dimensions of the result along which the weights differ throughout, rather than with a phase or a tap."""
    terms = [atom for index in weights.static or () for atom, _ in index.terms if not isinstance(atom, Mod)]
    walked = {var for atom in terms for var in atom.variables}
    moving = [{var for var in position.variables if not var.is_size} for position in stage.at]
    dims = [dim for dim, variables in enumerate(moving) if variables and variables <= walked]
    return [dim for dim in dims if len(dims) == 1 or estimate(stage.array.shape[dim]) >= lanes]


def _resamples(stage: Stage, image: Read, dim: int) -> bool:
    """Whether positions along `dim` of the result look up where to read. Lanes along it would have to gather."""
    return any(motion(image, var).walk is Walk.LOADED for var in stage.at[dim].variables if not var.is_size)


def _contraction(stage: Stage, fixed: set[Array], lanes: int) -> _Contraction | None:
    """The weights are an operand that spans one dimension of the result: a fixed one, or else not the batch's."""
    found: list[tuple[bool, int, Array]] = []
    for left, right in _operands(stage) if len(stage.at) > 2 else ():
        for weights, image in [(left, right), (right, left)] if left.array is not right.array else ():
            spanned = _spanned(stage, weights, lanes if weights.array in fixed else 0)
            if len(spanned) == 1 and image.array not in fixed and not _resamples(stage, image, spanned[0]):
                found.append((weights.array in fixed, spanned[0], image.array))
    _, channels, source = max(found, key=lambda each: each[:2], default=(False, 0, None))
    return _Contraction(source, channels) if source else None


def _inherited(stage: Stage, chosen: Mapping[Array, int]) -> int | None:
    """The dimension that walks along the channels of a tensor that it reads."""
    for read in stage.reads:
        if read.array in chosen:
            walking = {var for var in read.indices[chosen[read.array]].variables if not var.is_size}
            dims = [dim for dim, position in enumerate(stage.at) if walking & position.variables]
            if len(dims) == 1:
                return dims[0]
    return None


def _flattens(read: Read, dim: int) -> bool:
    """Whether one axis runs on from the other dimensions into `dim`, as after a reshape."""
    others = {var for other, index in enumerate(read.indices) if other != dim for var in index.variables}
    return any(var in others and not var.is_size for var in read.indices[dim].variables)


def _channel_dimensions(graph: Graph, lanes: int) -> dict[Array, int]:
    """With fewer channels than `lanes`, those run along the width instead."""
    fixed: set[Array] = {array for array in graph.consumers if isinstance(array, Constant)}
    for stage in graph.stages:
        if fixed.issuperset(stage.producers):
            fixed.update(stage.arrays)
    stages = [stage for stage in graph.stages if stage.array not in fixed]
    contractions = {stage.array: found for stage in stages if (found := _contraction(stage, fixed, lanes))}
    wide = {array for array, found in contractions.items() if estimate(array.shape[found.channels]) >= lanes}
    along_width = {found.image for array, found in contractions.items() if array not in wide}
    along_width -= {contractions[array].image for array in wide}
    wanted: set[Array] = set()  # a wide contraction follows
    uses: dict[Array, list[Read]] = {}
    for stage in reversed(stages):
        for read in stage.reads:
            uses.setdefault(read.array, []).append(read)
        if stage.array in wanted or stage.array in wide:
            wanted.update(stage.producers)
    chosen: dict[Array, int] = {}
    for stage in stages:
        array = stage.array
        if array in contractions:
            image, channels = contractions[array]
            dim = channels if array in wanted or image in chosen else None
        else:
            dim = _inherited(stage, chosen)
        if dim is None or isinstance(stage, Scan) or estimate(array.shape[dim]) < lanes or array in along_width:
            continue
        if not graph.is_result(stage) and not any(_flattens(read, dim) for read in uses.get(array, ())):
            chosen[array] = dim
    return chosen


def _asked(graph: Graph, stage: Stage) -> int:
    name, names = graph.rewrites.innermost[stage.name], dimension_names(stage)
    with blame(stage.name, graph.rewrites.lines.get(stage.name)):
        if name not in names:
            raise ScheduleError(f"there is no dimension {name!r}. {suggest(name, names)}")
        if (graph.is_result(stage) or isinstance(stage, Scan)) and name != names[-1]:
            raise ScheduleError("a scan, or a result of the op, keeps the layout that it is declared with")
    return len(names) - 1 - names[::-1].index(name)


def choose_layouts(graph: Graph, target: Target) -> Graph:
    """The graph with its intermediates permuted. A stage that a schedule settles moves only if that says so."""
    chosen = _channel_dimensions(graph, target.costs.fewest_channels)
    moved: dict[Array, int] = {}
    names: dict[str, str] = {}
    for stage in graph.stages:
        dim = None if stage.name in graph.rewrites.settled else chosen.get(stage.array)
        if stage.name in graph.rewrites.innermost:
            dim = _asked(graph, stage)
        if dim is not None and dim < len(stage.at) - 1:
            moved.update(dict.fromkeys(stage.arrays, dim))
            names[stage.name] = dimension_names(stage)[dim]
    return replace(graph, stages=_permuted(graph.stages, moved), rewrites=graph.rewrites._replace(innermost=names))


def _permuted(stages: Sequence[Stage], moved: Mapping[Array, int]) -> tuple[Stage, ...]:
    def ordered(array: Array, items: tuple[Item, ...]) -> tuple[Item, ...]:
        dim = moved[array]
        return *items[:dim], *items[dim + 1 :], items[dim]

    copies = {array: Array(array.name, ordered(array, array.shape), array.dtype) for array in moved}

    def follow(read: Read) -> Read:
        return Read(copies[read.array], ordered(read.array, read.indices)) if read.array in moved else read

    def permute(stage: AnyStage) -> AnyStage:
        if stage.array not in moved:
            return stage
        changed = replace(stage, arrays=tuple(copies[each] for each in stage.arrays), at=ordered(stage.array, stage.at))
        if isinstance(changed, Scatter):
            return replace(changed, fill=permute(changed.fill))
        return replace(changed, axes=ordered(stage.array, stage.axes))

    return tuple(
        permute(each if moved.keys().isdisjoint(each.producers) else swap_reads(each, follow)) for each in stages
    )
