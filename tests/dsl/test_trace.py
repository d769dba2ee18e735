"""What tracing refuses."""

import numpy as np
import pytest

import tilewright as tw

ROW = tw.spec((8,), "float32")


REFUSED = [
    (lambda x: tw.compute(x.shape, lambda i: x[i + 1]), r"x\[i \+ 1\] may read out of bounds.*x\.get"),
    (lambda x: tw.compute(x.shape, lambda i: x[-1]), "out of bounds"),
    (lambda x: tw.compute(x.shape, lambda i: tw.where(i < 7, x[i + 2], 0)), "out of bounds"),
    (lambda x: tw.compute(("n",), lambda i: x[i]), "out of bounds"),
    (lambda x: x if tw.size("n") > 4 else -x, "n >= 5 is known only when the kernel runs.*tw.require"),
    (lambda x: tw.compute(x.shape, lambda i: max(x[i], 0)), "Python cannot branch.*tw.maximum"),
    (lambda x: [x for _ in range(tw.size("n"))], "cannot be a Python int"),
    (lambda x: tw.compute(x.shape, lambda i: x[i, 0]), "has 1 axes, but is read with 2"),
    (lambda x: tw.compute(x.shape, lambda i: x[i / 2]), "must be an integer.*//"),
    (lambda x: tw.compute(2, lambda i: x[i:]), "one element at a time"),
    (lambda x: tw.compute((2, 3), lambda i: x[i]), "2 extents"),
    (lambda x: tw.compute((x.shape[0] - 9,), lambda i: x[i]), "-1"),
    (lambda x: x.astype("flaot32"), "Did you mean 'float32'"),
    (lambda x: x.astype("uint8") + 300, "300 does not fit uint8"),
    (lambda x: x & 1, "need integers or bool"),
    (lambda x: tw.max(lambda r: x[r], 0), "no terms"),
    (lambda x: tw.require(x.shape[0] == 9, "nine, please"), "nine, please"),
    (lambda x: tw.scatter((8,), 8, lambda r: r, lambda r: x[r], combine="sum"), "Choose from: add, max, min, set"),
    (lambda x: x.shape[3], "IndexError"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_a_refusal_names_the_cause_and_the_users_line(function, message):
    with pytest.raises(tw.Error, match=message) as error:
        tw.compile(tw.op(function), ROW)
    assert error.value.where == f"{__file__}:{function.__code__.co_firstlineno}"
    assert len(error.value.message) < 260


def test_a_float_is_no_size():
    halves = tw.op(lambda x: tw.compute(tw.where(True, 2.5, 1.0), lambda i: x[i]))
    assert "a size is a whole number" in tw.validate(halves, ROW).reason


def test_stages_gives_every_intermediate():
    @tw.op
    def centred(x, *, by):
        scaled = tw.compute(x.shape, lambda i: by * x[i], name="scaled")
        return scaled - tw.compute((), lambda: tw.max(lambda i: scaled[i], 3), name="peak")

    stages = centred.stages(np.float32([1, 2, 3]), by=2)
    assert [(name, x.tolist()) for name, x in stages.items()] == [
        ("scaled", [2, 4, 6]),
        ("peak", 6),
        ("out", [-4, -2, 0]),
    ]


def test_a_stage_that_reads_itself_is_pointed_to_scan():
    @tw.op
    def running(x):
        total = tw.compute(x.shape, lambda i: total.get(i - 1) + x[i])
        return total

    with pytest.raises(tw.Error, match=r"test_trace.py:\d+: running: total is read before .* tw.scan"):
        running(np.ones(3, np.float32))
