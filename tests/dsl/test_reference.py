"""The NumPy evaluator against values worked out by hand, and the tolerances that kernels are judged by."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tilewright import ops
from tilewright.declare import program_of
from tilewright.dsl.reference import evaluate, evaluate_arrays, evaluate_with_tolerances, mismatches, tolerances
from tilewright.dsl.reference_blocks import BLOCK

NAN, INF = np.nan, np.inf


def apply(function, *arrays):
    return tw.op(lambda *tensors: function(*tensors)).reference(*arrays)


def over_all(reduction, x, **options):
    return apply(lambda t: reduction(lambda r: t[r], over=t.shape, **options), x)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_floats_saturate_to_integers(dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.float32([NAN, -INF, INF, 2.0**64, 2.9, -0.9])
    assert_same(apply(lambda t: t.astype(dtype), x), np.array([0, least, greatest, greatest, 2, 0], dtype))


def test_integer_corners():
    a, b = np.int8([-128, -7, 7, 5]), np.int8([-1, 2, -2, 0])
    assert apply(lambda p, q: p // q, a, b).tolist() == [-128, -4, -4, 0]
    assert apply(lambda p, q: p % q, a, b).tolist() == [0, 1, -1, 0]
    assert apply(lambda p, q: p >> q, a, b).tolist() == [-1, -2, 0, 5]


def test_sums_are_rounded_once_and_integers_wrap():
    assert over_all(tw.sum, np.float32([1e8, 1, -1e8])) == 1
    assert over_all(tw.sum, np.int64([2**62] * 3)) == -(2**62)
    big = np.int64([2**40 + 1, 3])
    assert ops.matmul.reference(big, big) == 2**41 + 10


def test_the_first_extreme_wins_across_blocks():
    x = np.zeros(2 * BLOCK + 5, np.float32)
    x[[BLOCK, 2 * BLOCK]] = 1
    assert over_all(tw.argmax, x) == BLOCK
    x[[-3, -1]] = NAN
    assert over_all(tw.argmax, x) == over_all(tw.argmin, x) == len(x) - 3
    assert over_all(tw.argmax, x, where=lambda r: r < 0) == -1
    assert np.signbit(over_all(tw.max, np.float32([-0.0, 0.0]))) and not np.signbit(
        over_all(tw.min, np.float32([0.0, -0.0]))
    )


def test_terms_that_are_left_out_cause_no_nan():
    masked = apply(
        lambda a, b: tw.sum(lambda r: a[r] * b[r], over=2, where=lambda r: r > 0), np.ones(2), np.array([INF, 2])
    )
    assert masked == 2
    a = np.ones((3, BLOCK), np.float32)
    a[0, -1], a[1, -1] = INF, 0
    assert_same(ops.matmul.reference(a, a[:2].T), np.float32([[INF, NAN], [NAN, BLOCK - 1], [INF, BLOCK - 1]]))


@pytest.mark.parametrize(
    ("combine", "want"), [("add", [7, 2, 1]), ("max", [4, 1, 1]), ("min", [1, 1, 1]), ("set", [2, 1, 1])]
)
def test_scatters(combine, want):
    def place(x, at):
        return tw.scatter(3, over=5, at=lambda r: at[r], value=lambda r: x[r], combine=combine, init=1)

    assert apply(place, np.int32([4, 1, 9, 2, 9]), np.int32([0, 1, 3, 0, -1])).tolist() == want


def test_only_a_check_that_is_reached_fails():
    def guarded(x, at):
        return tw.compute(2, lambda i: tw.where(at[i] < 5, x[at[i]], -1))

    assert apply(guarded, np.int32([7, 8]), np.int32([1, 9])).tolist() == [8, -1]
    with pytest.raises(tw.Error, match="lies outside"):
        apply(guarded, np.int32([7, 8]), np.int32([1, 2]))


def test_sizes_come_from_shapes_or_by_name():
    program = program_of(ops.upsample2d, tw.spec((1, 1, "H", "H")), size=("rows", 1))
    x = np.ones((1, 1, 2, 2), np.float32)
    assert evaluate(program, [x], {"rows": 3})[0].shape == (1, 1, 3, 1)
    for inputs, sizes, message in [
        ([x], {}, "needs the size rows"),
        ([x], {"rows": 0}, "at least 1"),
        ([x], {"row": 1}, "no size named"),
        ([x[..., :1]], {"rows": 1}, "x must be"),
    ]:
        with pytest.raises(tw.Error, match=message):
            evaluate(program, inputs, sizes)


def test_stages_of_constants_are_evaluated_alone():
    w = np.arange(6).reshape(2, 3)
    assert_same(evaluate_arrays(program_of(ops.transpose, tw.const(w)).outputs)[0], w.T)


def test_tolerances_admit_rounding_but_not_a_lost_term():
    rng = np.random.default_rng(0)
    a, b = (
        rng.uniform(1, 2, shape).astype(np.float32) * rng.choice(np.float32([-1, 1]), shape)
        for shape in [(9, 500), (500, 9)]
    )
    chain = tw.op(lambda a, b: ops.leaky_relu(ops.matmul(a, b)))
    (want,), (bound,) = evaluate_with_tolerances(program_of(chain, a, b), [a, b], {})
    in_float32 = np.cumsum(a[:, :, None] * b, axis=1, dtype=np.float32)[:, -1]
    assert not mismatches(ops.leaky_relu.reference(in_float32), want, bound).any()
    assert mismatches(chain.reference(a[:, 1:], b[1:]), want, bound)[want > 0].all()
    assert mismatches(np.full_like(want, NAN), want, bound).all()


def test_tolerances_are_zero_for_copies_and_unbounded_only_at_near_ties():
    x = np.float32([[1, 2, INF], [3, 3, 1]])
    assert not tolerances(program_of(ops.transpose, x), [x], {})[0].any()
    peak = tw.op(lambda x: tw.compute(2, lambda i: tw.argmax(lambda j: x[i, j] / 7, over=2)))
    assert tolerances(program_of(peak, x), [x], {})[0].tolist() == [0, INF]
    assert tolerances(program_of(ops.multiply, x, x), [x, x], {})[0][0, 2] == 0


def test_a_bounded_function_of_what_may_be_nan_is_unbounded():
    @tw.op
    def squashed(x, w):
        return tw.compute(2, lambda i: tw.tanh(tw.sum(lambda k: x[i + k] * w[k], 3, where=lambda k: k < 2)))

    x, w = np.float32([1, 2, 3, np.nan]), np.ones(3, np.float32)
    program = program_of(squashed, x, w)
    assert np.isinf(evaluate_with_tolerances(program, [x, w], {}, "fast")[1][0]).all()
    assert (evaluate_with_tolerances(program, [x, w], {})[1][0] < 1e-5).all()
