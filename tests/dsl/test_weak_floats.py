"""Float arithmetic on literals, sizes and axes takes the precision of the tensor that it meets."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.running import Runner, assert_same
from tilewright.declare import program_of
from tilewright.dsl.digest import digest
from tilewright.dsl.expr import walk
from tilewright.dsl.tensors import expressions, topological

N = 7
# For the axis i and the size n: as an op writes it, and in Python's own float64.
FORMULAS = {
    "a literal times a size": (lambda i, n: 0.1 * n, lambda i: 0.1 * N),
    "a choice": (lambda i, n: tw.where(i < 3, 0.1, 0.2), lambda i: 0.1 if i < 3 else 0.2),
    "a choice on a size": (lambda i, n: tw.where(n > 3, 0.1, 0.2), lambda i: 0.1),
    "a root": (lambda i, n: 1 / tw.sqrt(n), lambda i: 1 / math.sqrt(N)),
    "a quotient": (lambda i, n: i / n, lambda i: i / N),
    "a function of a literal": (lambda i, n: tw.exp(0.1), lambda i: math.exp(0.1)),
    "a power": (lambda i, n: 10000.0 ** (-i / n), lambda i: 10000.0 ** (-i / N)),
    "a whole power": (lambda i, n: (-0.9) ** i + (0.1 * n) ** 2, lambda i: (-0.9) ** i + (0.1 * N) ** 2),
    "a clip": (lambda i, n: -tw.clip(0.1 * i, 0.15, 0.45), lambda i: -min(max(0.1 * i, 0.15), 0.45)),
    "a remainder": (lambda i, n: 0.3 * i % 0.7, lambda i: 0.3 * i % 0.7),
    "an angle": (lambda i, n: tw.arctan2(i, n), lambda i: math.atan2(i, N)),
    "a condition as a factor": (lambda i, n: (i < 3) * 0.1, lambda i: (i < 3) * 0.1),
    "a checked value": (lambda i, n: tw.checked(0.1 * n, i < n, "no"), lambda i: 0.1 * N),
    "a sum": (lambda i, n: tw.sum(lambda r: 1 / (r + 3), n), lambda i: sum(1 / (r + 3) for r in range(N))),
    "a maximum": (lambda i, n: tw.max(lambda r: 0.1 * r, n), lambda i: 0.1 * (N - 1)),
}


@tw.op
def scaled(x, other=None):
    (n,) = x.shape
    return [tw.compute(n, lambda i: x[i] * formula(i, n)) for formula, _ in FORMULAS.values()]  # noqa: B023


def dtypes_used(op, *specs):
    arrays = topological(program_of(op, *specs).outputs)
    return {node.dtype.name for array in arrays for node in walk(*expressions(array))}


def assert_scaled(results, dtype):
    for (name, (_, exact)), got in zip(FORMULAS.items(), results, strict=True):
        assert got.dtype == dtype, name
        tolerance = 4 * float(np.finfo(dtype).eps)
        np.testing.assert_allclose(got, list(map(exact, range(N))), rtol=tolerance, atol=tolerance / 4, err_msg=name)


@pytest.mark.parametrize("size", [N, "n"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_each_formula_has_the_dtype_and_the_precision_that_it_meets(dtype, size):
    assert_scaled(Runner("reference").compiled(scaled, tw.spec((size,), dtype))(np.ones(N, dtype)), dtype)


@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=pytest.mark.slow), "float64"])
def test_kernels_agree(run_cpu_first, dtype):
    assert_scaled(run_cpu_first.compiled(scaled, tw.spec(("n",), dtype))(np.ones(N, dtype)), dtype)


def test_float64_is_found_among_inputs_of_other_floats():
    kernel = Runner("reference").compiled(scaled, tw.spec(("n",), "float64"), tw.spec((1,)))
    assert_scaled(kernel(np.ones(N), np.float32([0])), "float64")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_narrower_floats_never_need_float64(dtype):
    assert "float64" not in dtypes_used(scaled, tw.spec(("n",), dtype))


def test_float32_is_traced_as_if_each_part_had_been_converted():
    plain = tw.op(lambda x: tw.compute(x.shape, lambda i: x[i] * tw.sqrt(0.1 * i / x.shape[0])))
    converted = tw.op(
        lambda x: tw.compute(x.shape, lambda i: x[i] * tw.sqrt(np.float32(0.1) * i.astype("float32") / x.shape[0]))
    )
    assert digest(program_of(plain, tw.spec(("n",)))) == digest(program_of(converted, tw.spec(("n",))))


def test_asking_for_float64_gives_all_of_its_digits(run_cpu_first):
    @tw.op
    def asked(x):
        (n,) = x.shape
        return (
            tw.compute(1, lambda i: (0.1 * n).astype("float64")),
            tw.compute(1, lambda i: np.float64(1) * (0.1 * n)),
            tw.compute(1, lambda i: tw.sum(lambda r: 0.1, n, dtype="float64")),
            tw.compute(1, lambda i: tw.max(lambda r: 0.1 * (r + 1), n, dtype="float64")),
            tw.scatter(1, n, at=lambda r: 0, value=lambda r: 0.1 * n / n, dtype="float64"),
            tw.scatter(1, n, at=lambda r: 0, value=lambda r: x[r], init=0.1 * n, dtype="float64"),
            tw.scatter(1, n, at=lambda r: x[r].astype("int32"), value=lambda r: x[r], init=0.1 * n, dtype="float64"),
        )

    results = run_cpu_first.compiled(asked, tw.spec(("n",)))(np.zeros(N, np.float32))
    np.testing.assert_allclose(np.concatenate(results), 0.7, rtol=1e-15)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_choice_between_literals_on_whole_tensors(dtype):
    @tw.op
    def choose(x, mask, at):
        factors = tw.where(mask, 0.1, 0.2)
        return x * factors, x * (factors / 2), tw.compute(2, lambda i: x[i] * factors[at[i]]), factors

    whole, halved, loaded, alone = choose.reference(np.ones(2, dtype), np.array([True, False]), np.int32([1, 0]))
    assert_same(whole, np.array([0.1, 0.2], dtype))
    assert_same(halved, np.array([0.05, 0.1], dtype))
    assert_same(loaded, np.array([0.2, 0.1], dtype))
    assert_same(alone, np.float32([0.1, 0.2]))


def test_a_mask_times_a_literal_loses_no_digits_beside_float64():
    leaky = tw.op(lambda x: (x * ((x > 0) + 0.1 * (x <= 0)), (x > 0) * 0.1))
    values, alone = leaky.reference(np.float64([-1, 1]))
    assert values.tolist() == [-0.1, 1] and alone.dtype == np.float32


def test_what_is_stored_or_converted_as_float32_stays_so():
    @tw.op
    def narrowed(x):
        table = tw.compute(1, lambda i: 0.1 + i)
        return x * table, x * tw.where(x > 0, 0.1, 0.2).astype("float32"), x * tw.abs(0.1).astype("float32")

    assert np.concatenate(narrowed.reference(np.ones(1))).tolist() == [float(np.float32(0.1))] * 3


def test_an_index_and_its_fraction_come_from_the_same_position():
    @tw.op
    def resample(x):
        def between(i):
            position = 0.29 * i  # just under 29 at i = 100, but not in float32
            low = tw.floor(position).astype("int32")
            return x[low].astype("float64") + position % 1 * (x[low + 1] - x[low]).astype("float64")

        return tw.compute(101, between)

    np.testing.assert_allclose(resample.reference(np.arange(32, dtype=np.float32)), 0.29 * np.arange(101), rtol=1e-15)


@pytest.mark.parametrize("size", [100_000, "n"])
def test_float16_does_not_overflow_on_an_axis_or_a_size(run_cpu_first, size):
    @tw.op
    def large(x):
        (n,) = x.shape
        formulas = (
            lambda i: x[i] / n,
            lambda i: x[i] / (0.9 * n),
            lambda i: x[i] * (i / n),
            lambda i: i / x[i],
            lambda i: (n - x[i] * 60) * (x[i] < n),
        )
        return [tw.compute(n, formula) for formula in formulas]

    results = run_cpu_first.compiled(large, tw.spec((size,), "float16"))(np.full(100_000, 1000, np.float16))
    for got, want in zip(results, [0.01, 1 / 90, 1000, 100, 40_000], strict=True):
        assert got.dtype == np.float16 and got[-1] == pytest.approx(want, rel=1e-3)


def test_in_float16_a_symbolic_size_gives_what_a_fixed_one_does():
    x = np.random.default_rng(0).standard_normal(3001).astype(np.float16)
    op = tw.op(lambda x: (x * (0.1 * x.shape[0]), x / x.shape[0]))
    for got, want in zip(Runner("reference").compiled(op, tw.spec(("n",), "float16"))(x), op.reference(x), strict=True):
        assert_same(got, want)


def test_a_sum_rounds_no_float16_product_with_an_axis():
    moment = tw.op(lambda x: tw.sum(lambda r: x[r] * r, x.shape, dtype="float32"))
    assert moment.reference(np.full(101, 1001, np.float16)) == 1001 * 5050


def test_a_gradient_has_the_same_precision():
    op = tw.op(lambda x: x * (0.1 * x.shape[0]) * tw.where(x > 0, 0.1, 0.2))
    kernel = Runner("reference").compiled(tw.grad(op), *[tw.spec(("n",), "float64")] * 2)
    np.testing.assert_allclose(kernel(np.ones(N), np.ones(N))[0], 0.07, rtol=1e-15)
