"""Arrays that turn a stray access into a crash, and a missing or stray store into a visible value."""

import ctypes
import mmap

import numpy as np

from tilewright.dsl.dtypes import as_dtype, is_float

POISON = 0xA5
_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded_bytes(count, at_end=True):
    """Poisoned, with an unreadable page right after the last byte or else right before the first."""
    page = mmap.PAGESIZE
    room = -(-count // page) * page
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert _libc.mprotect(whole.ctypes.data + start, page, 0) == 0
    usable = whole[page : page + room]
    usable[:] = POISON
    return usable, usable[room - count :] if at_end else usable[:count]


class Guarded:
    """`array` lies against a guard page. As a `view`, its rows lie apart and its first axis may run backwards."""

    def __init__(self, shape, dtype, at_end=True, view=False, backwards=False):
        dtype, view = np.dtype(dtype), view and len(shape) > 1
        full = [n + 1 + dim if view and dim else n for dim, n in enumerate(shape)]
        self._pages, data = guarded_bytes(int(np.prod(full)) * dtype.itemsize, at_end)
        self.array = data.view(dtype).reshape(full)
        if view:
            part = [slice(m - n, m) if at_end else slice(n) for m, n in zip(full, shape, strict=True)]
            self.array = self.array[tuple(part)][:: -1 if backwards else 1]

    @classmethod
    def holding(cls, values, *options):
        guarded = cls(values.shape, values.dtype, *options)
        guarded.array[...] = values
        return guarded

    def take(self):
        """The contents, after checking that nothing around them was written."""
        raw = self.array.view(f"u{self.array.itemsize}")
        contents = raw.copy()
        raw[...] = int.from_bytes(bytes([POISON]) * raw.itemsize)
        assert (self._pages == POISON).all(), "memory around the array was written"
        assert self.array.dtype != bool or (contents <= 1).all(), "a bool is neither 0 nor 1"
        return contents.view(self.array.dtype)


def random_values(rng, shape, dtype):
    """Mostly small and exact, so that tolerances stay tight; some tensors also hold their dtype's extremes."""
    dtype, style = as_dtype(dtype), rng.integers(8)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if is_float(dtype):
        values = rng.standard_normal(shape) if style < 2 else rng.integers(-12, 13, shape) / 4
        extremes = [np.nan, np.inf, -np.inf, 0.0, 300.0]
    else:
        values = rng.integers(-9 if dtype.kind == "i" and style < 3 else 0, 2 if style == 3 else 10, shape)
        limits = np.iinfo(dtype)
        extremes = [limits.min, limits.max, limits.max // 2 + 1, limits.max // 3]
    values = np.asarray(values).astype(dtype)
    if style >= 6:
        chosen = rng.choice(np.array(extremes, dtype), shape)
        values = np.where(rng.random(shape) < (0.03 if style == 6 else 0.2), chosen, values)
    return values
