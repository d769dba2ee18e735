"""The op that main.c calls: a 3 x 3 box blur."""

import tilewright as tw


@tw.op
def blur(x):
    height, width = x.shape
    rows = tw.compute((height, width - 2), lambda i, j: (x[i, j] + x[i, j + 1] + x[i, j + 2]) / 3, name="rows")
    return tw.compute((height - 2, width - 2), lambda i, j: (rows[i, j] + rows[i + 1, j] + rows[i + 2, j]) / 3)
