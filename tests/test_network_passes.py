"""What the compiler does across the stages of any op: folding, layouts, fusion, shared memory and shared code."""

import re
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_close
from tilewright import ops
from tilewright.compiler import graph_of
from tilewright.declare import program_of
from tilewright.dsl.expr import Call, walk
from tilewright.runtime.kernel import artifact_of
from tilewright.tuning.isolate import isolate


def noise(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return values / np.float32(np.sqrt(np.prod(shape[1:]))) if seed else values


def stages_of(op, *specs):
    return graph_of(program_of(op, *specs), {}).stages


def shapes_of(op, *specs):
    return [tuple(extent.offset for extent in stage.array.shape) for stage in stages_of(op, *specs)]


def conv(x, channels, seed=1, **attributes):
    return ops.conv2d(x, noise(channels, x.shape[1], 3, 3, seed=seed), padding=1, **attributes)


def products_in(op, x):
    (stage,) = stages_of(op, x)
    return sum(isinstance(node, Call) and node.op in ("mul", "div") for node in walk(stage.body))


def normalised(layer, gain, dtype="float32"):
    gain, mean = np.array(gain, dtype).reshape(4, 1, 1), noise(4, 1, 1).astype(dtype)
    return tw.op(lambda x: tw.maximum(1 - (layer(x) - mean) * gain / 3, -5))


LAYERS = {
    "conv": lambda x: ops.conv2d(x, noise(4, 4, 3, 3), noise(4), padding=1),
    "depthwise": lambda x: ops.conv2d(x, noise(4, 1, 3, 3), groups=4),
    "deconv": lambda x: ops.deconv2d(x, noise(4, 4, 3, 3), stride=2, padding=1),
    "tiles": lambda x: ops.deconv2d(x, noise(4, 4, 2, 2), stride=2),
    "grouped deconv": lambda x: ops.deconv2d(x, noise(4, 2, 3, 3), stride=2, groups=2),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_scales_and_shifts_go_into_the_weights(layer):
    op, x = normalised(LAYERS[layer], [2, -0.5, 1e-3, 7]), noise(1, 4, 5, 6)
    x[0, 0, 0, 0], x[0, 3, 4, 5] = np.inf, np.nan
    assert products_in(op, x) == 1
    np.testing.assert_allclose(op(x), op.reference(x), atol=1e-4)


@pytest.mark.parametrize("gain", [0, 1e-44, np.inf, np.nan])
def test_no_folding_where_it_could_move_a_nan(gain):
    op, x = normalised(LAYERS["conv"], [1, 2, 3, gain]), noise(1, 4, 5, 6)
    x[0, 0, 0, 0] = np.inf
    assert products_in(op, x) == 3
    np.testing.assert_allclose(op(x), op.reference(x), atol=1e-4)


def test_no_folding_into_float16_weights_or_of_a_sum_that_is_used_twice():
    half = normalised(lambda x: ops.conv2d(x, noise(4, 4, 1, 1).astype("float16")), [1, 2, 3, 4], "float16")
    assert products_in(half, tw.spec((1, 4, 5, 6), "float16")) == 3

    @tw.op
    def twice(x):
        def element(i):
            total = tw.sum(lambda k: x[k] * tw.const(noise(3, 5))[i, k], over=5)
            return tw.maximum(total * 2, total)

        return tw.compute(3, element)

    assert products_in(twice, noise(5)) == 2
    assert_close(twice(noise(5)), twice.reference(noise(5)))


@tw.op
def network(x):
    skip = conv(x, 16, activation="relu")
    low = ops.max_pool2d(skip, kernel=2)
    low = ops.relu(conv(low, 16, seed=2) + low)
    return conv(ops.concat(skip, ops.upsample2d(low, scale=2), axis=1), 20, activation="relu")


IMAGE = noise(2, 3, 6, 10)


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
    assert shapes_of(tw.op(lambda x: conv(conv(x, 8), 16)), IMAGE)[0] == (2, 8, 6, 10)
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


def test_the_tuner_times_a_stage_in_the_layouts_of_the_whole():
    graph = graph_of(program_of(network, IMAGE), {})
    part = isolate(graph, "relu.out", [stage.name for stage in graph.stages])
    assert [[size.offset for size in array.shape] for array in part.inputs + part.outputs] == [[2, 3, 5, 16]] * 2


def test_activations_residuals_upsampling_and_concatenation_are_not_stored():
    loops = tw.compile(network, IMAGE).source("loops")
    stored = set(re.findall(r"^\s*([\w.]+)\[[^=]*\] = ", loops, re.MULTILINE))
    stages = {name for name in stored if name.endswith("out")}
    assert stages == {"conv2d.out", "max_pool2d.out", "relu.out", "out"}


def test_an_activation_that_reads_its_sum_twice_is_fused():
    @tw.op
    def gated(x):
        total = conv(x, 16)
        return total * ops.sigmoid(total)

    assert len(stages_of(gated, IMAGE)) == 1
    assert_close(gated(IMAGE), gated.reference(IMAGE))


@tw.op
def tower(x, *, depth):
    for level in range(depth):
        x = conv(x, 16, seed=level + 1, activation="relu")
    return x


def test_a_deeper_tower_needs_no_more_memory_or_code():
    kernels = [tw.compile(tower, tw.spec((1, 16, 8, 8)), depth=depth) for depth in (4, 6)]
    assert len({artifact_of(kernel).code.shared_scratch for kernel in kernels}) == 1
    assert len({kernel.source("llvm").count("\ndefine ") for kernel in kernels}) == 1
    assert_close(kernels[1](noise(1, 16, 8, 8)), tower.reference(noise(1, 16, 8, 8), depth=6))


def test_the_work_of_normalising_is_linear_in_the_stages():
    @tw.op
    def residual(x, *, depth):
        for _ in range(depth):
            x = ops.relu(conv(x, 16) * noise(16, 1, 1) + x)
        return x

    def calls(depth):
        program, count = program_of(residual, tw.spec((1, 16, 4, 4)), depth=depth), [0]
        sys.setprofile(lambda *event: count.__setitem__(0, count[0] + 1))
        try:
            graph_of(program, {})
        finally:
            sys.setprofile(None)
        return count[0]

    assert calls(24) < 4.4 * calls(6)
