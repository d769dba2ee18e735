"""Which stages are not stored."""

import re

import tilewright as tw
from tests.codegen.networks import IMAGE, conv, network, stages_of
from tests.running import assert_close
from tilewright import ops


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


def test_a_transposition_is_stored_before_a_stencil_unless_the_schedule_reads_through_it():
    @tw.op
    def turned(x):
        rows = x.T
        return tw.compute((40, 30), lambda i, j: rows[i, j] + rows[i, j + 1] + rows[i, j + 2])

    x = tw.spec((32, 40))
    assert len(stages_of(turned, x)) == 2
    assert "x_packed" in tw.compile(turned, x, schedule=tw.Schedule().pack("x")).source("loops")
