"""Checking large ops on a sample."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.declare import program_of
from tilewright.dsl.stages import stages_as_written
from tilewright.tuning import marking
from tilewright.tuning.boxes import Boxes, slices, work_of
from tilewright.tuning.marking import SamplingMarker


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@tw.op
def counted(x, index):
    table = tw.scatter(9, index.shape, lambda r: index[r], lambda r: x[r, 0])
    return tw.compute(x.shape, lambda i, j: table[j] + x[index[i], j] + table.get(i - 20))


CASES = {
    "attention": (ops.attention, [random(1, 2, 40, 8)] * 3, {"causal": True}),
    "deconv": (ops.deconv2d, [random(1, 3, 9, 9), random(3, 4, 3, 3)], {"stride": 2, "padding": 1}),
    "scatter": (counted, [random(30, 9), np.arange(30) % 9], {}),
}


def boxes_of(op, arrays, attributes):
    program = program_of(op, *arrays, **attributes)
    return Boxes(program, stages_as_written(program.outputs), {}, "exact"), program.outputs[0]


@pytest.mark.parametrize("name", CASES)
def test_a_box_is_that_part_of_the_reference_for_a_part_of_the_work(name):
    op, arrays, attributes = CASES[name]
    (boxes, output), want = boxes_of(*CASES[name]), op.reference(*arrays, **attributes)
    work = work_of(stages_as_written([output]), {})
    for at in [0] * want.ndim, [n - 1 for n in want.shape], [n // 2 for n in want.shape]:
        box = boxes.around(output, at, work / 4)
        assert all(map(range.__contains__, box, at)) and boxes.work(output, box) <= work / 4
        np.testing.assert_allclose(boxes.evaluate(output, box, arrays)[0], want[slices(box)], atol=1e-6)


@pytest.mark.parametrize("most_work", [1e9, 1], ids=["sampled", "too dear to sample"])
@pytest.mark.parametrize("wrong", [0.5, np.nan])
def test_one_wrong_element_outside_the_sample_is_found(monkeypatch, most_work, wrong):
    monkeypatch.setattr(marking, "BOX_WORK", 300)
    monkeypatch.setattr(marking, "MOST_WORK", most_work)
    arrays = [random(40, 8), random(8, 40)]
    boxes, output = boxes_of(ops.matmul, arrays, {})
    marker, right = SamplingMarker(output, boxes, arrays), ops.matmul.reference(*arrays)
    spoiled = right.copy()
    spoiled[3, 31] += wrong
    assert marker.mistake(spoiled) is None  # nothing to compare with yet
    marker.start_again()
    assert marker.mistake(right) is None and marker.mistake(np.nextafter(right, 99)) is None
    assert "out[3, 31] is" in marker.mistake(spoiled)


def test_the_first_result_is_held_to_the_sample(monkeypatch):
    monkeypatch.setattr(marking, "BOX_WORK", 300)
    arrays = [random(40, 8), random(8, 40)]
    boxes, output = boxes_of(ops.matmul, arrays, {})
    result = ops.matmul.reference(*arrays)
    result[-1, -1] = 0
    assert "out[39, 39] is 0.0" in SamplingMarker(output, boxes, arrays).mistake(result)
