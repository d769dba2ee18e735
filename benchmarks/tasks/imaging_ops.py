"""Classic image pipelines in their natural form. The arithmetic that Halide's versions share comes first."""

from __future__ import annotations

import math

import tilewright as tw

GAUSSIAN = [math.exp(-distance * distance / 4.5) / math.sqrt(2 * math.pi) / 1.5 for distance in range(4)]
CELL, BINS = 8, 16  # of the bilateral grid
LEVELS, SHADES = 8, 8  # of the Laplacian pyramid
COLOUR_MATRIX = [[400, -100, -44], [-60, 380, -64], [-10, -120, 386]]
CHAIN = 16
ALPHA = 0.125


def gaussian(at, weights=GAUSSIAN):
    centre, near, middle, far = weights
    return centre * at(0) + near * (at(-1) + at(1)) + middle * (at(-2) + at(2)) + far * (at(-3) + at(3))


def sobel(at):
    return (at(0, 2) - at(0, 0) + 2 * (at(1, 2) - at(1, 0)) + at(2, 2) - at(2, 0)) * 0.125


def box(at):
    return sum(at(p, q) for p in range(3) for q in range(3))


def cornerness(xx, xy, yy):
    return xx * yy - xy * xy - 0.0625 * (xx + yy) * (xx + yy)


def binomial(at):
    return at(-2) + 4 * at(-1) + 6 * at(0) + 4 * at(1) + at(2)


def trilinear(at, fz, fx, fy):
    def lerp(a, b, t):
        return a + (b - a) * t

    def plane(k):
        return lerp(lerp(at(0, 0, k), at(0, 1, k), fx), lerp(at(1, 0, k), at(1, 1, k), fx), fy)

    return lerp(plane(0), plane(1), fz)


def halving(at):
    return (at(-1) + 3 * (at(0) + at(1)) + at(2)) / 8


def doubling(at, position):
    return 0.25 * at(position // 2 - 1 + 2 * (position % 2)) + 0.75 * at(position // 2)


def bayer_colours(at, odd_row, odd_column, where):
    """Red, green and blue at one site of an RGGB mosaic."""
    own = at(0, 0)
    cross = (at(-1, 0) + at(1, 0) + at(0, -1) + at(0, 1)) // 4
    diagonal = (at(-1, -1) + at(1, 1) + at(1, -1) + at(-1, 1)) // 4
    across, down = (at(0, -1) + at(0, 1)) // 2, (at(-1, 0) + at(1, 0)) // 2
    sites = (own, across, down, diagonal), (cross, own, own, cross), (diagonal, down, across, own)
    return [where(odd_row, where(odd_column, d, c), where(odd_column, b, a)) for a, b, c, d in sites]


def weighted_square(at):
    return sum((p + 3) * (q + 3) * at(p, q) for p in range(-2, 3) for q in range(-2, 3))


def _edge(image):
    """Reads that repeat the edge of the last two axes."""
    h, w = image.shape[-2:]
    return lambda *at: image[(*at[:-2], tw.clip(at[-2], 0, h - 1), tw.clip(at[-1], 0, w - 1))]


@tw.op
def blur(a):
    h, w = a.shape
    bx = tw.compute((h, w - 2), lambda i, j: (a[i, j] + a[i, j + 1] + a[i, j + 2]) // 3, name="bx")
    return tw.compute((h - 2, w - 2), lambda i, j: (bx[i, j] + bx[i + 1, j] + bx[i + 2, j]) // 3)


@tw.op
def unsharp(a):
    _, h, w = a.shape
    gray = tw.compute((h, w), lambda i, j: 0.299 * a[0, i, j] + 0.587 * a[1, i, j] + 0.114 * a[2, i, j], name="gray")
    by = tw.compute((h, w), lambda i, j: gaussian(lambda d: _edge(gray)(i + d, j)), name="by")
    bx = tw.compute((h, w), lambda i, j: gaussian(lambda d: _edge(by)(i, j + d)), name="bx")
    return (2 * gray - bx) / gray * a


@tw.op
def harris(a):
    _, h, w = a.shape
    gray = tw.compute((h, w), lambda i, j: 0.25 * a[0, i, j] + 0.625 * a[1, i, j] + 0.125 * a[2, i, j], name="gray")
    ix = tw.compute((h - 2, w - 2), lambda i, j: sobel(lambda p, q: gray[i + p, j + q]), name="ix")
    iy = tw.compute((h - 2, w - 2), lambda i, j: sobel(lambda p, q: gray[i + q, j + p]), name="iy")

    def summed(products):
        return tw.compute((h - 4, w - 4), lambda i, j: box(lambda p, q: products[i + p, j + q]))

    return cornerness(*map(summed, (ix * ix, ix * iy, iy * iy)))


@tw.op
def bilateral_grid(a):
    h, w = a.shape
    tw.require((h % CELL == 0) & (w % CELL == 0), "the image is made of whole cells")
    gh, gw = h // CELL + 5, w // CELL + 5

    def value(i, j, p, q):
        return tw.clip(_edge(a)((i - 2) * CELL + p - CELL // 2, (j - 2) * CELL + q - CELL // 2), 0, 1)

    hist = tw.scatter(
        (2, BINS, gh, gw),
        (gh, gw, CELL, CELL, 2),
        lambda i, j, p, q, k: (k, (value(i, j, p, q) * 10 + 0.5).astype("int32") + 2, i, j),
        lambda i, j, p, q, k: tw.where(k == 0, value(i, j, p, q), 1),
        name="hist",
    )
    bz = tw.compute((2, 12, gh, gw), lambda k, b, i, j: binomial(lambda d: hist[k, b + 2 + d, i, j]), name="bz")
    bx = tw.compute((2, 12, gh, gw - 4), lambda k, b, i, j: binomial(lambda d: bz[k, b, i, j + 2 + d]), name="bx")
    by = tw.compute((2, 12, gh - 4, gw - 4), lambda k, b, i, j: binomial(lambda d: bx[k, b, i + 2 + d, j]), name="by")

    def pixel(i, j):
        depth = tw.clip(a[i, j], 0, 1) * 10
        z = depth.astype("int32")

        def sliced(k):
            fractions = depth - z, j % CELL / CELL, i % CELL / CELL
            return trilinear(lambda p, q, r: by[k, z + r, i // CELL + p, j // CELL + q], *fractions)

        return sliced(0) / sliced(1)

    return tw.compute((h, w), pixel)


def _down(image):
    *lead, h, w = image.shape
    dy = tw.compute((*lead, h // 2, w), lambda *at: halving(lambda d: _edge(image)(*at[:-2], 2 * at[-2] + d, at[-1])))
    return tw.compute((*lead, h // 2, w // 2), lambda *at: halving(lambda d: _edge(dy)(*at[:-1], 2 * at[-1] + d)))


def _up(image):
    *lead, h, w = image.shape
    ux = tw.compute((*lead, h, 2 * w), lambda *at: doubling(lambda q: _edge(image)(*at[:-1], q), at[-1]))
    return tw.compute((*lead, 2 * h, 2 * w), lambda *at: doubling(lambda q: _edge(ux)(*at[:-2], q, at[-1]), at[-2]))


def _between_shades(guide, shades):
    def pixel(i, j):
        level = guide[i, j] * (SHADES - 1)
        below = tw.clip(level.astype("int32"), 0, SHADES - 2)
        return (1 - (level - below)) * shades[below, i, j] + (level - below) * shades[below + 1, i, j]

    return tw.compute(guide.shape, pixel)


@tw.op
def local_laplacian(a):
    top = 256 * (SHADES - 1)

    def bump(i):
        f = (i - top) / 256
        return f * tw.exp(-f * f / 2) / 8

    def shaded(k, i, j):
        return a[i, j] + remap[tw.clip((a[i, j] * top).astype("int32"), 0, top) - 256 * k + top]

    remap = tw.compute(2 * top + 1, bump)
    shades, guides = [tw.compute((SHADES, *a.shape), shaded)], [a]
    for _ in range(LEVELS - 1):
        shades.append(_down(shades[-1]))
        guides.append(_down(guides[-1]))
    out = _between_shades(guides[-1], shades[-1])
    for level in reversed(range(LEVELS - 1)):
        detail = _between_shades(guides[level], shades[level] - _up(shades[level + 1]))
        out = _up(out) + detail
    return out


@tw.op
def demosaic(raw, curve):
    """Hot pixels clamped, bilinear interpolation, a colour matrix and a tone curve."""
    h, w = raw.shape

    def cleaned(i, j):
        around = tw.maximum(tw.maximum(raw[i, j + 2], raw[i + 4, j + 2]), tw.maximum(raw[i + 2, j], raw[i + 2, j + 4]))
        return tw.minimum(raw[i + 2, j + 2], around)

    def pixel(k, i, j):
        rgb = bayer_colours(lambda p, q: clean[i + 1 + p, j + 1 + q], i % 2 == 1, j % 2 == 1, tw.where)
        r, g, b = (sum(m * v.astype("int32") for m, v in zip(row, rgb, strict=True)) // 256 for row in COLOUR_MATRIX)
        return curve[tw.clip(tw.where(k == 0, r, tw.where(k == 1, g, b)), 0, 1023)]

    clean = tw.compute((h - 4, w - 4), cleaned, name="clean")
    return tw.compute((3, h - 6, w - 6), pixel)


@tw.op
def hist_eq(a):
    h, w = a.shape
    hist = tw.scatter(256, (h, w), lambda i, j: a[i, j], lambda i, j: 1, dtype="int32")
    cdf = tw.compute(256, lambda v: tw.sum(lambda r: hist[r], 256, where=lambda r: r <= v))
    return tw.compute((h, w), lambda i, j: (cdf[a[i, j]] * 255 // (h * w)).astype("uint8"))


@tw.op
def nl_means(a):
    (_, h, w), e = a.shape, _edge(a)
    d = tw.compute(
        (7, 7, h + 6, w + 6),
        lambda p, q, i, j: tw.sum(lambda k: (e(k, i - 3, j - 3) - e(k, i + p - 6, j + q - 6)) ** 2, 3),
        name="d",
    )
    dy = tw.compute((7, 7, h, w + 6), lambda p, q, i, j: tw.sum(lambda r: d[p, q, i + r, j], 7), name="dy")
    wt = tw.compute((7, 7, h, w), lambda p, q, i, j: tw.exp(-2 * tw.sum(lambda r: dy[p, q, i, j + r], 7)), name="wt")
    total = tw.compute((h, w), lambda i, j: tw.sum(lambda p, q: wt[p, q, i, j], (7, 7)), name="total")
    return tw.compute(
        a.shape, lambda k, i, j: tw.sum(lambda p, q: wt[p, q, i, j] * e(k, i + p - 3, j + q - 3), (7, 7)) / total[i, j]
    )


@tw.op
def stencil_chain(a):
    def step(image):
        h, w = image.shape
        return tw.compute((h - 4, w - 4), lambda i, j: weighted_square(lambda p, q: image[i + 2 + p, j + 2 + q]))

    for _ in range(CHAIN):
        a = step(a)
    return a


@tw.op
def lanczos(a, y0, ky, x0, kx):
    """Interleaved bytes. Each output row and column has its first tap and its weights."""
    (h, w, _), (oh, down), (ow, across) = a.shape, ky.shape, kx.shape
    rows = tw.compute(
        (oh, w, 3),
        lambda i, j, k: tw.sum(lambda r: ky[i, r] * a[tw.clip(y0[i] + r, 0, h - 1), j, k], down),
        name="rows",
    )

    def pixel(i, j, k):
        total = tw.sum(lambda r: kx[j, r] * rows[i, tw.clip(x0[j] + r, 0, w - 1), k], across)
        return tw.clip(total + 0.5, 0, 255).astype("uint8")

    return tw.compute((oh, ow, 3), pixel)


@tw.op
def iir_blur(a):
    def smoothed(x, axis, reverse):
        def step(prev, i, j):
            return (1 - ALPHA) * prev[i if axis else j] + ALPHA * x[i, j]

        return tw.scan(x.shape, step, axis=axis, reverse=reverse)

    for axis in 0, 1:
        a = smoothed(smoothed(a, axis, False), axis, True)
    return a


@tw.op
def summed_area(a):
    rows = tw.scan(a.shape, lambda prev, i, j: prev[i] + a[i, j].astype("int32"), axis=1)
    return tw.scan(a.shape, lambda prev, i, j: prev[j] + rows[i, j], axis=0)
