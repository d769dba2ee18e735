"""A schedule changes the loops, never the result."""

import numpy as np

import tilewright as tw


@tw.op
def blur(x):
    h, w = x.shape
    rows = tw.compute((h, w - 2), lambda i, j: (x[i, j] + x[i, j + 1] + x[i, j + 2]) / 3, name="rows")
    return tw.compute((h - 2, w - 2), lambda i, j: (rows[i, j] + rows[i + 1, j] + rows[i + 2, j]) / 3)


image = np.random.default_rng(0).random((514, 514), dtype=np.float32)
print(tw.compile(blur, image).source("axes"))  # the names that a schedule can use

# Each thread takes strips of 32 rows, and blurs only the 34 rows of `rows` that a strip needs, so they stay in cache.
schedule = tw.Schedule(blur)
schedule.split("i", by=32, into=["strip", "row"]).split("j", by=8, into=["column", "lane"])
schedule.parallel("strip").vectorize("lane")
schedule.stage("rows").compute_at("out.strip").split("j", by=8, into=["column", "lane"]).vectorize("lane")
print(schedule)  # as a schedule file would have it

kernel = tw.compile(blur, image, schedule=schedule)
print(kernel.source("loops"))
np.testing.assert_allclose(kernel(image), blur.reference(image), rtol=1e-5)


@tw.op
def total(x):
    return tw.compute(x.shape[0], lambda i: tw.sum(lambda j: x[i, j], over=x.shape[1]))


try:
    tw.compile(total, image, schedule=tw.Schedule().parallel("j"))
except tw.Error as error:
    print("A schedule that would race is refused:", error)
else:
    raise AssertionError("threads may not share one sum")
