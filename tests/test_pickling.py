"""What users hold survives copy, pickle and the journey to another process. Specs are in dsl/test_spec.py."""

import copy
import functools
import multiprocessing
import operator
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

import tilewright as tw
from tests.processes import in_child
from tests.running import assert_same
from tests.support import ROOT
from tilewright import ops

X = np.float32([-1, 0, 2])


@tw.op
def scaled(x, *, by=3, then=lambda y: y):
    return then(x * by)


def plain_function(x):
    return x + 1


squared, successor = tw.op(lambda x: x * x), tw.op(plain_function)


class Namespace:
    @staticmethod
    @tw.op
    def negated(x):
        return -x


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


twins = pytest.mark.parametrize("twin", [copy.copy, copy.deepcopy, pickled])


@twins
def test_an_op_with_a_name_is_its_own_twin(twin):
    library = [getattr(module, name) for module in (ops, ops.compat) for name in module.__all__ if name != "compat"]
    for op in scaled, squared, successor, Namespace.negated, *library:
        assert twin(op) is op


@twins
def test_gradients_and_ops_without_a_name(twin):
    assert_same(twin(tw.grad(squared, wrt="x")).reference(X, X)[0], 2 * X * X)
    assert_same(twin(tw.grad(tw.grad(squared))).reference(X, X, X)[0], 2 * X * X)
    assert_same(twin(tw.op(plain_function)).reference(X), X + 1)
    assert_same(twin(tw.op(functools.partial(plain_function)))(X), X + 1)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda op: pickle.loads(cloudpickle.dumps(op))])
def test_a_local_op_that_calls_itself(twin):
    weights = tw.const([1.0, 2.0, 3.0])

    @tw.op
    def power(x, *, n=2):
        return power(x, n=n - 1) * weights if n else x

    power(X)
    assert_same(twin(power)(X), X * np.float32([1, 4, 9]))


@twins
def test_the_twin_of_a_schedule_goes_its_own_way(twin):
    schedule = tw.Schedule(tw.op(lambda x: x)).stage("rows").split("i", 4)
    other = twin(schedule)
    assert str(other) == str(schedule)
    assert str(other.unroll("i_inner")) != str(schedule) and str(other) == str(schedule.unroll("i_inner"))


@twins
def test_errors_and_verdicts(twin):
    with pytest.raises(tw.Error) as caught:
        tw.compile(scaled, X, schedule=tw.Schedule().unroll("j"))
    error, other = caught.value, twin(caught.value)
    assert (type(other), other.message, other.where) == (type(error), error.message, error.where)
    verdict = tw.validate(ops.matmul, X)
    assert not twin(verdict) and twin(verdict).reason == verdict.reason


def compile_and_call(op, described, constant, schedule):
    return tw.compile(op, described, constant, schedule=schedule), tw.infer(op, described, constant)


def test_a_forked_child_runs_and_compiles():
    kernel = tw.compile(scaled, X)
    kernel(X), scaled(X)
    results = in_child(lambda: (kernel(X), scaled(X), tw.compile(scaled, tw.spec("n"), by=5)))
    assert_same(np.stack([*results[:2], results[2](X)]), np.stack([3 * X, 3 * X, 5 * X]))


def test_everything_goes_to_a_spawned_worker_and_back(opencl):
    rows, schedule = tw.spec(("n", 3)), tw.Schedule().split("i0", 2)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for target in "cpu", opencl:
            assert_same(pool.apply(tw.compile(scaled, tw.spec("n"), target=target), [X]), 3 * X)
        assert_same(pool.apply(tw.grad(scaled), [X, X])[0], 3 * X)
        kernel, result = pool.apply(compile_and_call, [ops.add, rows, tw.const(X), schedule])
        with pytest.raises(tw.Error, match="no parameter 'bye'"):
            pool.apply(operator.call, [scaled, X], {"bye": 1})
    assert result == rows == kernel.inputs[0]
    assert_same(kernel(X[None]), 2 * X[None])


SCRIPT = """
import multiprocessing, pickle, subprocess, sys, cloudpickle, numpy as np, tilewright as tw

@tw.op
def doubled(x):
    return x * 2

if __name__ == "__main__":
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(doubled.reference, [np.int8([1])]), flush=True)
    elsewhere = "import pickle, sys, numpy; print(pickle.load(sys.stdin.buffer).reference(numpy.int8([2])))"
    subprocess.run([sys.executable, "-c", elsewhere], input=cloudpickle.dumps(doubled), check=True)
"""


def test_an_op_of_a_script_reaches_workers_with_and_without_the_script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["[2]", "[4]"], done.stderr
