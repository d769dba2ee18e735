import numpy as np
import pytest

from benchmarks.tasks.task import Task
from benchmarks.tasks.tuning import tune
from tilewright import ops


@pytest.mark.slow
def test_the_trials_of_a_run_are_counted():
    a, b = np.random.default_rng(0).standard_normal((2, 48, 48), np.float32)
    tuned = tune(Task(ops.matmul, [a, b], {}), 8)
    assert tuned.trials > tuned.illegal and not tuned.failed
    assert 0 < tuned.first < tuned.took and tuned.gain > 0
