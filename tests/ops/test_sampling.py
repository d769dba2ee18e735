"""`grid_sample`, against PyTorch's."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.peer import agrees, functional, noise, ways
from tests.running import Runner
from tilewright import ops


def check(run, x, grid, **settings):
    agrees(run, ops.grid_sample, lambda *t: functional().grid_sample(*t, **settings), x, grid, atol=1e-4, **settings)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", pytest.param("bicubic", marks=pytest.mark.slow)])
def test_each_mode(mode, padding_mode, align_corners):
    grid = 2 * noise(2, 4, 5, 2)
    grid[0, 0] = [[-1, 1], [0, 0], [0.5, -0.5], [1, -1], [0.25, 3]]  # on cells, between them, and on the edges
    settings = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check(Runner("reference"), noise(2, 3, 4, 5), grid, **settings)
    check(Runner("reference"), noise(2, 1, 1, 2), grid, **settings)


@ways
def test_a_volume(run):
    check(run, noise(1, 2, 3, 4, 5), noise(1, 2, 3, 2, 3), align_corners=False)


def test_positions_far_outside_read_nothing(run_cpu_first):
    grid = np.float32([3e9, -3e9, 1e30, 0]).repeat(2).reshape(1, 1, 4, 2)
    assert run_cpu_first(ops.grid_sample, np.ones((1, 1, 3, 3), "float32"), grid).ravel().tolist() == [0, 0, 0, 1]


def test_the_grid_must_fit():
    with pytest.raises(tw.Error, match="grid needs its batch"):
        tw.infer(ops.grid_sample, tw.spec((1, 1, 4, 4)), tw.spec((1, 4, 4, 3)))
