"""Work-group directives and the OpenCL default scheduler, on whatever OpenCL device there is."""

import os
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from benchmarks.gpu import layers as gpu
from benchmarks.workloads import listed_rows
from tests.codegen.gpu.devices import (
    assert_right,
    compile_for,
    device,
    small_gpu,
    values,
    with_sketch,
)
from tests.running import assert_close
from tests.support import ROOT, need
from tilewright import compiler, ops
from tilewright.declare import program_of
from tilewright.schedules import lookup

pytestmark = pytest.mark.usefixtures("opencl")


def tiled(tail="guard", **sharing):
    """A 16 x 16 tile of a matrix product for each group of 8 x 4 items."""
    schedule = tw.Schedule().split("i", 16, into=["i0", "i1"], tail=tail).split("i1", 8, into=["rows", "down"])
    schedule.split("j", 16, into=["j0", "j1"], tail=tail).split("j1", 4, into=["across", "columns"])
    schedule.split("k", 16, into=["step", "depth"], tail=tail).reorder(
        "down", "across", "step", "depth", "rows", "columns"
    )
    schedule.bind("i0", "group").bind("j0", "group").bind("down", "item").bind("across", "item")
    schedule.unroll("rows").unroll("columns")
    return schedule.share("a", "step", **sharing).share("b", "step", **sharing)


@pytest.mark.parametrize(("side", "inputs", "taps"), [(4, 4, 3), (3, 3, 3), (3, 4, 5)])
def test_items_go_their_own_ways_after_barriers_that_may_be_skipped(side, inputs, taps):
    """The group's phase decides how many taps it takes, and only some of its items have a share in the last one."""
    x, w = values(1, side, side, inputs), values(inputs, 8, taps, taps)
    program = program_of(ops.deconv2d, x, w, stride=2, layout="NHWC")
    kernel = compiler.compile_traced(program, small_gpu(), None, "exact")
    assert "TW_REJOIN;" in kernel.source("opencl")
    assert_right(kernel, program, [x, w])


def test_guarded_stores_that_end_a_block_with_barriers_stay_guarded():
    """Some groups have no point at all, and the last channels of a tile lie beyond the result."""
    x, w, b = values(1, 16, 8, 8), values(16, 20, 1, 1), values(20)
    schedule = tw.Schedule().split("c", 16, into=["c0", "c1"], tail="pad").split("c1", 4, into=["down", "rows"])
    schedule.fuse("y", "x").split("y_x", 8, into=["p0", "p1"], tail="pad").split("p1", 4, into=["across", "columns"])
    schedule.split("i", 16, into=["step", "depth"], tail="pad")
    groups = ["p0", "y_phase", "x_phase", "c0"]
    schedule.reorder("n", *groups, "down", "across", "ky", "kx", "step", "depth", "rows", "columns")
    for loop in groups:
        schedule.bind(loop, "group")
    schedule.bind("down", "item").bind("across", "item").unroll("rows").vectorize("columns")
    schedule.share("w", "step").share("x", "step")
    kernel = tw.compile(ops.deconv2d, x, tw.const(w), tw.const(b), stride=2, target="opencl", schedule=schedule)
    both = tw.to_device(np.full((2, 20, 15, 15), 7, "float32"))
    kernel(tw.to_device(x), out=both[:1])
    result, beyond = both.get()
    np.testing.assert_allclose(result, ops.deconv2d.reference(x, w, b, stride=2)[0], atol=1e-4)
    assert (beyond == 7).all()


def test_unrolled_steps_under_one_condition_rejoin_once():
    """PoCL would take time that doubles with each."""

    @tw.op
    def spread(x):
        return tw.scan(x.shape, lambda before, t, i: before[5] + x[t, i], axis=0, init=1)

    steps = tw.Schedule().split("t", 16, into=["block", "step"], tail="peel").unroll("step").bind("i", "item")
    x = values(37, 13)
    kernel = tw.compile(spread, x, target="opencl", schedule=steps)
    assert kernel.source("opencl").count("TW_REJOIN;") == 1
    np.testing.assert_allclose(kernel(x), spread.reference(x), atol=1e-4)


@pytest.mark.parametrize(("tail", "double"), [("guard", False), ("guard", True), ("pad", True), ("peel", False)])
def test_shared_tiles_cover_ragged_edges(tail, double):
    a, b = values(21, 37), values(37, 18)
    a[20, 36] = np.inf
    schedule = tiled(tail, double=double, layout=["depth"], pad=1)
    kernel = tw.compile(ops.matmul, a, b, target="opencl", schedule=schedule)
    assert_close(kernel(a, b), a @ b)
    assert "__local" in kernel.source("opencl")
    assert kernel.source("opencl").count("barrier(") == (1 if double else 2)


@pytest.mark.parametrize(("buffers", "depth"), [(3, 100), (5, 20)])
def test_copies_run_several_steps_ahead(buffers, depth):
    a, b = values(21, depth), values(depth, 18)
    assert_close(tw.compile(ops.matmul, a, b, target="opencl", schedule=tiled("pad", buffers=buffers))(a, b), a @ b)


def test_one_shared_kernel_serves_symbolic_sizes():
    specs = tw.spec(("m", "k")), tw.spec(("k", "n"))
    kernel = tw.compile(ops.matmul, *specs, target="opencl", schedule=tiled("pad", double=True))
    for m, k, n in [(1, 1, 1), (17, 0, 3), (33, 50, 16)]:
        assert_close(kernel(values(m, k), values(k, n)), values(m, k) @ values(k, n))


def test_a_packed_constant_can_live_in_an_image():
    for dtype in ("float32", "float16"):
        a, b = values(20, 70, dtype=dtype), values(70, 99, dtype=dtype)
        schedule = tiled("pad").pack("b", layout=["depth", "across", "columns"], image=True)
        kernel = tw.compile(ops.matmul, a, tw.const(b), target="opencl", schedule=schedule)
        assert "image2d_t" in kernel.source("opencl")
        assert_close(kernel(a), (a.astype("float64") @ b).astype(dtype), dtype)


def test_an_image_can_be_read_an_element_at_a_time():
    a, b = values(3, 7), values(7, 5)
    schedule = tw.Schedule().bind("i", "group").bind("j", "item").pack("b", layout=["k", "j"], image=True)
    assert_close(tw.compile(ops.matmul, a, tw.const(b), target="opencl", schedule=schedule)(a), a @ b)


@tw.op
def greatest(x):
    return tw.compute((), lambda: tw.max(lambda r: x[r], over=x.shape[0]))


@pytest.mark.parametrize("items", [1, 64, 100, 256])
def test_a_work_group_reduces_together(items):
    x = -np.arange(1, 301, dtype=np.float32)[::-1]
    schedule = tw.Schedule().split("r", items, into=["step", "lane"]).reduce_across("lane")
    kernel = tw.compile(greatest, x, target="opencl", schedule=schedule)
    assert kernel(x) == -1
    assert np.isnan(kernel(np.where(x == -200, np.nan, x)))


@tw.op
def total(x):
    return tw.compute((), lambda: tw.sum(lambda r: x[r], over=x.shape[0]) + 5)


def test_a_long_reduction_is_split_among_groups():
    x = np.arange(100_003, dtype=np.int64)
    kernel = compile_for(small_gpu(compute_units=8), total, x)
    assert kernel(x) == x.sum() + 5
    assert kernel.source("opencl").count("__kernel") == 2


@pytest.mark.parametrize("op", [ops.softmax, ops.layer_norm])
def test_a_row_is_reduced_and_written_by_one_kernel(op):
    kernel = compile_for(small_gpu(), op, tw.spec(("rows", "length")))
    assert kernel.source("opencl").count("__kernel") == 1
    for shape in [(11, 300), (3, 2)]:
        assert_close(kernel(values(*shape)), op.reference(values(*shape)))


LAYERS = {
    "deconv": (ops.deconv2d, [(2, 9, 5, 7)], [(9, 17, 3, 3), (17,)], {"stride": 2, "padding": 1, "activation": "relu"}),
    "deconv_by_input": (
        ops.deconv2d,
        [(1, 6, 5, 12), (12, 16, 4, 4)],
        [],
        {"stride": 2, "padding": 1, "layout": "NHWC"},
    ),
    "conv": (ops.conv2d, [(2, 9, 9, 3)], [(20, 3, 3, 3)], {"padding": 1, "layout": "NHWC"}),
    "depthwise": (ops.conv2d, [(1, 7, 9, 12)], [(12, 1, 3, 3)], {"padding": 1, "groups": 12, "layout": "NHWC"}),
    "pool": (ops.max_pool2d, [(2, 3, 9, 16)], [], {"kernel": 3, "stride": 2, "padding": 1}),
    "patches": (ops.images2neibs, [(2, 4, 5, 6)], [], {"kernel": 3, "padding": 1}),
    "resize": (ops.upsample2d, [(1, 3, 5, 6)], [], {"scale": 2, "mode": "bilinear"}),
    "softmax": (ops.softmax, [(5, 100)], [], {}),
}


def check_sketches(layer, target, variations):
    """Each sketch with its default choices and with random ones. Returns the sketches' names."""
    op, input_shapes, constant_shapes, attributes = LAYERS[layer]
    inputs, constants = ([values(*shape) for shape in shapes] for shapes in (input_shapes, constant_shapes))
    program, draw = program_of(op, *inputs, *map(tw.const, constants), **attributes), random.Random(0)
    sketches = compiler.tunable(program, target)[-1][1]
    for sketch in sketches:
        drawn = ({key: draw.choice(options) for key, options in sketch.space.items()} for _ in range(200))
        fitting = [each for each in map(sketch.directives, drawn) if each][:variations]
        for directives in [sketch.directives(sketch.default), *fitting]:
            kernel = compiler.compile_program(program, target, directives, sketch.name)
            assert_close(kernel(*inputs), op.reference(*inputs, *constants, **attributes))
    return {sketch.name for sketch in sketches}


@pytest.mark.parametrize(
    ("layer", "variations"), [("deconv", 0), ("pool", 0), *[pytest.param(x, 2, marks=pytest.mark.slow) for x in LAYERS]]
)
def test_every_sketch_gives_the_reference(layer, variations):
    assert ("tiles" in check_sketches(layer, small_gpu(), variations)) == ("conv" in layer)


@pytest.mark.parametrize("limits", [{"max_group_size": 1}, {"max_group_size": 16, "local_bytes": 1024}])
def test_the_default_schedule_respects_small_limits(limits):
    a, b = values(40, 64), values(64, 48)
    assert_close(compile_for(small_gpu(**limits), ops.matmul, a, b)(a, b), a @ b)


@pytest.mark.parametrize(("dtype", "wide"), [("uint8", "tw_words4"), ("float16", "tw_words4"), ("float32", "float4")])
def test_copies_move_sixteen_bytes_at_a_time(dtype, wide):
    x = (values(1, 2, 2, 32) * 20 + 100).astype(dtype)
    kernel = compile_for(small_gpu(), ops.upsample2d, x, scale=2, layout="NHWC")
    np.testing.assert_array_equal(kernel(x), x.repeat(2, 1).repeat(2, 2))
    body = kernel.source("opencl").partition("{")[2]
    assert len(re.findall(rf"\*\(__global {wide} \*\)\(x_", body)) == 1
    assert body.count(f"*(__global {wide} *)(out_") == body.count("out_") > 0


@pytest.mark.parametrize(
    ("dtype", "precision", "capability", "instruction"),
    [
        ("float32", "exact", 90, None),
        ("float32", "tf32", 90, "tf32"),
        ("float16", "exact", 90, "f16"),
        ("float16", "exact", 0, None),
    ],
)
def test_tensor_cores_are_used_only_where_allowed(dtype, precision, capability, instruction):
    target = small_gpu(nvidia_capability=capability)
    specs = [tw.spec((256, 256), dtype)] * 2
    source = compile_for(target, ops.matmul, *specs, precision=precision).source("opencl")
    assert f".f32.{instruction}.{instruction}.f32" in source if instruction else "asm" not in source


@pytest.mark.parametrize("constant", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(("dtype", "precision"), [("float16", "exact"), ("float32", "tf32")])
def test_a_tensor_core_schedule_runs_on_any_device(dtype, precision, constant):
    a, b = values(70, 50, dtype=dtype), values(50, 41, dtype=dtype)
    a[3, 4], a[5, 6] = np.inf, np.nan
    program = program_of(ops.matmul, a, tw.const(b) if constant else b)
    sketches = compiler.tunable(program, small_gpu(nvidia_capability=90), precision)[0][1]
    (directives,) = [sketch.directives(sketch.default) for sketch in sketches if sketch.name == "tensor_cores"]
    kernel = compiler.compile_program(program, device(), directives, "test", precision)
    assert ("mma.sync" in kernel.source("opencl")) == (device().nvidia_capability >= 80)
    np.testing.assert_allclose(kernel(*[a, b][: 2 - constant]), a.astype("float64") @ b, atol=0.02, rtol=2e-3)


@pytest.mark.parametrize(
    ("schedule", "changes", "message"),
    [
        (tiled(), {"local_bytes": 1024}, "bytes of local memory"),
        (tiled().share("c", "step"), {}, "reads no tensor 'c'"),
        (tiled().share("a", "depth"), {}, "already shared"),
        (tiled(buffers=17), {}, "from 1 to 16 buffers"),
        (tiled(layout=["i0"]), {}, "the layout names"),
        (tiled("pad").tensor_cores("step"), {}, 'precision="tf32"'),
        (tiled("pad").tensor_cores("depth"), {}, "share both operands"),
        (tiled().pack("b", layout=["depth"], image=True), {}, "pass a tw.const"),
        (tw.Schedule().bind("j", "item").share("a", "j", double=True), {}, "needs a reduction loop"),
        (tw.Schedule().reduce_across("j"), {}, "takes one loop of a sum"),
    ],
)
def test_refusals(schedule, changes, message):
    with pytest.raises(tw.Error, match=message):
        compile_for(device(**changes), ops.matmul, values(20, 40), values(40, 20), schedule=schedule)


@pytest.mark.parametrize("schedule", [tw.Schedule().share("a", "k"), tw.Schedule().reduce_across("k")])
def test_work_group_directives_are_refused_on_a_cpu(schedule):
    with pytest.raises(tw.Error, match="OpenCL"):
        tw.compile(ops.matmul, values(4, 4), values(4, 4), schedule=schedule)


@pytest.mark.slow
def test_the_shipped_schedules_still_fit_the_benchmark():
    h200 = device(family="sm_90")
    for job in gpu.jobs_of([row for row in listed_rows() if row.set != "dense"], tensor_cores=True):
        for layout in job.row.layouts:
            program = gpu.compile_ours(
                job, layout, lambda *given, target, precision, **rest: program_of(*given, **rest)
            )
            assert lookup.find(program, h200, job.precision, None)[1].startswith("shipped"), (job.name, layout)


def under_oclgrind(statements, tmp_path):
    """What Oclgrind reports. It exits with 0 whatever it finds."""
    need(shutil.which("oclgrind"), "Oclgrind is not installed")
    script = f"from tests.codegen.gpu.test_work_groups import *\nassert 'Oclgrind' in device().device\n{statements}"
    log, root = tmp_path / "log", ROOT
    command = ["oclgrind", "--data-races", "--uniform-writes", "--log", log, sys.executable, "-c", script]
    result = subprocess.run(
        command, cwd=root, env=os.environ | {"TILEWRIGHT_CACHE": str(tmp_path)}, capture_output=True, text=True
    )
    return result, log.read_text()


@pytest.mark.parametrize(
    "statements",
    [
        "test_shared_tiles_cover_ragged_edges('guard', False); test_shared_tiles_cover_ragged_edges('pad', True)\n"
        "test_a_work_group_reduces_together(100); test_a_row_is_reduced_and_written_by_one_kernel(ops.softmax)\n"
        "check_sketches('deconv', small_gpu(), 0); test_copies_run_several_steps_ahead(3, 100)\n"
        "from tests.codegen.gpu.test_chains import test_plain_attention_is_one_kernel_that_stores_no_scores as chain\n"
        "chain('causal', False)",
        pytest.param("for layer in LAYERS: check_sketches(layer, small_gpu(), 1)", marks=pytest.mark.slow),
    ],
    ids=["staged", "every sketch"],
)
def test_oclgrind_finds_no_race_and_no_stray_access(statements, tmp_path):
    result, log = under_oclgrind(statements, tmp_path)
    assert (result.returncode, log) == (0, ""), result.stderr


@pytest.mark.slow
def test_oclgrind_would_notice_a_missing_barrier(tmp_path):
    statements = "from tilewright.codegen.gpu import sharing\nsharing.guard_reuse = lambda nest: nest\n"
    statements += "test_shared_tiles_cover_ragged_edges('guard', False)"
    assert "data race" in under_oclgrind("import tilewright.codegen.lower\n" + statements, tmp_path)[1]


def test_default_schedules_leave_tensor_cores_to_real_matrix_products(opencl):
    @tw.op
    def scaled_sums(scales, x):
        return tw.compute((13, 16), lambda i, j: tw.sum(lambda r: scales[j] * x[i, r], 3))

    @tw.op
    def nothing(a, b):
        return tw.compute((64, 64, 0), lambda i, j, k: tw.sum(lambda r: a[i, r, k] * b[r, j], 64))

    card = device(is_gpu=True, compute_units=1, max_group_size=1024, nvidia_capability=90)
    for op, shapes in (scaled_sums, [(16,), (13, 3)]), (nothing, [(64, 64, 0), (64, 64)]):
        program = program_of(op, *[tw.spec(shape, "float16") for shape in shapes])
        ((_, sketches),) = compiler.tunable(program, card)
        assert "tensor_cores" not in [sketch.name for sketch in sketches]


def test_an_operand_that_data_choose_is_shared_too():
    @tw.op
    def experts(x, w, chosen):
        return tw.compute((2, 40, 24), lambda t, i, o: tw.sum(lambda k: x[t, i, k] * w[chosen[t], k, o], 50))

    inputs = [values(2, 40, 50), values(3, 50, 24), np.int32([2, 0])]
    program = program_of(experts, *inputs)
    kernel = with_sketch(small_gpu(), program, "tiles")
    assert "w_tile" in kernel.source("opencl")
    assert_right(kernel, program, inputs)
    with pytest.raises(tw.Error, match="1000000"):
        kernel(*inputs[:2], np.int32([2, 1000000]))


@pytest.mark.parametrize("buffers", [1, 2, 3])
def test_sharing_what_only_the_epilogue_reads_loses_no_terms(buffers):
    shifted = tw.op(lambda x, y: tw.compute((4,), lambda i: tw.sum(lambda r: x[i, r], 6) + y[i]))
    schedule, x, y = tw.Schedule().bind("i", "item").share("y", at="r", buffers=buffers), values(4, 6), values(4)
    assert_close(compile_for(device(), shifted, x, y, schedule=schedule)(x, y), x.sum(1) + y)
