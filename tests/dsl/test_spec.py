"""Specs and constants survive copy and pickle."""

import copy
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tilewright import ops

twins = pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "deepcopy", "pickle"]
)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@twins
def test_the_twin_of_a_spec_is_equal_to_it(twin):
    derived = tw.infer(ops.max_pool2d, tw.spec(("n", 3, "h", 8)), kernel=3, stride=2)
    for described in tw.spec(("n", 3)), tw.spec(()), derived, tw.spec((2,), "int8", scale=[1, 2], axis=0):
        assert twin(described) == described and hash(twin(described)) == hash(described)


@twins
def test_the_twin_of_a_spec_has_the_same_sizes(twin, tmp_path):
    rows = tw.spec(("n", 3))
    tw.compile(ops.concat, rows, twin(rows)).save(tmp_path / "k.twk")
    assert_same(tw.load(tmp_path / "k.twk")(X, X + 1), np.concatenate([X, X + 1]))
    assert tw.infer(ops.add, twin(tw.spec((1, 3))), rows) == rows


@twins
def test_the_twin_of_a_constant_has_its_values_and_broadcasts(twin):
    row = twin(tw.const(X[:1]))
    assert_same(ops.add(X, row), X + X[:1])
    assert_same(tw.op(lambda x: x + row).reference(X), X + X[:1])
    assert twin(tw.const(np.int8([1]), scale=0.5)).scale == 0.5


def test_tensors_and_elements_can_be_copied_inside_an_op():
    @tw.op
    def doubled(x):
        same, successor = copy.deepcopy([x, x + 1])
        return tw.compute(x.shape, lambda i, j: copy.deepcopy(same[i, j]) + successor[i, j])

    assert_same(doubled.reference(X), 2 * X + 1)
