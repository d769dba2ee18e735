"""Where images keep their axes. Ops are written in terms of (n, c, *place); only this module knows the layouts."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilewright as tw
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor, array_of, axis_names
from tilewright.ops._attributes import Size, is_sequence, one_of, per_axis, size, surely

Formula = Callable[..., Any]
LANES = 4
# For each number of spatial axes. NHWCD4 keeps channel c in lane c % 4 of block c // 4.
_AXES: dict[int, dict[str, tuple[str, ...]]] = {
    1: {"NCW": ("n", "c", "x"), "NWC": ("n", "x", "c"), "NCL": ("n", "c", "x"), "NLC": ("n", "x", "c")},
    2: {"NCHW": ("n", "c", "y", "x"), "NHWC": ("n", "y", "x", "c"), "NHWCD4": ("n", "y", "block", "x", "lane")},
    3: {"NCDHW": ("n", "c", "z", "y", "x"), "NDHWC": ("n", "z", "y", "x", "c")},
}


def place_names(rank: int) -> list[str]:
    """What schedules call the spatial axes."""
    return [f"z{d}" for d in range(rank - 3)] + ["z", "y", "x"][-rank:]


def tap_names(rank: int) -> list[str]:
    return [f"k{name}" for name in place_names(rank)]


def spatial_letters(rank: int) -> str:
    return "DHW"[-rank:]


def with_axes(names: Sequence[str], function: Formula) -> Formula:
    """`function`, with parameters of these names, which become the names of axes in schedules."""

    def named(*position: Any) -> Any:
        return function(*position)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    named.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return named


def need_tensor(name: str, given: Any) -> Tensor:
    if not isinstance(given, Tensor):
        raise Error(f"{name} must be a tensor, not {given!r}")
    return given


def need_shape(name: str, given: Tensor | None, shape: Sequence[Size]) -> None:
    """An optional tensor that is left out passes."""
    if given is not None:
        message = f"{name} has shape {given.shape}, but needs {tuple(shape)}"
        tw.require(given.ndim == len(shape), message)
        for own, wanted in zip(given.shape, shape, strict=True):
            tw.require(own == wanted, message)


def swapped(items: Sequence[Any], changes: dict[int, Any]) -> list[Any]:
    return [changes.get(d, item) for d, item in enumerate(items)]


def alike(x: Tensor, shape: Sequence[Size], formula: Formula, name: str | None = None) -> Tensor:
    """A stage whose axes are named as those of `x`."""
    return tw.compute(shape, with_axes(axis_names(array_of(x)), formula), name=name)


def of_rank(rank: int, name: str) -> Callable[[Formula], tw.Op]:
    """Declare one of the ops that a definition gives for each number of spatial axes: `conv1d` for "conv"."""

    def declare(function: Formula) -> tw.Op:
        function.__name__ = function.__qualname__ = f"{name}{rank}d"
        return tw.op(function)

    return declare


@dataclass(frozen=True)
class Layout:
    """The axes of an image in memory order. Patches also have the taps, after `x`."""

    name: str
    axes: tuple[str, ...]
    rank: int  # of the spatial axes
    labels: tuple[str, ...] = ()  # the names of a stage's axes, where they are not `axes`

    @staticmethod
    def named(layout: Any, attribute: str = "layout", rank: int = 2) -> Layout:
        name = one_of(attribute, layout, _AXES[rank])
        return Layout(name, _AXES[rank][name], rank)

    @staticmethod
    def channels_first(x: Tensor) -> Layout:
        """For any number of spatial axes. Stages name their axes as `x` does."""
        rank = x.ndim - 2
        return Layout("NC...", ("n", "c", *place_names(rank)), rank, tuple(axis_names(array_of(x))))

    @property
    def _logical_axes(self) -> tuple[str, ...]:
        return "n", "c", *place_names(self.rank), *tap_names(self.rank)

    @property
    def blocked(self) -> bool:
        return "lane" in self.axes

    def of_patches(self) -> Layout:
        cut = self.axes.index("x") + 1
        return replace(self, axes=(*self.axes[:cut], *tap_names(self.rank), *self.axes[cut:]))

    def _arrange(self, logical: Sequence[Any], block: Any, lane: Any) -> tuple[Any, ...]:
        values = dict(zip(self._logical_axes, logical, strict=False), block=block, lane=lane)
        return tuple(values[axis] for axis in self.axes)

    def shape(self, *sizes: Size) -> tuple[Size, ...]:
        return self._arrange(sizes, (sizes[1] + LANES - 1) // LANES, LANES)

    def at(self, *position: Any) -> tuple[Any, ...]:
        return self._arrange(position, position[1] // LANES, position[1] % LANES)

    def _logical(self, stored: Sequence[Any], channel: Formula) -> tuple[Any, ...]:
        values = dict(zip(self.axes, stored, strict=True))
        if self.blocked:
            values["c"] = channel(values["block"], values["lane"])
        return tuple(values[axis] for axis in self._logical_axes if axis in values)

    def position(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        return self._logical(stored, lambda block, lane: block * LANES + lane)

    def sizes(self, name: str, tensor: Any) -> tuple[Size, ...]:
        """Batch, channels (spare lanes included), and the spatial sizes."""
        shape = need_tensor(name, tensor).shape
        if len(shape) != len(self.axes):
            raise Error(f"{name} has shape {shape}, but layout={self.name!r} has the axes ({', '.join(self.axes)})")
        if self.blocked:
            tw.require(shape[-1] == LANES, f"{name} has shape {shape}, but layout={self.name!r} ends in {LANES} lanes")
        if tensor.axis is not None:
            raise Error(f"{name} has a scale per channel, which only weights may have")
        return self._logical(shape, lambda blocks, _: blocks * LANES)

    def plane(self, name: str, value: Any) -> tuple[Size, ...]:
        """The spatial sizes from an attribute, which may also be a whole shape in this layout."""
        if is_sequence(value) and len(value) == len(self.axes):
            value = [value[self.axes.index(axis)] for axis in place_names(self.rank)]
        return tuple(size(name, each) for each in per_axis(name, value, self.rank))

    def compute(self, sizes: Sequence[Size], formula: Formula) -> Tensor:
        """The image of `formula(n, c, *place)`, with 0 in any spare lanes."""

        def element(*stored: Any) -> Any:
            position = self.position(stored)
            value = formula(*position)
            spare = self.blocked and not surely(sizes[1] % LANES == 0)
            return tw.where(position[1] < sizes[1], value, value.dtype.type(0)) if spare else value

        return tw.compute(self.shape(*sizes), with_axes(self.labels or self.axes, element))
