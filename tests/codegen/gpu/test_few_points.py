"""Stages with too few independent points to fill a GPU: thin products, sums down columns, and scatters that meet."""

import dataclasses

import numpy as np
import pytest

import tilewright as tw
from tests.codegen.gpu.devices import H200, assert_right, compile_for, small_gpu, values, with_sketch
from tilewright import compiler, ops
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target

pytestmark = pytest.mark.usefixtures("opencl")


def gpu():
    """The card at hand, or else a pretended one that has room for several groups."""
    return target if (target := resolve_target("opencl")).is_gpu else small_gpu(compute_units=4)


def default_sketch(op, *tensors, **attributes):
    return compiler.tunable(program_of(op, *tensors, **attributes), H200)[-1][1][0].name


@pytest.mark.parametrize(("rows", "is_constant"), [(1, False), (3, True)])
def test_items_share_the_terms_of_a_product_with_few_rows(rows, is_constant):
    a, b = values(rows, 300, dtype="float16"), values(300, 44, dtype="float16")
    program = program_of(ops.matmul, a, tw.const(b) if is_constant else b)
    assert_right(with_sketch(gpu(), program, "few_rows"), program, [a, b][: 2 - is_constant])


def test_groups_take_parts_of_a_long_product():
    a, b = values(32, 2048), values(2048, 32)
    program = program_of(ops.matmul, a, b)
    kernel = with_sketch(small_gpu(compute_units=8), program, "tiles_in_parts")
    assert kernel.source("opencl").count("__kernel") == 2
    assert_right(kernel, program, [a, b])


@pytest.mark.parametrize(("rows", "sketch"), [(1, "few_rows"), (32, "warp_groups_in_parts"), (4096, "warp_groups")])
def test_the_rows_decide_how_a_product_is_spread(rows, sketch):
    assert default_sketch(ops.matmul, tw.spec((rows, 4096), "float16"), tw.spec((4096, 4096), "float16")) == sketch


@tw.op
def column_sums(x):
    return tw.compute((x.shape[1],), lambda j: tw.sum(lambda i: x[i, j], x.shape[0]))


def test_neighbouring_items_sum_neighbouring_columns():
    assert default_sketch(column_sums, tw.spec((100_000, 256))) == "columns"
    program = program_of(column_sums, x := values(700, 37))
    assert_right(with_sketch(gpu(), program, "columns"), program, [x])


@tw.op
def gathered(at, x, *, bins, combine):
    return tw.scatter(bins, at.shape, lambda i: at[i], lambda i: x[i], combine=combine, init=5)


@pytest.mark.parametrize(
    ("dtype", "combine", "bins"),
    [("int32", "add", 3), ("uint32", "min", 500), ("float32", "add", 500), ("float32", "max", 9)],
)
def test_a_scatter_whose_targets_meet_updates_them_atomically(dtype, combine, bins):
    at = np.random.default_rng(0).integers(-1, bins + 1, 5000, np.int32)
    x = np.random.default_rng(1).integers(0, 100, 5000).astype(dtype)
    x[7:8] = np.nan if dtype == "float32" else 1
    kernel = compile_for(gpu(), gathered, at, x, bins=bins, combine=combine)
    assert "atomic = true" in kernel.source("schedule")
    assert ("split_reduction" in kernel.source("schedule")) == (bins < 10)
    np.testing.assert_array_equal(kernel(at, x), gathered.reference(at, x, bins=bins, combine=combine))


@pytest.mark.parametrize(
    ("dtype", "combine"), [("int64", "add"), ("int64", "min"), ("uint64", "max"), ("float64", "add")]
)
def test_nvidia_does_that_in_64_bits_too(cuda, dtype, combine):
    at, x = np.arange(5000, dtype=np.int32) % 300, (np.arange(-2500, 2500) << 33).astype(dtype)
    kernel = tw.compile(gathered, at, x, bins=300, combine=combine, target="cuda")
    assert "red.global" in kernel.source("ptx")
    np.testing.assert_array_equal(kernel(at, x), gathered.reference(at, x, bins=300, combine=combine))


def test_nvidia_keeps_the_denormals_of_an_atomic_sum(cuda):
    at, x = np.arange(5000, dtype=np.int32) % 300, np.full(5000, 2.0**-140, np.float32)
    adding = tw.op(lambda at, x: tw.scatter(300, at.shape, lambda i: at[i], lambda i: x[i]))
    kernel = tw.compile(adding, at, x, target="cuda")
    assert "red.global" in kernel.source("ptx")
    np.testing.assert_array_equal(kernel(at, x), adding.reference(at, x))


def test_a_scatter_is_still_spread_if_the_name_for_its_parts_is_taken():
    @tw.op
    def counted(at):
        counts = tw.scatter(4, at.shape, lambda i: at[i], lambda i: 1, name="counts")
        return counts, tw.compute((4,), lambda i: counts[i] + 1, name="counts_partial")

    assert "atomic = true" in compile_for(H200, counted, tw.spec((10**6,), "int32")).source("schedule")


def test_a_scatter_in_parts_on_a_cpu():
    at, x = np.arange(1000, dtype=np.int32) % 7, np.arange(1000)
    kernel = tw.compile(gathered, at, x, bins=5, combine="add", schedule=tw.Schedule().split_reduction("i", 4))
    np.testing.assert_array_equal(kernel(at, x), gathered.reference(at, x, bins=5, combine="add"))


@pytest.mark.parametrize(
    ("schedule", "dtype", "combine", "message"),
    [
        (tw.Schedule().atomic(), "int32", "set", "only a scatter that adds"),
        (tw.Schedule().atomic(), "int64", "add", "no such atomic update for int64"),
        (tw.Schedule().split_reduction("i", 2), "int32", "set", "depends on the order"),
    ],
)
def test_refusals(schedule, dtype, combine, message):
    specs = tw.spec((9,), "int32"), tw.spec((9,), dtype)
    with pytest.raises(tw.Error, match=message):
        compile_for(small_gpu(), gathered, *specs, bins=4, combine=combine, schedule=schedule)


@tw.op
def scanned_and_summed(x, c):
    h = tw.scan(x.shape, lambda prev, t, i, k: 0.5 * prev[i, k] + x[t, i, k], axis=0)
    return tw.compute(x.shape[:2], lambda t, i: tw.sum(lambda k: h[t, i, k] * c[t, k], x.shape[2]))


@pytest.mark.parametrize(
    ("steps", "width", "is_stored"), [(1024, 512, True), (16, 65536, False), (65536, 512, False), ("L", 512, False)]
)
def test_a_narrow_scan_is_stored_only_if_it_is_known_to_be_small(steps, width, is_stored):
    sketch = default_sketch(scanned_and_summed, tw.spec((steps, width, 16)), tw.spec((steps, 16)))
    assert (sketch != "stepwise") == is_stored


@pytest.mark.parametrize("length", [0, 5, 3001])
def test_a_scan_of_unknown_length_is_taken_in_parts(length):
    running = tw.op(lambda x: tw.scan(x.shape, lambda prev, b, i: prev[b] + x[b, i], axis=1))
    target, x = dataclasses.replace(gpu(), compute_units=132), np.arange(3 * length, dtype="int32").reshape(3, length)
    kernel = compile_for(target, running, tw.spec(("B", "L"), x.dtype))
    assert "split_reduction" in kernel.source("schedule")
    np.testing.assert_array_equal(kernel(x), x.cumsum(1))
