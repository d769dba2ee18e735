"""Tensors whose axes lie in memory in another order, such as channels-last images, as dense arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from tilewright import ops
from tilewright.declare import definition_of
from tilewright.dsl.handles import Tensor, array_of, compute_stage
from tilewright.dsl.scalars import Scalar
from tilewright.dsl.tensors import Compute

Order: TypeAlias = tuple[int, ...] | None  # axes as they lie in memory, slowest first; None for row-major
CHANNELS_LAST = (0, 2, 3, 1)
_T = TypeVar("_T")


def in_order(per_axis: Sequence[_T], order: Order) -> tuple[_T, ...]:
    return tuple(per_axis) if order is None else tuple(per_axis[axis] for axis in order)


def strides_for(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * max(shape[axis], 1)
    return tuple(strides)


def is_dense_in(shape: Sequence[int], strides: Sequence[int], order: Order) -> bool:
    dense = zip(shape, strides, strides_for(shape, order), strict=True)
    return 0 in shape or all(size == 1 or step == wanted for size, step, wanted in dense)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """None too if no order makes it dense."""
    usual = [None, CHANNELS_LAST] if len(shape) == len(CHANNELS_LAST) else [None]
    by_stride = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    return next((order for order in [*usual, by_stride] if is_dense_in(shape, strides, order)), None)


def memory_order(tensor: torch.Tensor) -> Order:
    """The sizes may be symbolic, and PyTorch's own tests of them tie it to the fewest."""
    if tensor.is_contiguous():
        return None
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return CHANNELS_LAST
    return order_of(tensor.shape, tensor.stride())


def from_stored(stored: Tensor, order: Order) -> Any:
    """Inside an op, the tensor that `stored` holds with its axes in `order`."""
    return stored if order is None else ops.transpose(stored, axes=[order.index(d) for d in range(len(order))])


def to_stored(result: Any, order: Order) -> Any:
    """Inside an op, a result with its axes in `order`: the same stage with its loops exchanged, where that can be."""
    if not isinstance(result, Tensor) or order is None or result.ndim != len(order):
        return result
    stage = array_of(result)
    if not isinstance(stage, Compute):
        return definition_of(ops.transpose).function(result, axes=order)
    return compute_stage(in_order(stage.axes, order), Scalar(stage.body))
