"""Ask the profiler which stage is slow, and why, before changing anything."""

import numpy as np

import tilewright as tw

RADIUS = 12
SIDE = 2 * RADIUS + 1


def sharpened(x, mean):
    return tw.compute(mean.shape, lambda i, j: 2 * x[i + RADIUS, j + RADIUS] - mean[i, j], name="sharp")


@tw.op
def sharpen(x):
    h, w = x.shape[0] - 2 * RADIUS, x.shape[1] - 2 * RADIUS
    light = tw.compute(x.shape, lambda i, j: tw.sqrt(x[i, j]), name="light")
    mean = tw.compute(
        (h, w), lambda i, j: tw.sum(lambda u, v: light[i + u, j + v], (SIDE, SIDE)) / SIDE**2, name="mean"
    )
    return sharpened(light, mean)


image = np.random.default_rng(0).random((280, 280), dtype=np.float32)
before = tw.compile(sharpen, image).profile(image)
print(before, end="\n\n")

# `mean` has no row, as it was fused into `sharp`. That row is nearer to the limit of arithmetic than to that of memory,
# and does 625 additions for each pixel. A schedule could only bring it closer to the limit; fewer additions move it.
slowest = max(before, key=lambda row: row.seconds)
print(f"{slowest.name}, at {slowest.where}, does {slowest.operations:,} operations\n")


@tw.op
def sharpen_in_two_passes(x):
    h, w = x.shape[0] - 2 * RADIUS, x.shape[1] - 2 * RADIUS
    light = tw.compute(x.shape, lambda i, j: tw.sqrt(x[i, j]), name="light")
    rows = tw.compute((x.shape[0], w), lambda i, j: tw.sum(lambda v: light[i, j + v], SIDE), name="rows")
    mean = tw.compute((h, w), lambda i, j: tw.sum(lambda u: rows[i + u, j], SIDE) / SIDE**2, name="mean")
    return sharpened(light, mean)


after = tw.compile(sharpen_in_two_passes, image).profile(image)
print(after, f"{before.seconds / after.seconds:.1f} times as fast", sep="\n")
assert 8 * sum(row.operations for row in after) < sum(row.operations for row in before)

# `stages` gives every intermediate, so a rewrite can be checked where it was made.
corner = image[:40, :40]
np.testing.assert_allclose(sharpen_in_two_passes.stages(corner)["mean"], sharpen.stages(corner)["mean"], rtol=1e-5)
