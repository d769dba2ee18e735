"""Packed constants on a GPU: aligned for wide loads, or in an `image2d_t`, which phones read as a texture."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilewright.dsl.dtypes import FLOAT16, FLOAT32
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.index import as_index
from tilewright.dsl.stages import Stage
from tilewright.dsl.tensors import Constant
from tilewright.runtime.targets import ACCESS_BYTES, IMAGE_WIDTH, Target
from tilewright.schedules.plan.arrays import Image, Packed
from tilewright.schedules.plan.loops import Loops

_ROW_ELEMENTS = 4 * IMAGE_WIDTH


def with_aligned_rows(packed: Packed, copy: Stage, loops: Loops) -> Packed:
    """What the unrolled loops read in one go starts on a multiple of 16 bytes, at the price of a few spare elements."""
    unrolled = {loop.name for loop in loops.order if loop.kind in ("unroll", "vector")}
    outer = max((dim + 1 for dim, axis in enumerate(copy.axes) if axis.var.name not in unrolled), default=0)
    row = math.prod(packed.data.shape[outer:])
    spare = -row % (ACCESS_BYTES // packed.dtype.itemsize)
    if not spare or spare > row // 3:
        return packed
    data = np.pad(packed.data.reshape(-1, row), ((0, 0), (0, spare)))
    steps = [math.prod(packed.data.shape[dim + 1 :]) for dim in range(packed.data.ndim)]
    strides = [step // row * (row + spare) if dim < outer else step for dim, step in enumerate(steps)]
    return replace(packed, data=data, strides=tuple(map(as_index, strides)))


def as_image(packed: Packed | None, target: Target) -> Image:
    width, height = target.can.max_image_size
    if not target.can.work_groups:
        raise ScheduleError("images are for OpenCL: leave out `image` on a CPU")
    if packed is None or packed.dtype not in (FLOAT16, FLOAT32):
        raise ScheduleError("an image holds a float16 or float32 copy that is made when compiling: pass a tw.const")
    if width < IMAGE_WIDTH or packed.data.size > height * _ROW_ELEMENTS:
        raise ScheduleError(f"{target.name} has no image of {packed.data.size} elements: leave out `image`")
    return Image(packed.name, packed.shape, packed.dtype, packed.data, packed.strides)


def as_texels(image: Constant) -> Constant:
    """The same elements in order, as whole rows of four-channel texels."""
    flat = image.data.ravel()
    data = np.pad(flat, (0, -flat.size % _ROW_ELEMENTS if flat.size else _ROW_ELEMENTS)).reshape(-1, IMAGE_WIDTH, 4)
    return Constant(image.name, tuple(map(as_index, data.shape)), image.dtype, data)
