"""The pipelines of `imaging_ops` in Halide, each with a simple hand schedule. Halide lists axes innermost first."""

from __future__ import annotations

import halide as hl

from benchmarks.tasks import imaging_ops as ops
from benchmarks.tasks.halide_peer import TARGET

x, y, z, c, xi, yi, xo, yo = map(hl.Var, ["x", "y", "z", "c", "xi", "yi", "xo", "yo"])
FLOATS = TARGET.natural_vector_size(hl.Float(32))
SHORTS = TARGET.natural_vector_size(hl.UInt(16))
HEIGHT, WIDTH = 1536, 2560
clamped = hl.BoundaryConditions.repeat_edge


def func(axes, value):
    defined = hl.Func()
    defined[tuple(axes)] = value
    return defined


def _sliding(out, producers, lanes, spread):
    out.split(y, yo, yi, 32).vectorize(x, lanes)
    spread(out, yo)
    for each in producers:
        each.store_at(out, yo).compute_at(out, yi).vectorize(x, lanes)


def blur(a):
    bx = func([x, y], (a[x, y] + a[x + 1, y] + a[x + 2, y]) / 3)
    out = func([x, y], (bx[x, y] + bx[x, y + 1] + bx[x, y + 2]) / 3)
    return out, lambda spread: _sliding(out, [bx], SHORTS, spread)


def unsharp(a):
    e, weights = clamped(a), [hl.f32(weight) for weight in ops.GAUSSIAN]
    gray = func([x, y], hl.f32(0.299) * e[x, y, 0] + hl.f32(0.587) * e[x, y, 1] + hl.f32(0.114) * e[x, y, 2])
    by = func([x, y], ops.gaussian(lambda d: gray[x, y + d], weights))
    ratio = func([x, y], (2 * gray[x, y] - ops.gaussian(lambda d: by[x + d, y], weights)) / gray[x, y])
    out = func([x, y, c], ratio[x, y] * a[x, y, c])
    return out, lambda spread: _sliding(out.reorder(x, c, y), [gray, by, ratio], FLOATS, spread)


def harris(a):
    gray = func([x, y], 0.25 * a[x, y, 0] + 0.625 * a[x, y, 1] + 0.125 * a[x, y, 2])
    ix = func([x, y], ops.sobel(lambda p, q: gray[x + q, y + p]))
    iy = func([x, y], ops.sobel(lambda p, q: gray[x + p, y + q]))

    def summed(f, g):
        return ops.box(lambda p, q: f[x + q, y + p] * g[x + q, y + p])

    out = func([x, y], ops.cornerness(summed(ix, ix), summed(ix, iy), summed(iy, iy)))
    return out, lambda spread: _sliding(out, [gray, ix, iy], FLOATS, spread)


def bilateral_grid(a):
    cell, r = ops.CELL, hl.RDom([(0, ops.CELL), (0, ops.CELL)])
    value = hl.clamp(clamped(a)[x * cell + r.x - cell // 2, y * cell + r.y - cell // 2], 0.0, 1.0)
    hist = func([x, y, z, c], 0.0)
    hist[x, y, hl.i32(value * 10 + 0.5), c] += hl.select(c == 0, value, 1.0)
    bz = func([x, y, z, c], ops.binomial(lambda d: hist[x, y, z + d, c]))
    bx = func([x, y, z, c], ops.binomial(lambda d: bz[x + d, y, z, c]))
    by = func([x, y, z, c], ops.binomial(lambda d: bx[x, y + d, z, c]))
    depth = hl.clamp(a[x, y], 0.0, 1.0) * 10

    def sliced(k):
        fractions = depth - hl.i32(depth), hl.f32(x % cell) / cell, hl.f32(y % cell) / cell
        return ops.trilinear(lambda p, q, s: by[x / cell + q, y / cell + p, hl.i32(depth) + s, k], *fractions)

    def by_hand(spread):
        spread(out.vectorize(x, FLOATS), y)
        spread(bz.compute_root().reorder(c, z, x, y).vectorize(x, FLOATS).unroll(c), y)
        hist.compute_at(bz, y)
        hist.update().reorder(c, r.x, r.y, x, y).unroll(c)
        for each in bx, by:
            spread(each.compute_root().reorder(c, x, y, z).vectorize(x, FLOATS).unroll(c), z)

    out = func([x, y], sliced(0) / sliced(1))
    return out, by_hand


def local_laplacian(a):
    top, whole, by_row = 256 * (ops.SHADES - 1), [], []

    def inside(position, extent, level):
        return hl.clamp(position, 0, (extent >> level) - 1)

    def down(f, level, *rest):
        dy = func([x, y, *rest], ops.halving(lambda d: f[(x, inside(2 * y + d, HEIGHT, level), *rest)]))
        whole.append(func([x, y, *rest], ops.halving(lambda d: dy[(inside(2 * x + d, WIDTH, level), y, *rest)])))
        by_row.append((dy, whole[-1]))
        return whole[-1]

    def up(f, level, *rest):
        ux = func([x, y, *rest], ops.doubling(lambda q: f[(inside(q, WIDTH, level), y, *rest)], x))
        return func([x, y, *rest], ops.doubling(lambda q: ux[(x, inside(q, HEIGHT, level), *rest)], y))

    def between_shades(guide, f):
        level = guide[x, y] * (ops.SHADES - 1)
        below = hl.clamp(hl.i32(level), 0, ops.SHADES - 2)
        return (1 - (level - below)) * f[x, y, below] + (level - below) * f[x, y, below + 1]

    def by_hand(spread):
        remap.compute_root()
        for each in whole:
            spread(each.compute_root().vectorize(x, FLOATS), y)
        for each, consumer in by_row:
            each.compute_at(consumer, y).vectorize(x, FLOATS)

    offset = hl.f32(x) / 256
    remap = func([x], offset * hl.exp(-offset * offset / 2) / 8)
    shades, guides = [func([x, y, z], a[x, y] + remap[hl.clamp(hl.i32(a[x, y] * top), 0, top) - 256 * z])], [a]
    for level in range(ops.LEVELS - 1):
        shades.append(down(shades[-1], level, z))
        guides.append(down(guides[-1], level))
    whole.append(func([x, y], between_shades(guides[-1], shades[-1])))
    for level in reversed(range(ops.LEVELS - 1)):
        detail = func([x, y, z], shades[level][x, y, z] - up(shades[level + 1], level + 1, z)[x, y, z])
        whole.append(func([x, y], up(whole[-1], level + 1)[x, y] + between_shades(guides[level], detail)))
    return whole[-1], by_hand


def demosaic(raw, curve):
    around = hl.max(hl.max(raw[x + 2, y], raw[x + 2, y + 4]), hl.max(raw[x, y + 2], raw[x + 4, y + 2]))
    clean = func([x, y], hl.min(raw[x + 2, y + 2], around))
    rgb = ops.bayer_colours(lambda p, q: clean[x + 1 + q, y + 1 + p], y % 2 == 1, x % 2 == 1, hl.select)
    mixed = [sum(m * hl.i32(v) for m, v in zip(row, rgb, strict=True)) / 256 for row in ops.COLOUR_MATRIX]
    out = func([x, y, c], curve[hl.clamp(hl.mux(c, mixed), 0, 1023)])
    out.bound(c, 0, 3).bound(x, 0, WIDTH).bound(y, 0, HEIGHT)
    return out, lambda spread: _sliding(out.reorder(c, x, y).unroll(c), [clean], SHORTS, spread)


def hist_eq(a):
    r, later = hl.RDom([(0, WIDTH), (0, HEIGHT)]), hl.RDom([(1, 255)])
    hist = func([x], 0)
    hist[hl.i32(a[r.x, r.y])] += 1
    cdf = func([x], hist[x])
    cdf[later.x] += cdf[later.x - 1]
    out = func([x, y], hl.u8(cdf[hl.i32(a[x, y])] * 255 / (HEIGHT * WIDTH)))

    def by_hand(spread):
        hist.compute_root()
        cdf.compute_root()
        spread(out.vectorize(x, SHORTS), y)

    return out, by_hand


def nl_means(a):
    dx, dy, r = hl.Var("dx"), hl.Var("dy"), hl.RDom([(-3, 7), (-3, 7)])
    e = func([x, y, c], clamped(a)[x, y, c])
    differences = [e[x, y, k] - e[x + dx, y + dy, k] for k in range(3)]
    d = func([x, y, dx, dy], sum(each * each for each in differences))
    by = func([x, y, dx, dy], sum(d[x, y + tap, dx, dy] for tap in range(-3, 4)))
    wt = func([x, y, dx, dy], hl.exp(-2 * sum(by[x + tap, y, dx, dy] for tap in range(-3, 4))))
    sums = func([x, y, c], 0.0)
    sums[x, y, c] += wt[x, y, r.x, r.y] * hl.select(c == 3, 1.0, e[x + r.x, y + r.y, hl.min(c, 2)])
    out = func([x, y, c], sums[x, y, c] / sums[x, y, 3])

    def by_hand(spread):
        out.bound(c, 0, 3).reorder(c, x, y).unroll(c).tile(x, y, xo, yo, x, y, 64, 32).vectorize(x, FLOATS)
        spread(out, yo)
        e.compute_at(out, xo).vectorize(x, FLOATS)
        sums.compute_at(out, xo).bound(c, 0, 4).vectorize(x, FLOATS)
        sums.update().reorder(c, x, y, r.x, r.y).unroll(c).vectorize(x, FLOATS)
        for each in d, by, wt:
            each.compute_at(sums, r.x).vectorize(x, FLOATS)

    return out, by_hand


def stencil_chain(a):
    stages = [a]
    for _ in range(ops.CHAIN):
        stages.append(func([x, y], ops.weighted_square(lambda p, q: stages[-1][x + 2 + q, y + 2 + p])))
    out = stages[-1]

    def by_hand(spread):
        spread(out.tile(x, y, xo, yo, xi, yi, 640, 384).fuse(xo, yo, z).vectorize(xi, SHORTS), z)
        for each in stages[1:-1]:
            each.store_at(out, z).compute_at(out, yi).vectorize(x, SHORTS)

    return out, by_hand


def lanczos(a, y0, ky, x0, kx, *, down, across):
    """`a` has the bytes of each row side by side."""
    rows = func([x, y], sum(ky[r, y] * hl.f32(a[x, hl.clamp(y0[y] + r, 0, HEIGHT - 1)]) for r in range(down)))
    total = sum(kx[r, x] * rows[3 * hl.clamp(x0[x] + r, 0, WIDTH - 1) + c, y] for r in range(across))
    out = func([c, x, y], hl.u8(hl.clamp(total + 0.5, 0, 255)))

    def by_hand(spread):
        spread(out.bound(c, 0, 3).vectorize(c), y)
        rows.compute_at(out, y).vectorize(x, SHORTS)

    return out, by_hand


def iir_blur(a):
    passes = []

    def down_up_and_transposed(f, rows):
        smooth, r, alpha = func([x, y], f[x, y] * ops.ALPHA), hl.RDom([(1, rows - 1)]), ops.ALPHA
        smooth[x, r.x] += (1 - alpha) * smooth[x, r.x - 1]
        smooth[x, rows - 1] *= alpha
        smooth[x, rows - 1 - r.x] = alpha * smooth[x, rows - 1 - r.x] + (1 - alpha) * smooth[x, rows - r.x]
        passes.append((func([x, y], smooth[y, x]), smooth, r))
        return passes[-1][0]

    def by_hand(spread):
        for transposed, smooth, r in passes:
            spread(transposed.compute_root().tile(x, y, xo, yo, x, y, 8, 32).vectorize(x), yo)
            smooth.compute_at(transposed, yo).vectorize(x, FLOATS)
            smooth.update(1).vectorize(x, FLOATS)
            for sweep in 0, 2:
                smooth.update(sweep).reorder(x, r.x).vectorize(x, FLOATS)

    return down_up_and_transposed(down_up_and_transposed(a, HEIGHT), WIDTH), by_hand


def summed_area(a):
    across, down = hl.RDom([(1, WIDTH - 1)]), hl.RDom([(1, HEIGHT - 1)])
    out = func([x, y], hl.i32(a[x, y]))
    out[across.x, y] += out[across.x - 1, y]
    out[x, down.x] += out[x, down.x - 1]

    def by_hand(spread):
        spread(out.vectorize(x, FLOATS), y)
        spread(out.update(0).reorder(across.x, y), y)
        spread(out.update(1).split(x, xo, xi, WIDTH // 4).reorder(xi, down.x, xo).vectorize(xi, FLOATS), xo)

    return out, by_hand
