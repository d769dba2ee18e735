"""One kernel for every size: a string in a shape is read from the arguments on each call."""

import numpy as np

import tilewright as tw
from tilewright import ops


@tw.op
def halve(x):
    h, w = x.shape
    tw.require((h % 2 == 0) & (w % 2 == 0), "the height and width must be even")  # checked on each call
    return tw.compute((h // 2, w // 2), lambda i, j: tw.sum(lambda a, b: x[2 * i + a, 2 * j + b], over=(2, 2)) / 4)


described = tw.spec(("H", "W"), "float32")
print(tw.infer(halve, described))

kernel = tw.compile(halve, described)
for shape in [(2, 2), (480, 640), (6, 1002)]:
    assert kernel(np.ones(shape, np.float32)).shape == (shape[0] // 2, shape[1] // 2)

try:
    kernel(np.ones((3, 4), np.float32))
except tw.Error as error:
    print(error)

# A size that no input has comes from `out`, or from `sizes`.
resize = tw.compile(ops.upsample2d, tw.spec((1, 1, 2, 2)), size=("rows", "columns"))
corners = np.float32([[[[1, 2], [3, 4]]]])
print(resize(corners, sizes={"rows": 2, "columns": 6})[0, 0])
print(resize(corners, out=np.empty((1, 1, 4, 2), np.float32))[0, 0])
