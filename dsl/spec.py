"""The description of a tensor: shape, dtype and, for quantised data, what its integers stand for."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tilewright.dsl.dtypes import DType, as_dtype, is_integer, value_range
from tilewright.dsl.errors import Error
from tilewright.dsl.index import Index, Var, as_index, size_var
from tilewright.dsl.limits import MAX_EXTENT, MAX_RANK


@dataclass(frozen=True)
class Quantisation:
    """real = scale * (stored - zero_point). A tuple holds one value for each position along `axis`."""

    scale: float | tuple[float, ...] | None = None
    zero_point: int | tuple[int, ...] | None = None
    axis: int | None = None


class Quantised:
    """The quantisation of a tensor or spec, as attributes. All are None for ordinary data."""

    _quantisation: Quantisation

    @property
    def scale(self) -> float | tuple[float, ...] | None:
        return self._quantisation.scale

    @property
    def zero_point(self) -> int | tuple[int, ...] | None:
        return self._quantisation.zero_point

    @property
    def axis(self) -> int | None:
        return self._quantisation.axis

    def __deepcopy__(self, memo: Any) -> Self:
        """Neither ever changes, and a twin of a tensor would be a stranger to its op."""
        return self


@dataclass(frozen=True, repr=False)
class Spec(Quantised):
    """A tensor without its data. Make one with `tw.spec`."""

    _extents: tuple[Index, ...]
    dtype: DType
    _quantisation: Quantisation = Quantisation()

    @property
    def shape(self) -> tuple[int | str, ...]:
        """Numbers, and text for sizes that are given at call time."""
        return tuple(str(extent) if extent.terms else extent.offset for extent in self._extents)

    @property
    def ndim(self) -> int:
        return len(self._extents)

    def __repr__(self) -> str:
        extras = "".join(f", {key}={value}" for key, value in vars(self._quantisation).items() if value is not None)
        return f"spec({self.shape}, {self.dtype.name!r}{extras})"


def extents(described: Spec) -> tuple[Index, ...]:
    """The shape in the compiler's own terms, which are not part of the public interface."""
    return described._extents


def quantisation_of(described: Quantised) -> Quantisation:
    return described._quantisation


def as_extent(size: Any) -> Index:
    """A number, the name of a size, or arithmetic on sizes."""
    index = getattr(size, "node", size)
    if isinstance(index, Index):
        if not all(var.is_size for var in index.variables):
            raise Error(f"the size {index} depends on an axis, as only the extent of a reduction may")
    elif isinstance(size, str):
        if not size.strip():
            raise Error("the name of a size cannot be empty")
        index = as_index(int(size)) if size.strip().lstrip("+-").isdecimal() else size_var(size).index
    else:
        try:
            index = as_index(operator.index(size))
        except TypeError:
            raise Error(f"a size is a whole number or a name, not {size!r}") from None
    if not index.terms and not 0 <= index.offset <= MAX_EXTENT:
        raise Error(f"a size must lie between 0 and 2**48, not {index}")
    return index


def as_extents(shape: Any) -> tuple[Index, ...]:
    sizes = tuple(shape) if isinstance(shape, tuple | list | range) or np.ndim(shape) == 1 else (shape,)
    if len(sizes) > MAX_RANK:
        raise Error(f"{len(sizes)} axes are more than the limit of {MAX_RANK}")
    found = tuple(map(as_extent, sizes))
    if math.prod(extent.offset for extent in found if not extent.terms) > MAX_EXTENT:
        raise Error(f"the shape ({', '.join(map(str, found))}) has more elements than the limit of {MAX_EXTENT}")
    return found


def as_quantisation(shape: tuple[Index, ...], dtype: DType, scale: Any, zero_point: Any, axis: Any) -> Quantisation:
    if scale is None:
        if zero_point is not None or axis is not None:
            raise Error("zero_point and axis describe quantised data: give scale as well")
        return Quantisation()
    if not is_integer(dtype):
        raise Error(f"quantised data is stored as integers, not {dtype}")
    try:
        scales = np.asarray(scale, np.float64)
        zeros = np.asarray(0 if zero_point is None else zero_point, np.float64)
    except (TypeError, ValueError):
        raise Error(f"scale and zero_point must be numbers, not {scale!r} and {zero_point!r}") from None
    least, greatest = value_range(dtype)
    if not np.all(np.isfinite(scales) & (scales > 0)):
        raise Error(f"scale must be positive and finite, not {scale}")
    if not np.all((zeros == np.rint(zeros)) & (zeros >= least) & (zeros <= greatest)):
        raise Error(f"zero_point must be a whole number that fits {dtype}, not {zero_point}")
    if scales.ndim == zeros.ndim == 0:
        return Quantisation(float(scales), int(zeros))
    if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape):
        raise Error(f"a scale per channel needs axis=, one of the {len(shape)} axes, not {axis!r}")
    count = shape[axis].constant
    if count is None or any(values.shape not in ((), (count,)) for values in (scales, zeros)):
        raise Error(f"axis {axis} has {shape[axis]} positions, but scale has {scales.size} and zero_point {zeros.size}")
    return Quantisation(
        tuple(np.broadcast_to(scales, count).tolist()),
        tuple(map(int, zeros)) if zeros.ndim else int(zeros),
        int(axis) % len(shape),
    )


def spec(
    shape: Any, dtype: Any = "float32", *, scale: Any = None, zero_point: Any = None, axis: int | None = None
) -> Spec:
    """Describe a tensor. A string in `shape` is a size given at call time; equal names mean equal sizes."""
    sizes, element = as_extents(shape), as_dtype(dtype)
    return Spec(sizes, element, as_quantisation(sizes, element, scale, zero_point, axis))


def size_names(shapes: list[tuple[Index, ...]]) -> list[Var]:
    """The symbolic sizes in `shapes`, in order of first appearance."""
    found = (atom for shape in shapes for extent in shape for atom in extent.atoms() if isinstance(atom, Var))
    return list(dict.fromkeys(found))
