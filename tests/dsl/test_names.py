"""The names that the compiler makes up."""

import numpy as np

import tilewright as tw
from tilewright.declare import program_of
from tilewright.dsl.digest import digest
from tilewright.dsl.names import Names


def test_a_repeat_gets_the_first_free_number():
    names = Names(["x", "x_3"])
    assert [names.fresh(wanted) for wanted in ("x", "x", "y", "x_2", "x")] == ["x_2", "x_4", "y", "x_2_2", "x_5"]


def test_a_parameter_may_be_named_like_one_of_many():
    @tw.op
    def total(x0, *x):
        return sum(x, x0)

    assert total.reference(np.int32([1]), np.int32([10]), np.int32([100])).tolist() == [111]


def test_the_name_of_a_constant_does_not_depend_on_other_ops():
    first, second = tw.const([1.0]), tw.const([2.0])
    one, both = tw.op(lambda x: x + second), tw.op(lambda x: x * first + second)
    before, _, after = (digest(program_of(op, tw.spec((1,)))) for op in (one, both, one))
    assert before == after
