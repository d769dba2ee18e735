import numpy as np
import pytest

import tilewright as tw


@tw.op
def grey(rgb):
    return tw.compute(rgb.shape[:2], lambda i, j: rgb[i, j, 0] + 2 * rgb[i, j, 1] + rgb[i, j, 2])


@pytest.mark.parametrize(
    ("op", "spec", "shapes"),
    [
        (tw.ops.relu, ("N", 32, "H", "W"), [(2, 32, 5, 7), (1, 32, 0, 3), (1, 32, 3, 0)]),
        (grey, ("H", "W", 3), [(9, 31, 3), (4, 0, 3)]),
    ],
)
def test_fused_loops_do_not_divide_by_a_size(op, spec, shapes):
    kernel = tw.compile(op, tw.spec(spec))
    code = kernel.source("llvm")
    assert not any(f" {name} <" in code for name in ("udiv", "urem", "sdiv", "srem"))
    assert "masked.gather" not in code and "masked.scatter" not in code
    for shape in shapes:
        x = np.random.default_rng(0).integers(-9, 9, shape).astype("float32")
        np.testing.assert_array_equal(kernel(x), op.reference(x))


def test_a_huge_body_is_written_out_once():
    @tw.op
    def stencil(x):
        return tw.compute((3, 37), lambda i, j: sum(x[i + a, j + b] * (a - b) for a in range(15) for b in range(15)))

    x = np.random.default_rng(0).integers(-9, 9, (17, 51)).astype("float32")
    kernel = tw.compile(stencil, x)
    assert kernel.source("loops").count("out[") == 1
    np.testing.assert_array_equal(kernel(x), stencil.reference(x))


def test_shuffles_count_against_the_budget_for_unrolling():
    kernel = tw.compile(tw.ops.max_pool2d, tw.spec((1, 1, 16, 256), "uint8"), kernel=8, target="x86-64-v4")
    assert 'unroll = "ky"' not in kernel.source("schedule")


def test_typical_sizes_shape_the_schedule_and_nothing_else():
    small, large = (tw.compile(tw.ops.relu, tw.spec(("H", "W")), sizes={"H": n, "W": n}) for n in (4, 4000))
    assert "parallel" in large.source("schedule") and "parallel" not in small.source("schedule")
    x = np.random.default_rng(0).standard_normal((37, 101), "float32")
    for kernel in small, large:
        np.testing.assert_array_equal(kernel(x), np.maximum(x, 0))


@pytest.mark.parametrize(
    ("sizes", "message"), [({"h": 3}, "no size 'h'"), ({"H": 0}, "positive whole"), ((3, 4), "must map names")]
)
def test_bad_typical_sizes_are_refused(sizes, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(tw.ops.relu, tw.spec(("H", "W")), sizes=sizes)


def test_looked_up_pixels_are_loaded_whole():
    @tw.op
    def resample(image, first, weights):
        def taps(read, at):
            return tw.sum(lambda r: weights[at, r] * read(tw.clip(first[at] + r, 0, 39)), 12)

        rows = tw.compute((20, 40, 3), lambda i, j, k: taps(lambda y: image[y, j, k], i), name="rows")
        return tw.compute((20, 20, 3), lambda i, j, k: taps(lambda x: rows[i, x, k], j))

    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (40, 40, 3), "uint8")
    tables = tw.const(np.arange(-5, 35, 2, dtype="int32")), tw.const(rng.integers(-3, 4, (20, 12)).astype("float32"))
    kernel = tw.compile(resample, image, *tables)
    assert "masked.gather" not in kernel.source("llvm")
    np.testing.assert_array_equal(kernel(image), resample.reference(image, *tables))


def test_a_transposition_of_symbolic_size_shuffles():
    op = tw.op(lambda x: x.transpose(2, 0, 1))
    kernel = tw.compile(op, tw.spec(("H", "W", 32)), target="cpu")
    assert "masked.gather" not in kernel.source("llvm")
    for shape in (3, 21, 32), (1, 1, 32), (2, 16, 32):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_array_equal(kernel(x), x.transpose(2, 0, 1))


def test_planes_that_gather_alike_are_computed_together():
    op = tw.op(lambda x, at: tw.compute((x.shape[0], at.shape[0]), lambda k, i: x[k, at[i]]))
    random = np.random.default_rng(0)
    x, at = random.standard_normal((10, 50), np.float32), random.integers(0, 50, 70, np.int32)
    kernel = tw.compile(op, x, at)
    assert "k_unrolled in unrolled(4)" in kernel.source("loops")
    np.testing.assert_array_equal(kernel(x, at), x[:, at])
