"""NumPy's slicing, transposing and reshaping, as maps from the positions of the result to those of the source."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dsl import scalars
from tilewright.dsl.conditions import all_of, choose_index, is_zero, less, within
from tilewright.dsl.dtypes import is_integer
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import Axis, const, row_major, select
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ONE, ZERO, Index, as_index, ceil_div, fresh_var, maximum, minimum, product
from tilewright.dsl.limits import MAX_EXTENT
from tilewright.dsl.names import Names
from tilewright.dsl.recording import add_requirement, recording
from tilewright.dsl.scalars import Scalar, as_scalar
from tilewright.dsl.simplify import simplify_index
from tilewright.dsl.spec import as_extents


class Source(NamedTuple):
    """A tensor, as far as its positions go."""

    shape: tuple[Index, ...]
    names: Sequence[str]  # of its axes
    text: str  # for messages


class View(NamedTuple):
    """The element at `axes` is the source's at `position`, in which a `Scalar` is an index loaded from a tensor."""

    axes: tuple[Axis, ...]
    position: tuple[Index | Scalar, ...]


def new_axis(name: str, extent: Index) -> Axis:
    return Axis(fresh_var(name), extent)


def _simplest(size: Index) -> Index:
    if not size.terms:
        return size
    return simplify_index(size, Facts().assume(all_of(requirement.cond for requirement in recording().requirements)))


def guarded(element: Scalar, view: View, source: Source) -> Scalar:
    """A view never reads outside its source, but with symbolic sizes the prover may not see why."""
    pairs = zip(view.position, source.shape, strict=True)
    inside = all_of(within(index, extent) for index, extent in pairs if isinstance(index, Index))
    if Facts().over(view.axes).proves(inside):
        return element
    return Scalar(select(inside, element.node, const(0, element.node.dtype)), element.weak)


def _listed(given: Sequence[Any]) -> Sequence[Any]:
    """The arguments of a method that takes them one by one, or all in one sequence."""
    is_sequence = len(given) == 1 and (isinstance(given[0], tuple | list | range) or np.ndim(given[0]) == 1)
    return tuple(given[0]) if is_sequence else given


def axis_numbers(given: Any, source: Source) -> list[int]:
    """The distinct axes that a number or several name, where negative ones count from the end."""
    rank, found = len(source.shape), []
    for each in _listed([given]):
        if isinstance(each, bool) or not isinstance(each, int | np.integer):
            raise Error(f"an axis is named by a whole number, not {each!r}")
        if not -rank <= each < rank:
            raise Error(f"{source.text} has no axis {each}")
        found.append(int(each) % rank)
    if len(set(found)) < len(found):
        raise Error(f"{given} names an axis of {source.text} twice")
    return found


def _from_either_end(index: Index, extent: Index) -> Index:
    return choose_index(less(index, 0), index + extent, index)


def _slice_bound(given: Any, extent: Index, default: Index) -> Index:
    if given is None:
        return default
    if isinstance(given, int | np.integer):
        return _from_either_end(as_index(min(max(int(given), -MAX_EXTENT - 1), MAX_EXTENT)), extent)
    index = scalars.as_index(given) if isinstance(given, Scalar) else None
    if index is None:
        raise Error(f"a slice starts and stops at whole numbers or sizes, not at {given!r}")
    return _from_either_end(index, extent)


def _slice(part: slice, extent: Index) -> tuple[Index, Index, int]:
    """The first position, how many there are, and the step between them."""
    try:
        step = 1 if part.step is None else operator.index(part.step)
    except (TypeError, Error):
        raise Error(f"the step of a slice is a fixed whole number, not {part.step!r}") from None
    if step == 0:
        raise Error("the step of a slice cannot be 0")
    # Each end is held back on one side only: past the other, the slice is empty anyway.
    if step > 0:
        start = maximum(_slice_bound(part.start, extent, ZERO), 0)
        span = minimum(_slice_bound(part.stop, extent, extent), extent) - start
    else:
        start = minimum(_slice_bound(part.start, extent, extent), extent - 1)
        span = start - maximum(_slice_bound(part.stop, extent, -ONE), -1)
    count = _simplest(ceil_div(maximum(span, 0), min(abs(step), MAX_EXTENT)))
    return _simplest(start), count, step if abs(step) < MAX_EXTENT else 0


def _single(given: Any, extent: Index, source: Source) -> Index | Scalar:
    value = as_scalar(given)
    if not is_integer(value.dtype):
        raise Error(f"an index must be an integer, not {value.dtype}")
    index = scalars.as_index(value)
    if index is None:
        return value
    index = _simplest(_from_either_end(index, extent))
    add_requirement(within(index, extent), f"the index {given} lies outside {source.text}")
    return index


def sliced(source: Source, key: Sequence[Any]) -> View:
    """NumPy's basic indexing."""
    ellipses = [at for at, part in enumerate(key) if part is Ellipsis]
    count = sum(part is not None for part in key) - len(ellipses)
    if len(ellipses) > 1:
        raise Error("an index can hold only one ...")
    if count > len(source.shape):
        raise Error(f"{source.text} has {len(source.shape)} axes, but is read with {count} indices")
    gap = ellipses[0] if ellipses else len(key)
    names, axes = Names(source.names), []
    position: list[Index | Scalar] = []
    for part in [*key[:gap], *[slice(None)] * (len(source.shape) - count), *key[gap + 1 :]]:
        if part is None:
            axes.append(new_axis(names.fresh("new"), ONE))
        elif isinstance(part, slice):
            start, extent, step = _slice(part, source.shape[len(position)])
            axes.append(new_axis(source.names[len(position)], extent))
            position.append(start + axes[-1].var.index * step)
        else:
            position.append(_single(part, source.shape[len(position)], source))
    return View(tuple(axes), tuple(position))


def transposed(source: Source, given: Sequence[Any]) -> View:
    rank = len(source.shape)
    reverses = not given or len(given) == 1 and given[0] is None
    order = list(range(rank))[::-1] if reverses else axis_numbers(_listed(given), source)
    if len(order) != rank:
        raise Error(f"to transpose {source.text}, name each of its {rank} axes once; .mT swaps the last two")
    axes = [new_axis(name, extent) for name, extent in zip(source.names, source.shape, strict=True)]
    return View(tuple(axes[d] for d in order), tuple(axis.var.index for axis in axes))


def collapsed(source: Source, axis: Any, keepdims: Any) -> tuple[View, tuple[Axis, ...]]:
    """For a reduction along `axis`: a view whose position also runs over the axes that are returned with it."""
    if not isinstance(keepdims, int | np.bool_):
        raise Error(f"keepdims is True or False, not {keepdims!r}")
    along = range(len(source.shape)) if axis is None else sorted(axis_numbers(axis, source))
    every = [new_axis(name, extent) for name, extent in zip(source.names, source.shape, strict=True)]
    names, axes = Names(source.names), []
    for d, each in enumerate(every):
        if d not in along:
            axes.append(each)
        elif keepdims:
            axes.append(new_axis(names.fresh("new"), ONE))
    return View(tuple(axes), tuple(each.var.index for each in every)), tuple(every[d] for d in along)


def _is_minus_one(size: Any) -> bool:
    return isinstance(size, int | np.integer) and int(size) == -1


def _new_shape(source: Source, given: Sequence[Any]) -> tuple[Index, ...]:
    message = f"{source.text} cannot take the shape ({', '.join(map(str, given))})"
    free = [d for d, size in enumerate(given) if _is_minus_one(size)]
    if len(free) > 1:
        raise Error(f"{message}: only one size can be -1")
    known = as_extents([size for size in given if not _is_minus_one(size)])
    if not free:
        add_requirement(is_zero(product(source.shape) - product(known)), message)
        return known
    old, divisor = list(source.shape), ONE
    for extent in known:
        if extent.terms and extent in old:  # it cancels, even where it is 0
            old.remove(extent)
        else:
            divisor *= extent
    add_requirement(less(0, divisor), message)
    add_requirement(is_zero(_simplest(product(old) % divisor)), message)
    return (*known[: free[0]], _simplest(product(old) // divisor), *known[free[0] :])


def reshaped(source: Source, given: Sequence[Any]) -> View:
    """Axes are flattened only within the shortest runs that hold the same elements, which keeps divisions few."""
    old, new = source.shape, _new_shape(source, _listed(given))
    axes = tuple(new_axis(f"i{d}", extent) for d, extent in enumerate(new))
    if ZERO in old or ZERO in new:
        return View(axes, (ZERO,) * len(old))
    position: list[Index] = []
    used = 0
    for end in range(1, len(old) + 1):
        run = old[len(position) : end]
        ends = [stop for stop in range(used, len(new) + 1) if product(new[used:stop]) is product(run)]
        if not ends and end < len(old):
            continue
        stop = ends[0] if end < len(old) else len(new)
        flat, used = row_major(axes[used:stop]), stop
        cells = [flat // product(run[d + 1 :]) for d in range(len(run))]
        position += [cells[0], *[cell % extent for cell, extent in zip(cells[1:], run[1:], strict=True)]]
    return View(axes, tuple(position))
