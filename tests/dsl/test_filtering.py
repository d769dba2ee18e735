"""Winograd's matrices are exact."""

import itertools

import pytest

from tilewright.dsl.formulas import minimal_filtering


@pytest.mark.parametrize(("tile", "taps"), [(2, 2), (2, 3), (4, 3), (3, 4), (4, 5), (7, 6)])
def test_each_output_gets_exactly_its_own_products(tile, taps):
    inputs, weights, outputs = minimal_filtering(tile, taps)
    assert len(inputs) == len(weights) == tile + taps - 1
    for y, k, at in itertools.product(range(tile), range(taps), range(len(inputs))):
        assert sum(a * w[k] * x[at] for a, w, x in zip(outputs[y], weights, inputs, strict=True)) == (at == y + k)
    assert not any(weights[0][1:]) and not any(weights[-1][:-1])
