"""The layouts of intermediates."""

import pytest

import tilewright as tw
from tests.codegen.networks import IMAGE, conv, network, noise, stages_of
from tests.running import assert_close
from tilewright import ops


def shapes_of(op, *specs):
    return [tuple(extent.offset for extent in stage.array.shape) for stage in stages_of(op, *specs)]


def test_intermediates_between_contractions_are_channel_last(run_cpu_first):
    assert shapes_of(network, IMAGE) == [(2, 6, 10, 16), (2, 3, 5, 16), (2, 3, 5, 16), (2, 6, 10, 32), (2, 20, 6, 10)]
    assert_close(run_cpu_first(network, IMAGE), network.reference(IMAGE))


def test_layouts_follow_access_patterns_and_not_names():
    def layer(x, w):  # no batch, channels in the middle, and weights that are given at call time
        shape = x.shape[0], w.shape[1], x.shape[2]
        return tw.compute(shape, lambda a, b, c: tw.sum(lambda r: w[r, b] * x[a, r, c], over=w.shape[0]))

    op, arrays = tw.op(lambda x, v, w: layer(layer(x, v), w)), [noise(3, 4, 5), noise(4, 16), noise(16, 17, seed=1)]
    assert shapes_of(op, *arrays) == [(3, 5, 16), (3, 17, 5)]
    assert_close(op(*arrays), op.reference(*arrays))


def test_layouts_stay_with_few_channels_or_a_lone_contraction():
    assert shapes_of(tw.op(lambda x: conv(conv(x, 3), 16)), IMAGE)[0] == (2, 3, 6, 10)
    assert shapes_of(tw.op(lambda x: ops.max_pool2d(conv(x, 16), kernel=2)), IMAGE)[0] == (2, 16, 6, 10)


def test_a_stage_with_a_schedule_keeps_its_layout_unless_that_says_otherwise():
    op = tw.op(lambda x: conv(conv(x, 16), 16))
    for schedule, axes in (
        (tw.Schedule().stage("conv2d.out").parallel("n"), "n (2), c (16), y (6), x (10)"),
        (tw.Schedule().stage("conv2d.out").innermost("y"), "n (2), c (16), x (10), y (6)"),
    ):
        kernel = tw.compile(op, IMAGE, schedule=schedule)
        assert axes in kernel.source("axes").splitlines()[1]
        assert_close(kernel(IMAGE), op.reference(IMAGE))
    for stage, dimension, message in ("conv2d.out", "z", "no dimension 'z'"), ("out", "c", "keeps the layout"):
        with pytest.raises(tw.Error, match=message):
            tw.compile(op, IMAGE, schedule=tw.Schedule().stage(stage).innermost(dimension))


def test_the_default_schedule_written_out_gives_the_same_loops(tmp_path):
    kernel = tw.compile(network, IMAGE)
    (path := tmp_path / "same.toml").write_text(kernel.source("schedule"))
    assert tw.compile(network, IMAGE, schedule=path).source("loops") == kernel.source("loops")
