"""The first examples, and what reductions and scatters mean."""

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.samples import blur, box_mean, deconv1d, matmul, place
from tests.running import assert_close, assert_same

RNG = np.random.default_rng(0)
ROW = tw.spec((8,), "float32")


def test_blur(run):
    image = RNG.integers(0, 256, (11, 21), dtype=np.uint8)
    assert_close(run(blur, image), box_mean(image))


def test_matmul_of_any_size(run):
    kernel = run.compiled(matmul, tw.spec(("m", "k"), "float32"), tw.spec(("rows", "n"), "float32"))
    for m, k, n in (7, 13, 19), (1, 1, 1), (3, 0, 2), (0, 4, 5):
        a, b = RNG.random((m, k), np.float32), RNG.random((k, n), np.float32)
        assert_close(kernel(a, b), a @ b)
    with pytest.raises(tw.Error, match="inner sizes differ"):
        kernel(np.ones((2, 3), np.float32), np.ones((4, 2), np.float32))


def test_deconv1d_compiled_saved_and_loaded(target, tmp_path):
    weights = np.float32([[[1, 10, 100]]])
    kernel = tw.compile(deconv1d, tw.spec((1, "length"), "float32"), tw.const(weights), stride=2, target=target)
    weights[:] = 0  # the kernel has its own copy
    kernel.save(tmp_path / "deconv.twk")
    x, out = np.float32([[1, 2, 3]]), np.empty((1, 7), np.float32)
    assert tw.load(tmp_path / "deconv.twk")(x, out=out) is out
    assert out.tolist() == kernel(x).tolist() == [[1, 10, 102, 20, 203, 30, 300]]
    assert [spec.shape for spec in kernel.inputs] == [(1, "length")]
    assert kernel.attributes == {"stride": 2, "padding": 0}


def test_ops_compose_into_one_kernel_with_several_results(run):
    @tw.op
    def both(a, bias=None):
        smooth = blur(matmul(a, a))
        return smooth if bias is None else smooth + bias, tw.argmax(lambda i, j: a[i, j], a.shape)

    a = RNG.random((6, 6), np.float32)
    smooth, position = run(both, a, None)
    assert_close(smooth, box_mean(a @ a))
    assert_same(position, np.int32(a.argmax()))


def test_a_size_that_no_input_gives(target):
    ramp = tw.compile(tw.op(lambda *, n: tw.compute((n,), lambda i: i / 2)), n="N", target=target)
    assert_same(ramp(sizes={"N": 3}), np.float32([0, 0.5, 1]))
    assert_same(ramp(out=np.empty(2, np.float32)), np.float32([0, 0.5]))
    with pytest.raises(tw.Error, match="N"):
        ramp()


def test_the_first_extreme_or_nan_wins(run):
    @tw.op
    def extremes(x):
        kinds = tw.max, tw.argmax, tw.argmin
        return [tw.compute(x.shape[:1], lambda i, kind=kind: kind(lambda r: x[i, r], x.shape[1])) for kind in kinds]

    greatest, first, least = run(extremes, np.float32([[1, 5, 5, 1], [9, np.nan, np.nan, 0], [-np.inf] * 4]))
    assert_same(greatest, np.float32([5, np.nan, -np.inf]))
    assert (first.tolist(), least.tolist()) == ([1, 1, 0], [0, 1, 0])


def test_a_float16_sum_is_rounded_once(run):
    assert run(tw.op(lambda x: tw.sum(lambda r: x[r], x.shape)), np.ones(4000, np.float16)) == 4000


@pytest.mark.parametrize(
    ("combine", "want"), [("add", [19, 4, 5]), ("max", [9, 4, 4]), ("min", [4, 4, 1]), ("set", [6, 4, 1])]
)
def test_scatter_combines(combine, want, run_cpu_first):
    assert run_cpu_first(place, np.int32([9, 1, 8, 6, 7]), np.int8([0, 2, 3, 0, -1]), combine=combine).tolist() == want


@pytest.mark.parametrize("init", [lambda s: s[()], lambda s: tw.where(s[()] > 0, 1, 0)])
def test_a_scatter_can_start_from_a_loaded_value(init):
    @tw.op
    def spread(x, s):
        return tw.scatter(9, over=8, at=lambda i: i, value=lambda i: x[i], init=init(s))

    assert spread(np.arange(8, dtype=np.float32), np.float32(1)).tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 1]


def test_a_scatter_that_adds_into_bool_does_not_wrap(run_cpu_first):
    @tw.op
    def any_of_each(x):
        return tw.scatter(2, over=512, at=lambda i: i // 256, value=lambda i: x[i], dtype="bool")

    assert run_cpu_first(any_of_each, np.float32([1] * 256 + [0.5] + [0] * 255)).tolist() == [True, True]
