import numpy as np
import pytest

import tilewright as tw


def rows(x, name=None):
    h, w = x.shape
    return tw.compute((h - 2, w), lambda i, j: x[i, j] + 2 * x[i + 1, j] + 3 * x[i + 2, j], name=name)


@tw.op
def chain(x):
    return rows(rows(rows(x, "first"), "second"))


@tw.op
def clamped(x):
    h, _ = x.shape
    doubled = tw.compute(x.shape, lambda i, j: 2 * x[i, j], name="first")
    return tw.compute(x.shape, lambda i, j: doubled[tw.maximum(i - 2, 0), j] - doubled[tw.minimum(i + 1, h - 1), j])


@tw.op
def flipped(x):
    h, _ = x.shape
    doubled = tw.compute(x.shape, lambda i, j: 2 * x[i, j], name="first")
    return tw.compute(x.shape, lambda i, j: doubled[h - 1 - i, j])


def sliding(*stages):
    schedule = tw.Schedule().split("i", 8, into=["strip", "row"]).parallel("strip")
    for name in stages:
        schedule.stage(name).compute_at("out.row").store_at("out.strip")
    return schedule


def bounds_if_right(op, schedule, shape=("H", 5), heights=(6, 7, 14, 31)):
    kernel = tw.compile(op, tw.spec(shape, "int32"), schedule=schedule)
    for height in heights:
        x = np.random.default_rng(height).integers(-99, 99, (height, 5), "int32")
        np.testing.assert_array_equal(kernel(x), op.reference(x))
    return kernel.source("bounds")


def test_each_stage_of_a_chain_keeps_only_the_rows_that_the_next_one_reads():
    bounds = bounds_if_right(chain, sliding("first", "second"))
    assert bounds.count("extent: [3, 5]") == bounds.count("folded along dimension 0") == 2
    assert "from row = -2" in bounds and "from row = -4" in bounds


def test_a_window_slides_over_clamped_edges():
    assert "extent: [4, 5]" in bounds_if_right(clamped, sliding("first"), heights=(1, 2, 8, 19))


def test_what_a_sliding_stage_reads_starts_as_early():
    schedule = sliding("second")
    schedule.stage("first").compute_at("out.row")
    assert bounds_if_right(chain, schedule).count("slides") == 1


def test_a_stage_that_starts_early_without_sliding_serves_readers_that_start_later():
    @tw.op
    def skipping(x):
        first = rows(x, "first")
        return rows(rows(first, "second")) + first[2:-2]

    schedule = tw.Schedule().split("i", 8, into=["strip", "row"])
    schedule.stage("second").compute_at("out.row").store_at("out.strip")
    schedule.stage("first").compute_at("out.row")
    assert bounds_if_right(skipping, schedule).count("slides") == 1


def test_a_region_that_moves_backwards_is_computed_afresh():
    assert "slides" not in bounds_if_right(flipped, sliding("first"))


def test_a_window_can_be_stored_outside_every_loop():
    schedule = tw.Schedule().unroll("j")
    schedule.stage("second").compute_at("out.i").store_at("out")
    assert "extent: [3, 5]" in bounds_if_right(chain, schedule)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda stage: stage.store_at("out.strip"), "needs a compute_at"),
        (lambda stage: stage.compute_at("out.row").store_at("out.j"), "just around it, at 'out.strip'"),
        (lambda stage: stage.compute_at("out.strip").store_at("out"), "cannot slide along 'strip'"),
    ],
)
def test_refusals(place, message):
    schedule = sliding()
    place(schedule.stage("second"))
    with pytest.raises(tw.Error, match=message):
        tw.compile(chain, tw.spec((20, 5), "int32"), schedule=schedule)
