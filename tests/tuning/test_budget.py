"""Where the budget goes, and what is said when it was too small."""

import logging
import signal

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.codegen.pipeline import Work, run_passes
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.directives import Inline
from tilewright.tuning.problem import Job, Outcome
from tilewright.tuning.store import Store
from tilewright.tuning.task import Task, Unit, Workload
from tilewright.tuning.worker import Worker


def task_of(op, *tensors):
    return Task(Workload(program_of(op, *tensors)), resolve_target("cpu"), "exact", None, None, 0)


@tw.op
def two_products(x, first, second):
    return tw.compute((16, 32), lambda i, j: tw.sum(lambda k: x[i, k] * first[k, j], 16), name="a"), x @ second


def test_the_profile_of_the_whole_weighs_its_stages():
    task = task_of(two_products, tw.spec((16, 16)), tw.spec((16, 32)), tw.spec((16, 48)))
    worker = Worker("cpu", None)
    worker.start(task.parcel, Job(None, (task.fallback.directives,), 0.001, profiles=True))
    worker.compile(), worker.check(), worker.time()
    assert {"a", "out1"} <= {name for name, seconds in worker.finish()[0].steps if seconds > 0}

    first, second = task.units
    task.learn_profile([("a", 9.0), ("second_packed", 1.0), ("out1", 2.0)])
    assert [task.seconds_of(unit) for unit in task.units] == [9.0, 3.0]
    for seconds in [4.0, 2.0] * 3:  # timed alone, with its arrays in the cache
        first.record(first.search.propose(hurry=True).pick, Outcome("ok", seconds))
    assert task.seconds_of(first) == 4.5 and not second.trials
    assert task.trials_lacking == 4


def test_a_budget_that_is_too_small_says_what_would_do(caplog, tmp_path):
    with caplog.at_level(logging.WARNING, "tilewright"):
        options = {"workers": 1, "output": tmp_path / "my.toml"}
        tw.tune(ops.matmul, tw.spec((33, 17)), tw.spec((17, 40)), budget=0.01, options=options)
    assert "the budget was too small to learn much, and about 10 s would be enough" in caplog.text


@tw.op
def resize(x, first, weights):
    def tap(source, i):
        return lambda r: weights[i, r] * source(tw.clip(first[i] + r, 0, 199))

    rows = tw.compute((80, 200, 3), lambda i, j, k: tw.sum(tap(lambda at: x[at, j, k], i), 15), name="rows")
    return tw.compute((80, 80, 3), lambda i, j, k: tw.sum(tap(lambda at: rows[i, at, k], j), 15))


@pytest.mark.slow
def test_few_draws_are_illegal():
    tables = tw.const(np.arange(80, dtype=np.int32)), tw.const(np.ones((80, 15), np.float32))
    task = task_of(resize, tw.spec((200, 200, 3), "uint8"), *tables)
    drawn = refused = 0
    for unit in task.units:
        for candidate in filter(None, (unit.search.claim(unit.search.stranger()) for _ in range(100))):
            drawn += 1
            try:
                run_passes(Work(task.program, task.target, candidate.directives), last="vectorise")
            except tw.Error:
                refused += 1
    assert drawn >= 10 and refused <= drawn / 10


def test_a_candidate_may_take_in_a_producer_that_is_tuned_apart():
    @tw.op
    def two_sums(x, a, b):  # a rewrite makes a stage of one, and the op has no name for that
        return tw.compute(
            (64, 64),
            lambda i, j: tw.sum(lambda k: x[i, k] * a[k, j], 256) * tw.sum(lambda k: x[i, k] * b[k, j], 128),
        )

    task = task_of(two_sums, tw.spec((64, 256)), tw.spec((256, 64)), tw.spec((128, 64)))
    producer, consumer = task.units
    directives = {**consumer.search.directives(consumer.search.default), producer.name: (Inline(),)}
    worker = Worker("cpu", None)
    worker.start(task.parcel, Job(consumer.stage, (directives,), 0.001))
    worker.compile(), worker.check(), worker.time()
    assert worker.finish()[0].status == "ok"


def test_a_trial_that_ends_at_ctrl_c_is_counted(monkeypatch, request, tmp_path):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start out ignoring it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    recorded, record = [], Unit.record
    monkeypatch.setattr(Store, "add", lambda *_: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(Unit, "record", lambda *trial: recorded.append(record(*trial)))
    options = {"workers": 1, "output": tmp_path / "my.toml"}
    with pytest.raises(KeyboardInterrupt):
        tw.tune(ops.matmul, tw.spec((35, 17)), tw.spec((17, 40)), budget=60, options=options)
    assert len(recorded) == 1
