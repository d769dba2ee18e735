"""Packed constants in `image2d_t`, which phone GPUs read through their texture cache."""

from __future__ import annotations

import numpy as np

from tilewright.codegen.ir import IMAGE_WIDTH
from tilewright.codegen.lower.nest import Image
from tilewright.dsl.dtypes import FLOAT16, FLOAT32
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.index import as_index
from tilewright.dsl.tensors import Constant
from tilewright.runtime.targets import CpuTarget, Target

_ROW_ELEMENTS = 4 * IMAGE_WIDTH


def as_image(packed: Constant | None, target: Target) -> Image:
    if isinstance(target, CpuTarget):
        raise ScheduleError("images are for OpenCL: leave out `image` on a CPU")
    if packed is None or packed.dtype not in (FLOAT16, FLOAT32):
        raise ScheduleError("an image holds a float16 or float32 copy that is made when compiling: pass a tw.const")
    width, height = target.max_image_size
    if width < IMAGE_WIDTH or packed.data.size > height * _ROW_ELEMENTS:
        raise ScheduleError(f"{target.device} has no image of {packed.data.size} elements: leave out `image`")
    return Image(packed.name, packed.shape, packed.dtype, packed.data)


def as_texels(image: Constant) -> Constant:
    """The same elements in order, as whole rows of four-channel texels."""
    flat = image.data.ravel()
    data = np.pad(flat, (0, -flat.size % _ROW_ELEMENTS if flat.size else _ROW_ELEMENTS)).reshape(-1, IMAGE_WIDTH, 4)
    return Constant(image.name, tuple(map(as_index, data.shape)), image.dtype, data)
