"""The maths functions and their gradients against float64: at the special values, near zero and in the tails."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tilewright.declare import program_of
from tilewright.dsl.reference import evaluate_with_tolerances, mismatches

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = [pytest.param("float16", marks=pytest.mark.slow), "float32", pytest.param("float64", marks=pytest.mark.slow)]
# The value and the slope, in forms that do not cancel.
FUNCTIONS = {
    "exp": (np.exp, np.exp),
    "expm1": (np.expm1, np.exp),
    "log": (np.log, lambda x: 1 / x),
    "log1p": (np.log1p, lambda x: 1 / (1 + x)),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: -0.5 * x**-1.5),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2),
    "erf": (np.vectorize(math.erf), lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "erfc": (np.vectorize(math.erfc), lambda x: -2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
}


@tw.op
def each_function(*xs):
    return [getattr(tw, name)(x) for name, x in zip(FUNCTIONS, xs, strict=True)]


def both_signs(sizes, dtype):
    return np.concatenate([sizes, np.negative(sizes)]).astype(dtype)


def assert_near(got, want, dtype, label="", ulps=8):
    """Relative to each value itself, however small."""
    rounded, limits = want.astype(dtype).astype(float), np.finfo(dtype)
    assert got.dtype == dtype
    got, floor = got.astype(float), float(limits.smallest_normal)
    np.testing.assert_allclose(got, rounded, rtol=ulps * float(limits.eps), atol=floor, err_msg=label)


@pytest.mark.parametrize("dtype", FLOATS)
def test_values_from_zero_to_infinity(run, dtype):
    x = both_signs([0, 1e-30, 3e-9, 1e-4, 0.3, 0.999, 1, 2.5, 4.2, 9, 17, 26, 88, 6e4, 1e22, np.inf, np.nan], dtype)
    for (name, (exact, _)), got in zip(FUNCTIONS.items(), run(each_function, *[x] * len(FUNCTIONS)), strict=True):
        want = exact(x.astype(float))
        assert_near(got, want, dtype, name)
        assert (np.signbit(got) == np.signbit(want))[want == 0].all(), name


@pytest.mark.parametrize("dtype", FLOATS)
def test_slopes_near_zero_and_in_the_tails(run_cpu_first, dtype):
    x = both_signs([2**-10, 0.25, 0.875, 1, 1.125, 4, 9, 20, 40], dtype)
    slopes = run_cpu_first(tw.grad(each_function), *[x] * len(FUNCTIONS), *[np.ones_like(x)] * len(FUNCTIONS))
    for (name, (_, exact)), got in zip(FUNCTIONS.items(), slopes, strict=True):
        assert_near(got, exact(x.astype(float)), dtype, name)


def test_the_second_slope_of_tanh_cancels_nowhere():
    x = both_signs([0, 1e-20, 1e-4, 0.9, 1.1, 12, 30, 200], "float32")
    ones = np.ones_like(x)
    (got,) = tw.grad(tw.grad(tw.op(lambda x: tw.tanh(x))), wrt="x").reference(x, ones, ones)
    assert_near(got, -2 * np.tanh(x.astype(float)) / np.cosh(x.astype(float)) ** 2, "float32")


angle = tw.op(lambda y, x: tw.arctan2(y, x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_arctan2_in_every_octant_and_on_every_edge(run, dtype):
    sizes = both_signs([0, 1e-30, 0.3, 1, 7, 1e30, np.inf, np.nan], dtype)
    y, x = sizes[:, None], sizes[None, :]
    got, want = run(angle, y, x), np.arctan2(y.astype(float), x.astype(float))
    assert_near(got, want, dtype, ulps=3)
    assert (np.signbit(got) == np.signbit(want))[want == want].all()


def test_the_slopes_of_arctan2_neither_overflow_nor_vanish(run_cpu_first):
    y, x = (grid.ravel() for grid in np.meshgrid(*[both_signs([0, 1e-30, 0.3, 7, 1e30], "float32")] * 2))
    squares = np.where((x == 0) & (y == 0), np.inf, x.astype(float) ** 2 + y.astype(float) ** 2)
    dy, dx = run_cpu_first(tw.grad(angle), y, x, np.ones_like(x))
    assert_near(dy, x / squares, "float32")
    assert_near(dx, -y / squares, "float32")


def test_functions_of_integers_give_the_floats_that_hold_them():
    functions = tw.op(lambda x: (tw.arctan2(x, x), tw.expm1(x), tw.rsqrt(x)))
    for integers, floats in {"int8": "float16", "int16": "float32", "int64": "float32"}.items():
        assert {y.dtype.name for y in tw.infer(functions, tw.spec((2,), integers))} == {floats}


def test_the_evaluator_doubts_an_angle_only_where_rounding_can_move_the_point_past_the_origin():
    program = program_of(tw.op(lambda a, b: tw.arctan2(a - b, b - a)), tw.spec((2,)), tw.spec((2,)))
    (want,), (bound,) = evaluate_with_tolerances(program, [np.float32([1, 3]), np.float32([1, 1])], {})
    assert mismatches(want + np.float32([3, 1e-5]), want, bound).tolist() == [False, True]


power = tw.op(lambda base, exponent: base**exponent)


def test_powers_at_zero_at_infinity_and_of_negative_bases(run):
    values = both_signs([0, 0.5, 1, 2, 3, np.inf, np.nan], "float32")
    base, exponent = values[:, None], values[None, :]
    assert_near(run(power, base, exponent), np.float_power(base, exponent), "float32")
    edges = np.float32([-np.inf, -0.0])
    assert str(run(power, edges, np.float32([0.5])).tolist()) == "[inf, 0.0]"
    assert str(run(power, edges, 0.5).tolist()) == "[nan, -0.0]"  # a square root, as NumPy's ** is


def test_the_slopes_of_a_power():
    base, exponent = np.float32([[0, 0, 0, 0, -2, 2, -1], [0, 1, 2, -1, 3, 3, 2**25]])
    d_base, d_exponent = tw.grad(power).reference(base, exponent, np.ones_like(base))
    assert_same(d_base, np.float32([0, 1, 0, -np.inf, 12, 12, -(2**25)]))
    assert_near(d_exponent, np.array([0, 0, 0, -np.inf, np.nan, 8 * math.log(2), np.nan]), "float32")


@pytest.mark.parametrize("dtype", ["int64", *[pytest.param(x, marks=pytest.mark.slow) for x in ("int8", "uint32")]])
def test_a_power_of_integers_is_exact(run, dtype):
    limits = np.iinfo(dtype)
    bases = [n for n in (0, 1, -1, 2, -3, 7, limits.max) if n >= limits.min]
    exponents = [n for n in (0, 1, 2, 21, 64, limits.max, -1, -2, limits.min) if n >= limits.min]
    want = [[pow(a, abs(n), 2**64) if n >= 0 or abs(a) == 1 else 0 for n in exponents] for a in bases]
    got = run(power, np.array(bases, dtype)[:, None], np.array(exponents, dtype))
    assert_same(got, np.array(want, np.uint64).astype(dtype))


def test_an_axis_as_an_exponent_does_not_wrap(run_cpu_first):
    powers = tw.op(lambda x: (tw.compute(300, lambda i: x[0] ** i), tw.compute(63, lambda i: 2**i)))
    narrow, wide = run_cpu_first(powers, np.uint8([2]))
    assert narrow.tolist() == [2**i % 256 for i in range(300)] and wide.tolist() == [2**i for i in range(63)]


def test_a_fixed_negative_power_of_an_integer_is_refused():
    with pytest.raises(tw.Error, match="cannot be raised to the power -1"):
        power.reference(np.int32([2]), -1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_integer_exponent_keeps_its_parity(run_cpu_first, dtype):
    @tw.op
    def signs(x, n):
        along = tw.compute(3, lambda i: x[0] ** (i + 2**24))
        return x**n, x ** (2**53 + 1), x**2049, along

    n = np.int64([2**24 + 1, 2**24 + 2, -(2**62) - 1, 3])
    loaded, *fixed, along = run_cpu_first(signs, np.array([-1], dtype), n)
    assert loaded.tolist() == [-1, 1, -1, -1] and along.tolist() == [1, -1, 1]
    assert [y.tolist() for y in fixed] == [[-1], [-1]]
