import numpy as np
import pytest

import tilewright as tw
from tilewright.compiler import compile_program, tunable
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target


def smoothed(x, name=None):
    h, w = x.shape

    def at(i, j):
        return x[tw.clip(i, 0, h - 1), tw.clip(j, 0, w - 1)]

    return tw.compute(x.shape, lambda i, j: at(i - 2, j) + 3 * at(i, j + 1) + 5 * at(i + 2, j - 1), name=name)


@tw.op
def sharpen(planes):
    gain = smoothed(smoothed(smoothed(planes[0], "first"), "second"), "third")
    return planes * gain


def bounds(shape):
    return tw.compile(sharpen, tw.spec(shape, "int32"), target="x86-64-v3").source("bounds")


@pytest.mark.parametrize("shape", [(3, 1000, 2000), (3, "H", "W")])
def test_the_producers_of_a_large_image_slide_for_all_planes_at_once(shape):
    assert bounds(shape).count("slides") == 3


def test_rows_too_long_for_the_cache_are_cut_into_tiles():
    extents = [line for line in bounds((3, 1000, 100_000)).splitlines() if "extent" in line]
    assert [("100000" in line) for line in extents] == [False, False, False, True]


@pytest.mark.parametrize(
    "ways", [("slide", "slide", "slide"), ("inline", "slide", "tile"), ("tile", "slide", "whole")], ids="-".join
)
def test_the_tuner_can_place_each_producer(ways):
    x = np.random.default_rng(0).integers(-9, 9, (3, 601, 700), "int32")
    program, target = program_of(sharpen, x), resolve_target("cpu")
    ((_, (sketch, *_)),) = tunable(program, target)
    choices = {"strip": 8, "columns": 128} | {f"producer{number}": way for number, way in enumerate(ways)}
    assert all(value in sketch.space[name] for name, value in choices.items())
    kernel = compile_program(program, target, sketch.directives({**sketch.default, **choices}), "test", cache=False)
    np.testing.assert_array_equal(kernel(x), sharpen.reference(x))
    assert ("stage first: whole" in kernel.source("bounds")) == ("whole" in ways)


def test_a_cheap_producer_of_a_column_stays_in_registers():
    @tw.op
    def box(x):
        across = tw.compute((602, 500), lambda i, j: x[i, j] + x[i, j + 1] + x[i, j + 2], name="across")
        return tw.compute((600, 500), lambda i, j: across[i, j] + across[i + 1, j] + across[i + 2, j])

    x = np.random.default_rng(0).integers(-9, 9, (602, 502), "int32")
    kernel = tw.compile(box, x)
    assert "across" not in kernel.source("loops") and "in unrolled(4)" in kernel.source("loops")
    np.testing.assert_array_equal(kernel(x), box.reference(x))


def test_the_last_tile_of_a_row_ends_with_the_row():
    schedule = tw.Schedule().split("i", 1024, into=["tile", "column"]).vectorize("column", 8)
    kernel = tw.compile(tw.op(lambda x: tw.compute(1100, lambda i: x[i] + 1)), tw.spec((1100,)), schedule=schedule)
    assert "for column in range(min(128, " in kernel.source("loops")
