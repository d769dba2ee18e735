"""What the analysis says of a stage comes from its indices alone."""

import pytest

import tilewright as tw
from tilewright.compiler import graph_of
from tilewright.declare import program_of
from tilewright.dsl.analysis import Analysis, Role, Walk, factors_in, motion
from tilewright.runtime.target_names import resolve_target

MATRIX, POSITIONS = tw.spec((6, 8)), tw.spec((8,), "int32")


def last_stage(definition, *specs):
    return graph_of(program_of(tw.op(definition), *specs), resolve_target("cpu"), {}, "exact").stages[-1]


def roles(stage):
    return {var.name: role for var, role in Analysis(stage).roles.items()}


def test_a_sum_of_products():
    stage = last_stage(lambda a: tw.compute((6, 6), lambda i, j: tw.sum(lambda k: a[i, k] * a[j, k], 8)), MATRIX)
    assert roles(stage) == {"i": Role.POINT, "j": Role.POINT, "k": Role.TERM}
    assert {read.array.name for read in factors_in(stage.reduction).sources} == {"a"}


def test_a_maximum_of_products_is_none():
    stage = last_stage(lambda a: tw.compute((6, 6), lambda i, j: tw.max(lambda k: a[i, k] * a[j, k], 8)), MATRIX)
    assert factors_in(stage.reduction) is None


def test_the_axis_that_loads_a_target_is_a_term():
    def place(x, at):
        return tw.scatter((6, 5), over=x.shape, at=lambda i, j: (i, at[j]), value=lambda i, j: x[i, j])

    assert roles(last_stage(place, MATRIX, POSITIONS)) == {"i": Role.POINT, "j": Role.TERM}


@pytest.mark.parametrize(("shift", "role"), [(0, Role.POINT), (1, Role.COUPLED)])
def test_cells_that_read_each_other_are_coupled(shift, role):
    def running(x):
        return tw.scan(x.shape, lambda prev, t, j: prev[(j + shift) % 8 if shift else j] + x[t, j], axis=0, init=0.0)

    stage = last_stage(running, MATRIX)
    assert roles(stage) == {"t": Role.STEP, "j": role}
    assert (Analysis(stage).running_total is None) == bool(shift)


@pytest.mark.parametrize(
    ("read", "walk", "step"),
    [
        (lambda x, at, i: x[2, i], Walk.DENSE, 1),
        (lambda x, at, i: x[2, tw.maximum(i - 1, 0)], Walk.DENSE, 1),
        (lambda x, at, i: x[i, 7 - i], Walk.STRIDED, 7),
        (lambda x, at, i: x[1, 1] * i, Walk.INVARIANT, 0),
        (lambda x, at, i: x[0, i * i // 4], Walk.IRREGULAR, None),
        (lambda x, at, i: x[0, at[i]], Walk.LOADED, None),
    ],
)
def test_how_a_read_moves(read, walk, step):
    stage = last_stage(lambda x, at: tw.compute((6,), lambda i: read(x, at, i)), MATRIX, POSITIONS)
    found = motion(next(each for each in stage.reads if each.array.name == "x"), stage.axes[0].var)
    assert (found.walk, found.step and found.step.constant) == (walk, step)


def test_the_name_of_an_axis_changes_no_schedule():
    def named(x):
        return tw.compute((64, 2), lambda c, c_phase: tw.sum(lambda r: x[c + r, c_phase], 3))

    def plain(x):
        return tw.compute((64, 2), lambda c, other: tw.sum(lambda r: x[c + r, other], 3))

    first, second = (tw.compile(tw.op(op), tw.spec((66, 2))).source("loops") for op in (named, plain))
    assert first.replace("c_phase", "other") == second
