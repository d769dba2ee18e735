"""The search of rewrites and layouts."""

import numpy as np
from numpy.testing import assert_allclose

import tilewright as tw
from tests.tuning.test_budget import task_of
from tilewright import ops
from tilewright.compiler import compile_program
from tilewright.schedules.directives import Innermost
from tilewright.tuning.problem import Outcome

random = np.random.default_rng(0)
WEIGHTS = [tw.const(random.standard_normal((16, 16, 3, 3), np.float32)) for _ in range(2)]
IMAGE = random.standard_normal((1, 16, 14, 14), np.float32)


@tw.op
def two_layers(x):
    return ops.conv2d(ops.conv2d(x, WEIGHTS[0]), WEIGHTS[1])


def variants_of(task):
    return list(iter(lambda: task.rewrites.search.propose(hurry=True), None))


def layouts(directives):
    return [each.dimension for listed in directives.values() for each in listed if isinstance(each, Innermost)]


def assert_right(task, directives):
    kernel = compile_program(task.program, task.target, directives, "test")
    assert_allclose(kernel(IMAGE), two_layers.reference(IMAGE), 1e-4, 1e-3)


def test_each_variant_stores_the_intermediate_differently():
    task = task_of(two_layers, IMAGE)
    variants = variants_of(task)
    found = [tuple(layouts(each.directives)) for each in [task.fallback, *variants]]
    assert len(found) == len(set(found)) == 3 and () in found
    for each in variants:
        assert_right(task, each.directives)


def test_only_a_variant_that_won_is_a_challenger_and_it_takes_the_tuned_choices():
    task = task_of(two_layers, IMAGE)
    winner, loser = variants_of(task)
    task.rewrites.record(loser.pick, task.rewrites.scaled(loser.pick, Outcome("ok", 2.0, beside=2.0)))
    assert not task.challengers()

    task.rewrites.record(winner.pick, task.rewrites.scaled(winner.pick, Outcome("ok", 3.0, beside=4.0)))
    untuned = [each.directives for each in task.challengers()]  # on some CPUs, the usual choices make a second
    assert untuned[0] == winner.directives
    assert all(layouts(each) == layouts(winner.directives) for each in untuned)

    for unit in task.units:
        for seconds in (2.0, 1.0):
            unit.record(unit.search.propose(hurry=True).pick, Outcome("ok", seconds))
    usual, plain, tuned = [each.directives for each in task.challengers()]
    assert layouts(usual) != layouts(plain) == layouts(tuned) and plain == winner.directives and tuned not in untuned
    assert_right(task, tuned)
