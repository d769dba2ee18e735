"""Tuned entries that outlive the names, the directives or the definition that they were made for."""

import dataclasses
import warnings

import numpy as np
import pytest

import tilewright as tw
from tilewright import compiler, ops
from tilewright.declare import program_of
from tilewright.dsl.digest_1 import digest_1
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup
from tilewright.schedules.directives import Unroll
from tilewright.schedules.file import Entry, Pick, format_schedule, read_schedules
from tilewright.schedules.update import write_entry
from tilewright.tuning.task import Task, Workload

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CPU = resolve_target("cpu")
A = np.arange(24 * 24, dtype=np.float32).reshape(24, 24) % 5


@tw.op
def matmul(a, b):
    return tw.compute(a.shape, lambda i, j: tw.sum(lambda k: a[i, k] * b[k, j], 24))


def tuned(op, *tensors, **attributes):
    """An entry as the tuner writes one, which differs from the default in one choice for each stage."""
    program, stages, picks = program_of(op, *tensors, **attributes), {}, {}
    for stage, (sketch, *_) in compiler.tunable(program, CPU):
        others = ({**sketch.default, key: value} for key, values in sketch.space.items() for value in values)
        choices = next(c for c in others if sketch.directives(c) not in (None, sketch.directives(sketch.default)))
        stages |= sketch.directives(choices)
        picks[stage.name] = Pick(sketch.name, choices)
    return Entry(program.name, stages, lookup.match_of(program, CPU, "exact"), 1.0, picks)


def of_release_1(entry, structure="0123456789abcdef0123", **changes):
    return dataclasses.replace(entry, match=dataclasses.replace(entry.match, structure=structure, **changes))


def broken(entry):
    return dataclasses.replace(entry, stages={"out": (Unroll("gone"),)})


@pytest.fixture
def use(tmp_path):
    """Compiles with a file that holds one entry. Returns the kernel, with the directives that it got."""

    def run(entry, op, *tensors, **attributes):
        (tmp_path / "mine.toml").unlink(missing_ok=True)
        write_entry(tmp_path / "mine.toml", entry)
        kernel = tw.compile(op, *tensors, schedule=tmp_path / "mine.toml", **attributes)
        (tmp_path / "used.toml").write_text(kernel.source("schedule"))
        return kernel, read_schedules(tmp_path / "used.toml")[0].stages

    return run


def test_directives_that_no_longer_fit_are_replayed_from_the_choices(use):
    entry = tuned(matmul, A, A)
    with pytest.warns(lookup.ScheduleWarning, match="choices are replayed.*gone"):
        kernel, used = use(broken(entry), matmul, A, A)
    assert used == entry.stages
    np.testing.assert_array_equal(kernel(A, A), A @ A)
    (pick,) = entry.picks.values()
    older = {"out": Pick(pick.sketch, {**pick.choices, "dropped": 3})}
    with pytest.warns(lookup.ScheduleWarning, match="choices are replayed"):
        assert use(dataclasses.replace(broken(entry), picks=older), matmul, A, A)[1] == entry.stages
    for picks in {}, {"out": Pick("no such sketch", {"size": 1})}:
        with pytest.raises(tw.Error, match="gone"):
            use(dataclasses.replace(broken(entry), picks=picks), matmul, A, A)


def test_renamed_stages_and_swapped_axes_get_the_same_loops(use):
    @tw.op
    def renamed(a, b):
        return tw.compute(a.shape, lambda j, i: tw.sum(lambda k: b[k, i] * a[j, k], 24), name="result")

    entry = tuned(matmul, A, A)
    assert use(entry, renamed, A, A)[1] == tuned(renamed, A, A).stages
    with pytest.warns(lookup.ScheduleWarning, match="default schedule is used.*renamed"):
        use(dataclasses.replace(entry, picks={}), renamed, A, A)


def test_a_rewritten_library_op_keeps_its_entry_for_the_same_call_only(use):
    entry = of_release_1(tuned(ops.softmax, A, axis=0))
    for each in entry, broken(entry):
        kernel, used = use(each, ops.softmax, A, axis=0)
        assert (
            used.keys() == entry.stages.keys() and "tuned for an earlier definition" in kernel._artifact.schedule_origin
        )
    assert use(entry, ops.softmax, A, axis=0)[1] == entry.stages
    for tensor, axis in (A, 1), (A[1:], 0), (A.astype(np.float64), 0):
        with pytest.warns(lookup.ScheduleWarning, match="for other calls"):
            use(entry, ops.softmax, tensor, axis=axis)


def test_a_rewrite_may_add_attributes_and_constants_of_its_own(use):
    tensors = A, tw.const(A[0])
    entry = tuned(ops.layer_norm, *tensors)
    older = of_release_1(entry, attributes="", constants=(*entry.match.constants, "table=7:int32"))
    assert use(older, ops.layer_norm, *tensors)[1]["out"] == entry.stages["out"]
    for more, attributes in ([tw.const(A[1])], {}), ([], {"eps": 0.5}):
        with pytest.warns(lookup.ScheduleWarning, match="for other calls"):
            use(older, ops.layer_norm, *tensors, *more, **attributes)


@pytest.mark.parametrize("op", [tw.op(lambda a, b: ops.relu(matmul(a, b))), tw.grad(tw.op(lambda a: a * a))])
def test_an_op_that_is_partly_ours_keeps_its_entry_and_says_so(use, op):
    entry = tuned(op, A, A)
    with pytest.warns(lookup.ScheduleWarning, match="has changed since.*used as far as it fits"):
        assert use(of_release_1(entry), op, A, A)[1] == entry.stages
    with pytest.warns(lookup.ScheduleWarning, match="has changed since.*not used"):
        assert use(of_release_1(entry, "2:other:names"), op, A, A)[1] != entry.stages


def test_a_users_op_needs_its_digest(use, tmp_path, monkeypatch):
    entry = tuned(matmul, A, A)
    assert use(of_release_1(entry, digest_1(program_of(matmul, A, A))), matmul, A, A)[1] == entry.stages
    with pytest.warns(lookup.ScheduleWarning, match="has changed since.*not used"):
        assert use(of_release_1(entry), matmul, A, A)[1] != entry.stages
    monkeypatch.setattr(lookup, "shipped_path", lambda target: tmp_path / "mine.toml")

    def wrapper(a, b):
        return ops.matmul(a, b) + 1

    wrapper.__name__ = "matmul"
    sources = [
        lookup.find(program_of(op, A, A), CPU, "exact", None).source for op in (ops.matmul, matmul, tw.op(wrapper))
    ]
    assert sources == [lookup.Source.SHIPPED, lookup.Source.DEFAULT, lookup.Source.DEFAULT]


def test_a_handwritten_entry_beats_one_tuned_for_other_names(tmp_path):
    other = tw.op(lambda p, q: tw.compute(p.shape, lambda y, x: tw.sum(lambda r: p[y, r] * q[r, x], 24)))
    (path := tmp_path / "mine.toml").write_text(format_schedule("matmul", {"out": ()}))
    write_entry(path, tuned(other, A, A))
    assert lookup.find(program_of(matmul, A, A), CPU, "exact", path).directives == {"out": ()}


def test_the_tuner_competes_with_what_a_compile_would_use(tmp_path):
    entry = tuned(ops.matmul, A, A)
    write_entry(tmp_path / "mine.toml", broken(of_release_1(entry)))
    with warnings.catch_warnings(action="error"):
        task = Task(Workload(program_of(ops.matmul, A, A)), CPU, "exact", tmp_path / "mine.toml", None, 0)
    assert task.fallback.directives == entry.stages
