"""Normalisations that have a value for each channel, which is axis 1, as ONNX and PyTorch both define them."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.dsl.handles import Tensor
from tilewright.ops._attributes import whole
from tilewright.ops._layouts import Formula, alike
from tilewright.ops._shapes import reshape


def _per_channel(x: Tensor, formula: Formula, vector: Tensor) -> Tensor:
    fits = vector.ndim == 1 and vector.shape[0] == x.shape[1]
    tw.require(fits, f"a tensor of shape {vector.shape} does not have one value for each of {x.shape[1]} channels")
    return alike(x, x.shape, lambda *at: formula(x[at], vector[at[1]].astype(x.dtype)))


def scaled_and_shifted(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else _per_channel(x, lambda v, factor: v * factor, scale)
    return x if shift is None else _per_channel(x, lambda v, offset: v + offset, shift)


def batch_norm(x: Tensor, mean: Tensor, variance: Tensor, scale: Any, shift: Any, eps: float) -> Tensor:
    """With given statistics. `scale` and `shift` may be None."""
    if x.ndim == 1:
        return reshape(batch_norm(x[:, None], mean, variance, scale, shift, eps), shape=x.shape)  # type: ignore[no-any-return]
    gain = (1 if scale is None else scale.astype(x.dtype)) / tw.sqrt(variance.astype(x.dtype) + eps)
    return scaled_and_shifted(_per_channel(x, lambda v, centre: v - centre, mean), gain, shift)


def in_groups(x: Tensor, groups: int) -> Any:
    """With an axis for the groups before that of their channels."""
    return reshape(x, shape=(x.shape[0], groups, x.shape[1] // whole("num_groups", groups, 1), *x.shape[2:]))
