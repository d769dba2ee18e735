"""Classic image pipelines in their natural form, beside Halide."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

import tilewright as tw
from benchmarks.tasks import imaging_halide as halide
from benchmarks.tasks import imaging_ops as ops
from benchmarks.tasks.halide_peer import in_halide
from benchmarks.tasks.imaging_halide import HEIGHT, WIDTH
from benchmarks.tasks.peers import integers
from benchmarks.tasks.task import Task
from benchmarks.workloads import Array, aligned

SIZE = HEIGHT, WIDTH


def _photo(*shape: int) -> Array:
    """Slow waves with some noise, between 0 and 1."""
    i, j = np.ogrid[: shape[-2], : shape[-1]]
    noise = np.random.default_rng(0).random(shape)
    return aligned((0.5 + 0.3 * np.sin(i / 50) * np.cos(j / 70) + 0.15 * noise).astype("float32"))


def _bytes(*shape: int) -> Array:
    return aligned((_photo(*shape) * 255).astype("uint8"))


def _task(threads: int, op: tw.Op, image: Array, shape: tuple[int, ...], *tables: Array) -> Task:
    peers = functools.partial(in_halide, threads, getattr(halide, op.__name__), [image, *tables], shape)
    tolerance, letters = 1e-4 if image.dtype.kind == "f" else 0, "HW".rjust(image.ndim, ".")
    return Task(op, [image, *map(tw.const, tables)], peers, tolerance=tolerance, letters=[letters])


def blur(threads: int) -> Task:
    return _task(threads, ops.blur, integers(0, 4096, (HEIGHT + 2, WIDTH + 2), "uint16"), SIZE)


def unsharp(threads: int) -> Task:
    return _task(threads, ops.unsharp, _photo(3, *SIZE), (3, *SIZE))


def harris(threads: int) -> Task:
    return _task(threads, ops.harris, _photo(3, HEIGHT + 4, WIDTH + 4), SIZE)


def bilateral_grid(threads: int) -> Task:
    return _task(threads, ops.bilateral_grid, _photo(*SIZE), SIZE)


def local_laplacian(threads: int) -> Task:
    return _task(threads, ops.local_laplacian, _photo(*SIZE), SIZE)


def demosaic(threads: int) -> Task:
    curve = (255 * np.linspace(0, 1, 1024) ** (1 / 2.2)).astype("uint8")
    return _task(threads, ops.demosaic, integers(0, 1024, (HEIGHT + 6, WIDTH + 6), "uint16"), (3, *SIZE), curve)


def hist_eq(threads: int) -> Task:
    return _task(threads, ops.hist_eq, _bytes(*SIZE), SIZE)


def nl_means(threads: int) -> Task:
    image = _photo(3, HEIGHT // 2, WIDTH // 2)
    return _task(threads, ops.nl_means, image, image.shape)


def stencil_chain(threads: int) -> Task:
    image = integers(0, 65536, (HEIGHT + 4 * ops.CHAIN, WIDTH + 4 * ops.CHAIN), "uint16")
    return _task(threads, ops.stencil_chain, image, SIZE)


def _lanczos_taps(before: int, after: int) -> tuple[Array, Array]:
    """For each position after shrinking, its first tap and its weights."""
    scale = before / after
    centres = (np.arange(after) + 0.5) * scale - 0.5
    first = np.ceil(centres - 3 * scale).astype("int32")
    distances = (first[:, None] + np.arange(np.ceil(6 * scale)) - centres[:, None]) / scale
    weights = np.sinc(distances) * np.sinc(distances / 3) * (abs(distances) < 3)
    return first, (weights / weights.sum(1, keepdims=True)).astype("float32")


def lanczos(threads: int) -> Task:
    image, shape = aligned(np.ascontiguousarray(_bytes(3, *SIZE).transpose(1, 2, 0))), (614, 1024, 3)
    tables = [*_lanczos_taps(HEIGHT, shape[0]), *_lanczos_taps(WIDTH, shape[1])]
    algorithm = functools.partial(halide.lanczos, down=tables[1].shape[1], across=tables[3].shape[1])
    peers = functools.partial(in_halide, threads, algorithm, [image.reshape(HEIGHT, -1), *tables], shape)
    return Task(ops.lanczos, [image, *map(tw.const, tables)], peers, tolerance=1, letters=["HW."])


def iir_blur(threads: int) -> Task:
    return _task(threads, ops.iir_blur, _photo(*SIZE), SIZE)


def summed_area(threads: int) -> Task:
    return _task(threads, ops.summed_area, _bytes(*SIZE), SIZE)


def unsharp_symbolic(threads: int) -> Task:
    return replace(unsharp(threads), is_symbolic=True)


def harris_symbolic(threads: int) -> Task:
    return replace(harris(threads), is_symbolic=True)


def local_laplacian_symbolic(threads: int) -> Task:
    return replace(local_laplacian(threads), is_symbolic=True)


TASKS = [
    blur,
    unsharp,
    harris,
    bilateral_grid,
    local_laplacian,
    demosaic,
    hist_eq,
    nl_means,
    stencil_chain,
    lanczos,
    iir_blur,
    summed_area,
    unsharp_symbolic,
    harris_symbolic,
    local_laplacian_symbolic,
]
