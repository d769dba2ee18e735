"""An image pipeline: Harris corners, from bytes to a mask, as one kernel of several stages."""

import numpy as np

import tilewright as tw


@tw.op
def box(x):
    h, w = x.shape
    return tw.compute((h - 2, w - 2), lambda i, j: tw.sum(lambda a, b: x[i + a, j + b], over=(3, 3)))


@tw.op
def harris(rgb, *, k=0.04, threshold=1.0):
    h, w, _ = rgb.shape
    shares = (0.299, 0.587, 0.114)
    grey = tw.compute((h, w), lambda i, j: sum(rgb[i, j, c] * (shares[c] / 255) for c in range(3)), name="grey")

    def at(i, j):  # the edge repeats, so that the border of the picture is no corner
        return grey[tw.clip(i, 0, h - 1), tw.clip(j, 0, w - 1)]

    def sobel(step):
        return step(-1) + 2 * step(0) + step(1)

    grown = h + 2, w + 2  # by what `box` takes off
    dx = tw.compute(grown, lambda i, j: sobel(lambda d: at(i - 1 + d, j) - at(i - 1 + d, j - 2)), name="dx")
    dy = tw.compute(grown, lambda i, j: sobel(lambda d: at(i, j - 1 + d) - at(i - 2, j - 1 + d)), name="dy")
    xx, xy, yy = box(dx * dx), box(dx * dy), box(dy * dy)
    response = xx * yy - xy * xy - k * (xx + yy) ** 2

    def is_corner(i, j):
        strongest = tw.argmax(lambda a, b: response.get((i + a - 1, j + b - 1)), over=(3, 3))
        return (strongest == 4) & (response[i, j] > threshold)  # 4 is the middle of the nine

    return tw.compute((h, w), is_corner)


picture = np.zeros((240, 320, 3), np.uint8)
picture[60:180, 100:250] = (250, 180, 40)

corners = np.argwhere(harris(picture)).tolist()
print("corners at", corners)
assert corners == [[60, 100], [60, 249], [179, 100], [179, 249]]
