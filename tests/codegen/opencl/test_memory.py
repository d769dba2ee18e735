"""Narrow elements move as whole words, which C's aliasing rules would let a compiler reorder with their other uses."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw


@tw.op
def ends(x):
    doubled = tw.compute(x.shape, lambda r, k: x[r, k] + x[r, k], name="doubled")
    return tw.compute(x.shape[:1], lambda i: doubled[i, 0] + doubled[i, x.shape[1] - 1])


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [("int16", 2), ("float16", 2)]
    + [pytest.param(*each, marks=pytest.mark.slow) for each in [("uint16", 4), ("float16", 8), ("int8", 4)]],
)
def test_what_is_stored_as_words_is_read_back_as_elements(opencl, dtype, lanes):
    schedule = tw.Schedule().split("i", 8, into=["g", "i"]).bind("g", "group")
    schedule.stage("doubled").compute_at("out.i").split("k", lanes).vectorize("k_inner")
    x = np.random.default_rng(0).integers(1, 30, (8, 3000)).astype(dtype)
    kernel = tw.compile(ends, x, target=opencl, schedule=schedule)
    assert_array_equal(kernel(x), 2 * (x[:, 0] + x[:, -1]))
    source = kernel.source("opencl")
    casts = set(re.findall(r"\*\(__\w+ (\w+) \*\)", source))
    assert casts and casts <= set(re.findall(r"may_alias\)\) (\w+);", source))
