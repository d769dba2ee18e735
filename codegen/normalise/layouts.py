"""Choose which axis of each intermediate tensor is dense in memory.

A sum of products runs best with its lanes along the axis that only its weights move with: the channels. So where
such stages feed each other, their results and all that lies between them are stored with the channels innermost.

    a[n, c, y, x] = sum(...);  b = pool(a);  out = sum(b[n, i, ...] * w[...])    keeps    a[n, y, x, c], b[n, y, x, c]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tilewright.dsl.errors import ScheduleError, suggest
from tilewright.dsl.expr import Array, Call, Read, Reduce, Select, reads, transform, walk
from tilewright.dsl.nodes import Expr
from tilewright.dsl.tensors import Compute, Constant, Program, Scatter, expressions, producers, topological
from tilewright.dsl.work import estimate
from tilewright.schedules.directives import Innermost
from tilewright.schedules.patterns import main_read

Item = TypeVar("Item")
_FEWEST_CHANNELS = 16  # that fill a vector; with fewer, lanes run along the width


class _Contraction(NamedTuple):
    image: Array
    channels: int  # the dimension of the result


def _positions(array: Compute | Scatter) -> Sequence[Expr]:
    return array.at if isinstance(array, Scatter) else [axis.var.index for axis in array.axes]


def dimension_names(array: Compute | Scatter) -> list[str]:
    """Each dimension is named after the first axis that moves along it."""
    axes = array.over if isinstance(array, Scatter) else array.axes
    return [
        next((var.name for var, _ in axes if var in position.variables), f"i{dim}")
        for dim, position in enumerate(_positions(array))
    ]


def _products(array: Compute | Scatter) -> list[Call]:
    if isinstance(array, Scatter):
        terms = [array.value] if array.combine == "sum" else []
    else:
        terms = [node.term for node in walk(array.body) if isinstance(node, Reduce) and node.kind == "sum"]
    terms = [term.then if isinstance(term, Select) else term for term in terms]
    return [term for term in terms if isinstance(term, Call) and term.op == "mul"]


def _contraction(array: Compute | Scatter, fixed: set[Array]) -> _Contraction | None:
    """The weights are an operand that spans one dimension of the result: a fixed one, or else not the batch's."""
    found: list[tuple[bool, int, Array]] = []
    positions = [{var for var in position.variables if not var.is_size} for position in _positions(array)]
    for term in _products(array) if len(positions) > 2 else ():
        left, right = map(main_read, term.args)
        for weights, image in (
            [(left, right), (right, left)] if left and right and left.array is not right.array else ()
        ):
            spanned = [dim for dim, moving in enumerate(positions) if moving and moving <= weights.variables]
            if len(spanned) == 1 and image.array not in fixed:
                found.append((weights.array in fixed, spanned[0], image.array))
    _, channels, source = max(found, key=lambda each: each[:2], default=(False, 0, None))
    return _Contraction(source, channels) if source else None


def _inherited(array: Compute | Scatter, chosen: Mapping[Array, int]) -> int | None:
    """The dimension that walks along the channels of a tensor that it reads."""
    for read in reads(*expressions(array)):
        if read.array in chosen:
            walking = {var for var in read.indices[chosen[read.array]].variables if not var.is_size}
            dims = [dim for dim, position in enumerate(_positions(array)) if walking & position.variables]
            if len(dims) == 1:
                return dims[0]
    return None


def _flattens(read: Read, dim: int) -> bool:
    """Whether one axis runs on from the other dimensions into `dim`, as after a reshape."""
    others = {var for other, index in enumerate(read.indices) if other != dim for var in index.variables}
    return any(var in others and not var.is_size for var in read.indices[dim].variables)


def _channel_dimensions(program: Program, arrays: list[Array]) -> dict[Array, int]:
    fixed: set[Array] = set()
    for array in arrays:
        if isinstance(array, Constant) or array not in program.inputs and fixed.issuperset(producers(array)):
            fixed.add(array)
    stages = [array for array in arrays if isinstance(array, Compute | Scatter) and array not in fixed]
    contractions = {array: found for array in stages if (found := _contraction(array, fixed))}
    wide = {array for array, found in contractions.items() if estimate(array.shape[found.channels]) >= _FEWEST_CHANNELS}
    along_width = {found.image for array, found in contractions.items() if array not in wide}
    along_width -= {contractions[array].image for array in wide}
    wanted: set[Array] = set()  # a wide contraction follows
    uses: dict[Array, list[Read]] = {}
    for array in reversed(stages):
        for read in reads(*expressions(array)):
            uses.setdefault(read.array, []).append(read)
        wanted.update(producers(array) if array in wanted or array in wide else ())
    chosen: dict[Array, int] = {}
    for array in stages:
        if array in contractions:
            image, channels = contractions[array]
            dim = channels if array in wanted or image in chosen else None
        else:
            dim = _inherited(array, chosen)
        if dim is None or estimate(array.shape[dim]) < _FEWEST_CHANNELS or array in along_width:
            continue
        if array not in program.outputs and not any(_flattens(read, dim) for read in uses.get(array, ())):
            chosen[array] = dim
    return chosen


def _asked(program: Program, array: Compute | Scatter, asked: Innermost) -> int:
    name, names, stage = asked.dimension, dimension_names(array), f"stage {array.name!r}"
    if name not in names:
        raise ScheduleError(f"{stage}: there is no dimension {name!r}. {suggest(name, names)}", asked.where)
    if array in program.outputs and name != names[-1]:
        raise ScheduleError(f"{stage}: a result of the op keeps the layout that it is declared with", asked.where)
    return len(names) - 1 - names[::-1].index(name)


def choose_layouts(program: Program, given: Mapping[str, Innermost | None]) -> tuple[Program, dict[str, str]]:
    """The program with its intermediates permuted, and the dimension that became innermost in each of those.

    `given` names that dimension, or None for the declared order, for the stages that have a schedule.
    """
    arrays = topological(program.outputs)
    chosen = _channel_dimensions(program, arrays)
    moved: dict[Array, int] = {}
    names: dict[str, str] = {}
    for array in arrays:
        if isinstance(array, Compute | Scatter):
            asked = given.get(array.name)
            dim = _asked(program, array, asked) if asked else None if array.name in given else chosen.get(array)
            if dim is not None and dim < len(array.shape) - 1:
                moved[array], names[array.name] = dim, dimension_names(array)[dim]
    return _permuted(program, arrays, moved) if moved else program, names


def _permuted(program: Program, arrays: list[Array], moved: Mapping[Array, int]) -> Program:
    copies: dict[Array, Array] = {}

    def ordered(array: Array, items: tuple[Item, ...]) -> tuple[Item, ...]:
        dim = moved.get(array)
        return items if dim is None else (*items[:dim], *items[dim + 1 :], items[dim])

    def redirect(node: Expr) -> Expr:
        if isinstance(node, Read) and node.array in copies:
            return Read(copies[node.array], ordered(node.array, node.indices))
        return node

    for array in arrays:
        parts, shape = [transform(part, redirect) for part in expressions(array)], ordered(array, array.shape)
        if isinstance(array, Compute):
            copies[array] = replace(array, shape=shape, axes=ordered(array, array.axes), body=parts[0])
        elif isinstance(array, Scatter):
            at = ordered(array, tuple(parts[3:]))
            copies[array] = replace(array, shape=shape, value=parts[0], where=parts[1], init=parts[2], at=at)
    return replace(program, outputs=tuple(copies[array] for array in program.outputs))
