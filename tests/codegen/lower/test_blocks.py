"""A float sum stays within 100 * eps * sum(abs(terms)), in every form and under any schedule."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.fuzz.case import Case, compiled, traced
from tilewright import ops
from tilewright.codegen.lower.blocks import chain, next_level
from tilewright.compiler import compile_program
from tilewright.dsl.analysis import Role
from tilewright.dsl.index import fresh_var, size_var
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.plan.loops import Loop

EPS = float(np.finfo("float32").eps)


def assert_accurate(got, terms, axis=None):
    want = terms.sum(axis, dtype=np.longdouble)
    eps = float(np.finfo(terms.dtype).eps)
    assert np.all(np.abs(got - want) <= 100 * eps * np.abs(terms).sum(axis, dtype=float)), (got, want)


def worst_terms(count, dtype="float32"):
    """Each term after the first is just too small to change it."""
    terms = np.full(count, np.finfo(dtype).eps * 0.499, dtype)
    terms[0] = 1
    return terms


@tw.op
def total(x):
    return tw.sum(lambda r: x[r], x.shape[0])


S = tw.Schedule
SCHEDULES = {
    "default": None,
    "plain": S().stage("out"),
    "unrolled": S().split("r", 300).unroll("r_inner"),
    "long blocks": S().split("r", 5000).accumulate("r_inner"),
    "short blocks": S().split("r", 3).accumulate("r_inner"),
    "lanes": S().split("r", 2).vectorize("r_inner"),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_worst_terms_under_any_schedule(name, target):
    kernel = tw.compile(total, tw.spec(("n",)), schedule=SCHEDULES[name], target=target)
    for count in 1, 203, 4000, 1_000_003:
        for terms in worst_terms(count), np.full(count, 0.1, "float32"):
            assert_accurate(kernel(terms), terms)


@pytest.mark.parametrize(("count", "dtype"), [(199, "float32"), (1009, "float32"), (20_000, "float64")])
def test_fixed_lengths(count, dtype):
    terms = worst_terms(count, dtype)
    assert_accurate(total(terms, schedule=SCHEDULES["plain"]), terms)


def test_a_short_sum_has_one_accumulator():
    assert tw.compile(total, tw.spec((198,)), schedule=SCHEDULES["plain"]).source("loops").count("allocate") == 1


@pytest.mark.parametrize(("room", "length"), [(198, 128), (198 * 2**13, 2**20), (2**20 + 3, 2**19), (2**20 + 4, 2**20)])
def test_a_sum_of_unknown_length_takes_the_longest_power_of_two_that_leaves_room_to_compensate(room, length):
    level = next_level([Loop(fresh_var("r"), size_var("n").index, Role.TERM, (0,))], True, room)
    assert level.compensated and chain(level.inner) == length


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3e38])
def test_compensation_keeps_infinities(special):
    terms = np.ones(50_000, "float32")
    terms[[10, 20_000]] = special
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(total(terms, schedule=SCHEDULES["plain"]), terms.sum())


@pytest.mark.parametrize("schedule", [None, SCHEDULES["plain"]], ids=["default", "plain"])
def test_the_variance_of_an_image(schedule, target):
    @tw.op
    def variance(x):
        n = x.shape[0] * x.shape[1]
        return tw.sum(lambda i, j: x[i, j] * x[i, j], x.shape) / n - (tw.sum(lambda i, j: x[i, j], x.shape) / n) ** 2

    image = np.random.default_rng(0).integers(180, 220, (2160, 3840)).astype("float32")
    assert variance(image, schedule=schedule, target=target) == pytest.approx(image.var(dtype=float), rel=1e-3)


def test_nested_sums(target):
    nested = tw.op(lambda x: tw.sum(lambda c: tw.sum(lambda i: x[c, i], x.shape[1]), x.shape[0]))
    terms = np.full((2, 1_000_000), 0.1, "float32")
    assert_accurate(nested(terms, target=target), terms)


def test_a_product_with_a_long_depth(target):
    a = np.tile(worst_terms(4608), (24, 1))
    assert_accurate(ops.matmul(a, np.ones((4608, 32), "float32"), target=target), a[:, :, None], axis=1)


def test_the_gradient_of_a_bias_that_is_used_twice(target):
    both = tw.op(lambda x, b: (x + b, x - 2 * b))
    dy = np.full((2, 500_000), 0.1, "float32")
    (db,) = tw.grad(both, wrt="b")(dy, np.ones((2, 1), "float32"), dy, dy, target=target)
    np.testing.assert_allclose(db, -dy.sum(1, float, keepdims=True), rtol=300 * EPS)


def test_a_scatter_whose_targets_cannot_be_solved_for(target):
    clamped = tw.op(lambda x: tw.scatter(2, x.shape, lambda r: tw.minimum(r, 1), lambda r: x[r]))
    terms = np.full(1_000_000, 0.1, "float32")
    assert_accurate(clamped(terms, target=target)[1], terms[1:])


@pytest.mark.slow
def test_a_hundred_million_terms(target):
    many = tw.op(lambda x: tw.sum(lambda r: x[r % 2], 10**8))
    got = many(np.full(2, 0.1, "float32"), target=target, schedule=SCHEDULES["plain"])
    assert got == pytest.approx(1e8 * float(np.float32(0.1)), rel=100 * EPS)


def test_a_gpu_keeps_the_outer_totals_of_a_large_tile_out_of_its_registers(opencl):
    gpu = replace(resolve_target("opencl"), is_gpu=True)
    directives = """stages.out = [
      { reorder = ["r", "j"] }, { unroll = "j" }, { bind = "i", to = "item" },
    ]"""
    source = """def fuzzed(x):
        return tw.compute(x.shape[::2], lambda i, j: tw.sum(lambda r: x[i, r, j], 1000))"""
    for columns in 8, 32:
        case = Case(source, [((2, 1000, columns), "float32", False)], stages=directives, target="opencl")
        program, (x,) = traced(case)
        kernel = compile_program(program, gpu, compiled(case, program)[1], "test")
        assert ("volatile" in kernel.source("opencl")) == (columns == 32)
        x = np.full_like(x, 0.1)
        assert_accurate(kernel(x), x, axis=1)
