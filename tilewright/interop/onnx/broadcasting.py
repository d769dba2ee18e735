"""Broadcasting of symbolic sizes. The language takes those to be equal, but in a model one may turn out to be 1."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.dsl.handles import Tensor
from tilewright.ops._attributes import Size, proved, simplest, surely
from tilewright.ops._layouts import alike, swapped
from tilewright.ops._numbers import zero_of


def _may_be_one(size: Size) -> bool:
    return not isinstance(size, int) and not proved(size != 1)


def common_size(sizes: Sequence[Size]) -> Size:
    others = [size for size in sizes if not surely(size == 1)] or [1]
    if all(surely(size == others[0]) or proved(size == others[0]) for size in others):
        return others[0]
    firm = [size for size in others if not _may_be_one(size)]
    return firm[0] if firm else simplest(functools.reduce(tw.maximum, others))


def stretched(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x`, with the size of `shape` along each axis where its own may be either that or 1."""
    wanted = shape[len(shape) - x.ndim :]
    doubtful = [
        d
        for d, (own, size) in enumerate(zip(x.shape, wanted, strict=True))
        if not surely(own == size) and _may_be_one(own) and not proved(own == size)
    ]
    if not doubtful:
        return x
    for d in doubtful:
        tw.require((x.shape[d] == wanted[d]) | (x.shape[d] == 1), f"cannot broadcast shape {x.shape} to {tuple(shape)}")
    return alike(
        x,
        swapped(x.shape, {d: wanted[d] for d in doubtful}),
        lambda *at: x.get(swapped(at, {d: tw.minimum(at[d], x.shape[d] - 1) for d in doubtful}), zero_of(x)),
    )


def broadcast(operands: Sequence[Any], kept: int = 0) -> list[Any]:
    """The operands, ready for the language's broadcasting. Their last `kept` axes take no part."""
    shapes = [x.shape[: max(x.ndim - kept, 0)] for x in operands if x is not None]
    rank = max(map(len, shapes))
    shape = [common_size([each[d] for each in shapes if len(each) >= -d]) for d in range(-rank, 0)]
    return [x if x is None else stretched(x, [*shape, *x.shape[max(x.ndim - kept, 0) :]]) for x in operands]
