"""Where images keep their axes. Ops are written in terms of (n, c, y, x); only this module knows the layouts."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.ops._attributes import Size, both, is_sequence, one_of, size, surely

Formula = Callable[..., Any]
LANES = 4
# NHWCD4 keeps channel c in lane c % 4 of block c // 4.
_AXES = {"NCHW": ("n", "c", "y", "x"), "NHWC": ("n", "y", "x", "c"), "NHWCD4": ("n", "y", "block", "x", "lane")}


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


@dataclass(frozen=True)
class Layout:
    """The axes of an image in memory order. Patches have two more, `ky` and `kx`, after `x`."""

    name: str
    axes: tuple[str, ...]

    @staticmethod
    def named(layout: Any, attribute: str = "layout") -> Layout:
        name = one_of(attribute, layout, _AXES)
        return Layout(name, _AXES[name])

    @property
    def blocked(self) -> bool:
        return "lane" in self.axes

    def of_patches(self) -> Layout:
        cut = self.axes.index("x") + 1
        return Layout(self.name, (*self.axes[:cut], "ky", "kx", *self.axes[cut:]))

    def _arrange(self, logical: Sequence[Any], block: Any, lane: Any) -> tuple[Any, ...]:
        values = dict(zip(("n", "c", "y", "x", "ky", "kx"), logical, strict=False), block=block, lane=lane)
        return tuple(values[axis] for axis in self.axes)

    def shape(self, *sizes: Size) -> tuple[Size, ...]:
        return self._arrange(sizes, (sizes[1] + LANES - 1) // LANES, LANES)

    def at(self, *position: Any) -> tuple[Any, ...]:
        return self._arrange(position, position[1] // LANES, position[1] % LANES)

    def _logical(self, stored: Sequence[Any], channel: Formula) -> tuple[Any, ...]:
        values = dict(zip(self.axes, stored, strict=True))
        if self.blocked:
            values["c"] = channel(values["block"], values["lane"])
        return tuple(values[axis] for axis in ("n", "c", "y", "x", "ky", "kx") if axis in values)

    def position(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        return self._logical(stored, lambda block, lane: block * LANES + lane)

    def sizes(self, name: str, tensor: Any) -> tuple[Size, ...]:
        """Batch, channels (spare lanes included), height and width."""
        shape = need_tensor(name, tensor).shape
        if len(shape) != len(self.axes):
            raise Error(f"{name} has shape {shape}, but layout={self.name!r} has the axes ({', '.join(self.axes)})")
        if self.blocked:
            tw.require(shape[-1] == LANES, f"{name} has shape {shape}, but layout={self.name!r} ends in {LANES} lanes")
        if tensor.axis is not None:
            raise Error(f"{name} has a scale per channel, which only weights may have")
        return self._logical(shape, lambda blocks, _: blocks * LANES)

    def plane(self, name: str, value: Any) -> tuple[Size, Size]:
        """Height and width from an attribute, which may also be a whole shape in this layout."""
        whole_shape = is_sequence(value) and len(value) == len(self.axes)
        height, width = (value[self.axes.index("y")], value[self.axes.index("x")]) if whole_shape else both(name, value)
        return size(name, height), size(name, width)

    def compute(self, sizes: Sequence[Size], formula: Formula) -> Tensor:
        """The image of `formula(n, c, y, x)`, with 0 in any spare lanes."""

        def element(*stored: Any) -> Any:
            position = self.position(stored)
            value = formula(*position)
            spare = self.blocked and not surely(sizes[1] % LANES == 0)
            return tw.where(position[1] < sizes[1], value, value.dtype.type(0)) if spare else value

        return tw.compute(self.shape(*sizes), with_axes(self.axes, element))
