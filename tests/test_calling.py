"""Calling an op directly."""

import gc
import os
import weakref

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tilewright import calling, kept, ops
from tilewright.dsl.handles import array_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup


@tw.op
def total(x):
    return tw.compute((), lambda: tw.sum(lambda i: x[i], over=x.shape[0]))


def test_a_first_call_looks_for_its_schedule_once(tmp_path):
    tw.Schedule().save(tmp_path / "s.toml", "another")
    with pytest.warns(UserWarning, match="no entry for total") as caught:
        assert total(np.ones(11, np.int32), schedule=tmp_path / "s.toml") == 11
    assert len(caught) == 1


X = np.arange(4, dtype=np.float32)


@pytest.fixture
def traces(monkeypatch):
    """The names of the ops that direct calls trace."""
    names, trace = [], calling.trace
    monkeypatch.setattr(calling, "trace", lambda of, *rest: names.append(of.name) or trace(of, *rest))
    return names


def traced_again(traces, call):
    """Whether repeating `call` traces."""
    call()
    traces.clear()
    call()
    return bool(traces)


def test_a_repeated_call_of_a_library_op_is_not_traced(traces, target):
    image, weights = np.ones((1, 1, 4, 4), np.float32), tw.const(np.ones((1, 1, 3, 3), np.float32))

    def call(x, **more):
        return ops.conv2d(x, weights, stride=(1, 2), padding=[1, 1], activation="relux", alpha=20.0, **more)

    assert not traced_again(traces, lambda: call(image, target=target))
    out = np.empty((1, 1, 4, 2), np.float32)
    assert call(3 * image, target=target, out=out) is out and not traces
    assert_same(out, np.minimum(np.float32([[[[12, 18], [18, 27], [18, 27], [12, 18]]]]), 20))


def test_gradients_device_arrays_and_scalars_are_repeated_too(traces, opencl):
    gradient, on_device = tw.grad(ops.relu), tw.to_device(X)
    assert not traced_again(traces, lambda: gradient(X, X))
    assert not traced_again(traces, lambda: ops.relu(on_device))
    assert_same(ops.relu(on_device).get(), ops.relu(X))
    assert not traced_again(traces, lambda: ops.add(X, np.float32(1)))
    assert_same(ops.add(X, np.float32(5)), X + 5)
    assert not traces


def test_equal_values_of_different_kinds_are_different_calls():
    times = tw.op(lambda x, *, by: x * (by[0] if isinstance(by, list | tuple) else by))
    x = np.int8([1, 2])
    for by in 2 * [1, 1.0, 0.0, -0.0, np.int16(1), np.int8(1), (1,), (1.0,), [-0.0], [0.0]]:
        got, want = times(x, by=by), times.reference(x, by=by)
        assert (got.dtype, got.tobytes()) == (want.dtype, want.tobytes())


def test_arrays_reach_their_own_inputs_however_they_are_passed(traces):
    def minus(a, b=X):
        return a - b

    op, y = tw.op(minus), 3 * X
    for _ in range(2):
        assert_same(op(X, X), 0 * X)
        assert_same(op(y, X), 2 * X)
        assert_same(op(b=y, a=X), -2 * X)
        assert_same(op(X), 0 * X)
        assert_same(op(y), 2 * X)
        assert_same(op(X[:2], y[:2].astype("float64")), -2 * X[:2].astype("float64"))
    assert not traced_again(traces, lambda: ops.multiply(y, y))


def test_an_array_among_the_attributes_counts_by_its_contents():
    op, table = tw.op(lambda x, *, table: x + tw.const(table)), X.copy()
    for _ in range(2):
        table += 1
        assert_same(op(X, table=table), X + table)
        assert_same(op(table, table=table), 2 * table)


def test_a_function_among_the_attributes_is_watched(traces):
    op, state = tw.op(lambda x, *, then: then(x)), [2]

    def scale(x):
        return x * state[0]

    assert not traced_again(traces, lambda: (op(X, then=scale), op(X, then=tw.sqrt)))
    state[0] = 3
    assert_same(op(X, then=scale), 3 * X)


def test_an_op_that_changes_its_own_state_is_traced_each_time():
    factors = [2, 3]
    op = tw.op(lambda x: x * factors.pop())
    assert_same(op(X), 3 * X)
    factors.append(3)
    assert_same(op(X), 3 * X)
    assert_same(op(X), 2 * X)


def test_an_op_in_doubt_is_traced_each_time(tmp_path):
    path = tmp_path / "factor"
    op = tw.op(lambda x: x * int(path.read_text()))
    for factor in 2, 2, 3:
        path.write_text(str(factor))
        assert_same(op(X), factor * X)


def test_an_edit_of_a_schedule_is_noticed(traces, tmp_path):
    path, schedule = tmp_path / "s.toml", tw.Schedule(total).split("i", 2)
    schedule.save(path)
    for given in path, str(path), schedule:
        assert not traced_again(traces, lambda given=given: total(X, schedule=given))
    before = path.stat()
    path.write_text(path.read_text().replace('"i"', '"j"'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for given in path, schedule.unroll("j"):
        with pytest.raises(tw.Error, match="'j'"):
            total(X, schedule=given)


@pytest.mark.parametrize("moved", [False, True], ids=["written", "in another cache"])
def test_a_new_tuned_result_is_noticed(moved, traces, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    assert not traced_again(traces, lambda: total(X))
    if moved:
        monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "another"))
    tw.Schedule(total).unroll(tmp_path.name).save(lookup.tuned_path("total", resolve_target("cpu")))
    with pytest.warns(UserWarning, match=f"'{tmp_path.name}'"):
        assert total(X) == 6


def test_kept_kernels_are_bounded_in_bytes_and_the_one_in_use_stays(traces, monkeypatch):
    monkeypatch.setattr(kept, "MOST_BYTES", 8 << 20)
    first = tw.op(lambda x, w: tw.compute(x.shape, lambda i: x[i] + w[i * 1000]))
    data, constants = [], []
    for step in range(5):
        constants.append(tw.const(np.full(1 << 18, step, np.float32)))
        data.append(weakref.ref(array_of(constants[-1]).data))
        assert_same(first(X, constants[-1]), X + step)
        ops.relu(X)
    assert traces.count("relu") <= 1
    assert_same(first(X, constants[0]), X)  # its kernel has gone, and is made again
    constants.clear()
    gc.collect()
    assert [each() is not None for each in data] == [True, False, False, False, True]


def test_a_kernel_larger_than_the_bound_is_kept_until_the_next(traces, monkeypatch):
    monkeypatch.setattr(kept, "MOST_BYTES", 0)
    op = tw.op(lambda x: x - 77)
    assert not traced_again(traces, lambda: op(X))
