"""Ops at and past the limits."""

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.samples import chain
from tests.running import assert_same
from tests.support import calls_made
from tilewright.dsl import limits

ROW = tw.spec((40,), "int32")


@tw.op
def nested(x, *, depth):
    def element(i):
        value = x[i]
        for _ in range(depth):
            value = value + x[i]
        return value

    return tw.compute(x.shape, element)


def test_an_expression_just_under_the_limit_compiles(target):
    depth = limits.MAX_EXPRESSION_DEPTH - 5
    x = np.arange(5, dtype=np.int32)
    assert_same(nested(x, depth=depth, target=target), x * (depth + 1))


@tw.op
def copy(x):
    return tw.compute(x.shape, lambda *at: x[at])


def compile_copy(shape, schedule=None):
    return tw.compile(copy, tw.spec(shape, "float32"), schedule=schedule)


def deepened(value):
    while True:
        value = value * 3 + 1


def compile_scan(shape, change=lambda value: value, schedule=None):
    def running(x):
        return tw.scan(shape, lambda prev, *at: change(prev[at[:-1]] + x[0]))

    return tw.compile(tw.op(running), ROW, schedule=schedule)


@tw.op
def deep_combiner(x):
    return tw.compute(1, lambda i: tw.reduce(lambda r: x[r], 40, combine=lambda a, b: deepened(a + b), init=0))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: compile_copy((1,) * (limits.MAX_RANK + 1)), str(limits.MAX_RANK)),
        (lambda: compile_copy((limits.MAX_EXTENT + 1,)), "size"),
        (lambda: compile_copy((2**40, 2**40)), "elements"),
        (lambda: tw.compile(chain, tw.spec((), "int32"), length=10**9), f"more than {limits.MAX_STAGES} stages"),
        (lambda: tw.compile(nested, ROW, depth=10**9), f"nested over {limits.MAX_EXPRESSION_DEPTH} deep"),
        (lambda: compile_copy((10**9,), tw.Schedule().unroll("i0")), f"limit of {limits.MAX_UNROLLED_STATEMENTS}"),
        (lambda: compile_copy((10**9,), tw.Schedule().vectorize("i0")), f"limit of {limits.MAX_VECTOR_LANES}"),
        (lambda: compile_copy((99, 99), tw.Schedule().unroll("i0").unroll("i1")), "9801 at once"),
        (lambda: compile_scan((1,) * (limits.MAX_RANK + 1)), str(limits.MAX_RANK)),
        (lambda: compile_scan((2**40, 2**40)), "elements"),
        (lambda: compile_scan((4,), deepened), "nested over"),
        (lambda: compile_scan((10**9,), schedule=tw.Schedule().unroll("i0")), "1000000000 at once"),
        (lambda: tw.compile(deep_combiner, ROW), "nested over"),
    ],
    ids=[
        *["rank", "extent", "elements", "stages", "depth", "unroll", "lanes", "unroll twice"],
        *["scan rank", "scan elements", "scan depth", "scan unroll", "combiner depth"],
    ],
)
def test_past_a_limit_the_refusal_is_short_and_early(action, message):
    def refused():
        with pytest.raises(tw.Error, match=message) as error:
            action()
        assert len(error.value.message) < 300

    assert calls_made(refused) < 5_000_000


def test_the_greatest_rank_works(target):
    x = np.arange(16, dtype=np.float32).reshape((2, 1, 1, 1) * (limits.MAX_RANK // 4))
    assert_same(copy(x, target=target), x)
