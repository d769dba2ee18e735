import numpy as np
import pytest

import tilewright as tw
from benchmarks.cpu import Effort
from benchmarks.tasks import harness
from benchmarks.tasks.task import Task

BRIEF = Effort(1, 0.001)
X = np.arange(-8, 8, dtype=np.float32)


def rectifier(threads):
    return Task(tw.ops.relu, [X], {"right": lambda: np.maximum(X, 0)[None], "wrong": lambda: X}, letters=["N"])


def mistaken(threads):
    return Task(tw.ops.relu, [X], {"another function": lambda: abs(X)})


@pytest.fixture
def listed(monkeypatch):
    tasks = [harness.Listed("relu", "small", rectifier), harness.Listed("relu_2", "small", mistaken)]
    monkeypatch.setattr(harness, "listed_tasks", lambda: tasks)
    return tasks


def test_only_what_agrees_is_timed(listed, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "2")
    results = {}
    harness.compare(listed, BRIEF, results)
    assert results["failed"] == ["relu_2"]
    assert [(row["threads"], list(row["peers"]), row["wrong_peers"]) for row in results["rows"]] == [
        (1, ["right"], ["wrong"]),
        (2, ["right"], ["wrong"]),
    ]
    assert all(row["symbolic_over_fixed"] > 0 for row in results["rows"])
    assert list(results["summary"]) == ["small, 1 thread", "small, 2 threads"]


def test_tasks_are_chosen_by_name_set_or_start(listed):
    assert harness.select(["relu"]) == listed[:1]
    assert harness.select([]) == harness.select(["small"]) == harness.select(["re"]) == listed
    with pytest.raises(tw.Error, match="no task 'rulu'"):
        harness.select(["rulu"])
