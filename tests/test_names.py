"""The names that the compiler makes up, and the names that the package shows."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.declare import program_of
from tilewright.dsl.fingerprint import structure
from tilewright.dsl.names import Names


def test_a_repeat_gets_the_first_free_number():
    names = Names(["x", "x_3"])
    assert [names.fresh(wanted) for wanted in ("x", "x", "y", "x_2", "x")] == ["x_2", "x_4", "y", "x_2_2", "x_5"]


def test_a_parameter_may_be_named_like_one_of_many():
    @tw.op
    def total(x0, *x):
        return sum(x, x0)

    assert total.reference(np.int32([1]), np.int32([10]), np.int32([100])).tolist() == [111]


def shown(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_modules_show_their_public_names_alone():
    for module in (tw, ops, ops.compat):
        assert shown(module) == set(module.__all__)


def test_objects_show_their_public_names_alone():
    described = {"shape", "ndim", "dtype", "scale", "zero_point", "axis"}
    assert shown(tw.spec((2,))) == described
    assert shown(tw.const([1.0])) == described | {"get", "astype", "quantised"}
    assert shown(ops.relu) == {"reference"}


@pytest.mark.parametrize("name", [name for name in tw.__all__ if name.islower()])
def test_options_are_keyword_only(name):
    parameters = inspect.signature(getattr(tw, name)).parameters.values()
    positional = {p.name for p in parameters if p.default is not p.empty and p.kind is not p.KEYWORD_ONLY}
    assert positional <= {"spec": {"dtype"}, "require": {"message"}, "to_device": {"target"}}.get(name, set())


def test_the_name_of_a_constant_does_not_depend_on_other_ops():
    first, second = tw.const([1.0]), tw.const([2.0])
    one, both = tw.op(lambda x: x + second), tw.op(lambda x: x * first + second)
    before, _, after = (structure(program_of(op, tw.spec((1,)))) for op in (one, both, one))
    assert before == after


def test_the_manual_has_every_public_name():
    manual = "\n".join(page.read_text("utf-8") for page in (Path(__file__).parent.parent / "docs").glob("*.md"))
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    public = {*tw.__all__, *ops.__all__, *ops.compat.__all__, *shown(tw.Kernel), *shown(tw.Schedule), *shown(tw.Tensor)}
    assert public - quoted == set()
