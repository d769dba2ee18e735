"""Solving a call's symbolic sizes."""

import dataclasses

import pytest

import tilewright as tw
from tests.handmade import H, W, mirror_artifact
from tilewright.runtime.sizes import solve_sizes


def solve(expected_in, expected_out, shape, out=None, **given):
    signature = dataclasses.replace(
        mirror_artifact().signature, inputs=(tw.spec(expected_in),), outputs=(tw.spec(expected_out),)
    )
    solution = solve_sizes(signature, [shape, out], tuple(given.items()))
    return tuple(solution.values.values()), solution.output_shapes[0]


def test_linear_extents_are_solved_in_any_order():
    assert solve((H * W, 2 * W + 1), (H + W,), (12, 7)) == ((4, 3), (7,))


def test_out_or_sizes_settle_what_inputs_leave_open():
    halved = ((H + 1) // 2, W), (H, W), (4, 3)
    assert solve(*halved, out=(7, 3)) == solve(*halved, H=7) == ((7, 3), (7, 3))
    with pytest.raises(tw.Error, match="do not determine H; pass sizes={'H': ...}"):
        solve(*halved)
    with pytest.raises(tw.Error, match="x has shape .* with H = 9 from out"):
        solve(*halved, out=(9, 3))


def test_a_size_times_zero_is_not_determined():
    with pytest.raises(tw.Error, match="do not determine H"):
        solve((H * W, W), (H,), (0, 0))


@pytest.mark.parametrize("shape", [(4, 5), (1, 5)])
def test_extents_that_no_size_gives(shape):
    with pytest.raises(tw.Error, match=r"must be \(2 \* H \+ 3, W\)"):
        solve((2 * H + 3, W), (H,), shape)


def test_a_negative_output_extent_is_refused():
    with pytest.raises(tw.Error, match=r"out would have shape \(-1,\)"):
        solve((H, W), (H - 2,), (1, 1))
