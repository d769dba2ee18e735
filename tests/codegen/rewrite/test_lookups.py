import numpy as np
import pytest

import tilewright as tw
from tests.codegen.networks import stages_of
from tests.running import assert_same

X = np.random.default_rng(0).integers(-99, 99, (8, 40), np.int32)
CHOICE = np.random.default_rng(1).integers(0, 8, 40, np.int32)


@tw.op
def choose(x, choice):
    ramp = tw.compute(x.shape, lambda k, i: x[7 - k, i] * 3 + k, name="ramp")
    scaled = tw.compute(x.shape, lambda k, i: ramp[k, i] - x[0, i], name="scaled")
    return tw.compute(choice.shape, lambda i: scaled[choice[i], i % x.shape[1]])


def test_a_chain_is_computed_only_where_it_is_looked_up(run):
    assert len(stages_of(choose, X, CHOICE)) == 1
    want = (X[::-1] * 3 + np.arange(8, dtype=np.int32)[:, None] - X[0])[CHOICE, range(40)]
    assert_same(run(choose, X, CHOICE), want)
    with pytest.raises(tw.Error, match="scaled"):
        run(choose, X, CHOICE + 1)


def test_a_table_that_is_read_often_is_stored():
    assert len(stages_of(choose, X, np.tile(CHOICE, 9))) == 2


def test_a_schedule_that_speaks_of_the_table_keeps_it():
    kernel = tw.compile(choose, X, CHOICE, schedule=tw.Schedule().prefetch("scaled", at="i"))
    assert "stage scaled" in kernel.source("axes")


@tw.op
def choose_and_add_up(x, choice):
    scaled = tw.compute(x.shape, lambda k, i: (x[k, i] * 3 + 1) * x[k, i] - 5 ^ x[k, i], name="scaled")
    sums = tw.compute((7, 40), lambda k, i: tw.sum(lambda r: scaled[k + r, i], 2), name="sums")
    return sums, tw.compute(choice.shape, lambda i: scaled[tw.clip(choice[i], 0, 7), i] + x[0, i], name="chosen")


def test_a_lookup_into_a_stage_that_stays_is_recorded(tmp_path):
    kernel = tw.compile(choose_and_add_up, X, CHOICE)
    assert "inline_lookups" in kernel.source("schedule")
    (tmp_path / "dumped.toml").write_text(kernel.source("schedule"))
    again = tw.compile(choose_and_add_up, X, CHOICE, schedule=tmp_path / "dumped.toml")
    assert again.source("loops") == kernel.source("loops")
    for got, want in zip(again(X, CHOICE), choose_and_add_up.reference(X, CHOICE), strict=True):
        assert_same(got, want)
