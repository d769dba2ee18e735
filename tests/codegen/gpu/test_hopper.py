"""Products of four warps and asynchronous copies: on a Hopper card if there is one, and else on a stand-in."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.c_programs import build_and_run
from tests.codegen.gpu.devices import H200, assert_right, compile_for, device, small_gpu, values, with_sketch
from tests.export.test_operators import PRELUDE, calls_in_c
from tests.fuzz.hopper import stand_in, standing_in
from tilewright import compiler, ops
from tilewright.declare import program_of
from tilewright.export import export
from tilewright.runtime import probes
from tilewright.runtime.kernel import prepare
from tilewright.runtime.target_names import resolve_target

pytestmark = pytest.mark.usefixtures("opencl")
SMALL = {"rows": 64, "teams": 1}


@pytest.fixture
def hopper():
    if (target := resolve_target("opencl")).has_wgmma:
        yield target
    else:
        with standing_in():
            yield stand_in()


@pytest.fixture
def card():
    if not resolve_target("opencl").has_wgmma:
        pytest.skip("there is no Hopper card")


@tw.op
def product(a, b, *, a_turned, b_turned):
    return ops.matmul(a.T if a_turned else a, b.T if b_turned else b)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "a_turned", "b_turned", "choices"),
    [
        slow("float16", False, False, {"columns": 64, "depth": 64, "buffers": 4}),
        slow("float16", True, True, {"columns": 48, "depth": 32, "buffers": 2}),
        slow(ml_dtypes.bfloat16, True, False, {"rows": 128, "teams": 2, "columns": 16, "depth": 128, "buffers": 1}),
        slow("float32", False, True, {"rows": 128, "columns": 32, "depth": 32, "buffers": 3}),
        slow("float32", True, False, {"columns": 16, "depth": 16, "buffers": 6}),
    ],
)
def test_operands_may_lie_either_way(hopper, dtype, a_turned, b_turned, choices):
    a, b = values(72, 136, dtype=dtype), values(136, 88, dtype=dtype)
    a[3, 135], a[71, 6] = np.inf, np.nan
    a, b = np.ascontiguousarray(a.T if a_turned else a), np.ascontiguousarray(b.T if b_turned else b)
    program, precision = program_of(product, a, b, a_turned=a_turned, b_turned=b_turned), "tf32"
    kernel = with_sketch(hopper, program, "warp_groups", precision, **SMALL | choices)
    assert "wgmma.mma_async" in kernel.source("opencl")
    assert_right(kernel, program, [a, b], precision)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "layout"), [(ops.conv2d, "NHWC"), (ops.deconv2d, "NHWC"), (ops.deconv2d, "NCHW")])
def test_borders_and_missing_taps_pass_through_the_buffers(hopper, op, layout):
    x, w = values(2, 16, 5, 16, dtype="float16"), values(16, 16, 3, 3, dtype="float16")
    program = program_of(op, x, tw.const(w), stride=2, padding=1, layout=layout)
    kernel = with_sketch(hopper, program, "warp_groups", **SMALL, depth=32, buffers=5)
    assert "cp.async.cg" in kernel.source("opencl")
    assert_right(kernel, program, [x])


def test_float32_operands_are_rounded_and_not_cut(hopper):
    a, b = np.full((64, 32), 1 + 2**-10 - 2**-20, np.float32), np.eye(32, 16, dtype=np.float32)
    kernel = with_sketch(hopper, program_of(ops.matmul, a, tw.const(b)), "warp_groups", "tf32", depth=16, buffers=2)
    assert (kernel(a) == 1 + 2**-10).all()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "causal"), [("float16", True), (ml_dtypes.bfloat16, False), ("float32", True)])
def test_attention(hopper, dtype, causal):
    inputs = [values(2, length, 16, dtype=dtype, seed=seed) for seed, length in enumerate((70, 90, 90), 1)]
    program = program_of(ops.attention, *inputs, causal=causal)
    kernel = with_sketch(hopper, program, "chain_on_warp_groups", "tf32", **SMALL, keys=16)
    assert_right(kernel, program, inputs, "tf32")


@pytest.mark.parametrize(
    ("missing", "present", "absent"),
    [
        ({}, ["wgmma", "cp.async"], ["mma.sync"]),
        ({"has_async_copies": False}, ["wgmma"], ["cp.async"]),
        ({"has_wgmma": False}, ["mma.sync"], ["wgmma"]),
    ],
)
def test_only_what_was_probed_is_used(missing, present, absent):
    specs = [tw.spec((512, 512), "bfloat16")] * 2
    source = compile_for(device(**vars(H200) | missing), ops.matmul, *specs).source("opencl")
    assert ".bf16.bf16" in source and all(x in source for x in present) and not any(x in source for x in absent)


def test_without_large_local_memory_tiles_stay_within_what_is_reported():
    target = device(**vars(H200) | {"large_local_bytes": 0})
    source = compile_for(target, ops.matmul, *[tw.spec((4096, 4096), "float16")] * 2).source("opencl")
    sizes = [int(line.partition("[")[2].partition("]")[0]) for line in source.splitlines() if "aligned(" in line]
    assert "wgmma" in source and 0 < 2 * sum(sizes) <= 48 << 10


def test_the_schedule_of_four_warps_runs_on_any_device():
    a, b = values(70, 40, dtype="float16"), values(40, 24, dtype="float16")
    program = program_of(ops.matmul, a, b)
    (sketch,) = [each for each in compiler.tunable(program, H200)[0][1] if each.name == "warp_groups"]
    directives = sketch.directives({**SMALL, "columns": 16, "depth": 32, "buffers": 3})
    kernel = compiler.compile_program(program, small_gpu(local_bytes=32768), directives, "test")
    assert "asm" not in kernel.source("opencl")
    assert_right(kernel, program, [a, b])


def test_code_for_hopper_never_runs_with_its_products_in_comments(tmp_path):
    import pyopencl as cl

    from tilewright.runtime.opencl.devices import find_device

    kernel = compile_for(H200, ops.matmul, *[tw.spec((256, 256), "float16")] * 2)
    with pytest.raises(cl.Error, match="would skip its products"):
        cl.Program(cl.Context([find_device()]), kernel.source("opencl")).build()
    if not resolve_target("opencl").has_wgmma:
        with pytest.raises(tw.Error, match="compile it again for this one"):
            prepare(kernel)


def test_probes_run_once_for_a_driver(monkeypatch, tmp_path):
    tried = []
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(probes, "_probe", lambda target, source: tried.append(target) or {"has_wgmma": True})
    found = [probes.probed(device(nvidia_capability=90, driver=driver)) for driver in ("1", "1", "2")]
    assert all(each.has_wgmma for each in found) and len(tried) == 2
    assert not probes.probed(device(nvidia_capability=75)).has_wgmma


def test_a_probe_tells_what_works():
    from tilewright.runtime.opencl.devices import find_device

    source = "__kernel void probe(__global int *right) { right[get_local_id(0)] = %s; }"
    answers = [probes._works(find_device(), source % text) for text in ("1", "get_local_id(0) < 9", "nonsense")]
    assert answers == [True, False, False]


@pytest.mark.slow
def test_an_export_builds_it_too(card, tmp_path):
    a, b = values(130, 64, dtype="float16"), values(64, 72, dtype="float16")
    kernel = with_sketch(
        resolve_target("opencl"), program_of(ops.matmul, tw.spec(("M", 64), a.dtype), b), "warp_groups"
    )
    kernel.save(tmp_path / "kernel.twk")
    export(tmp_path / "kernel.twk", tmp_path, "product")
    calls = calls_in_c(tmp_path, "product", [a, b], [want := kernel(a, b)], [130], opencl=True)
    includes = [f'#include "{name}.h"' for name in ("check", "product", "opencl_queue")]
    lines = [*includes, PRELUDE, "int main(void) {", "open_queue();", *calls, "return 0;", "}", ""]
    (tmp_path / "main.c").write_text("\n".join(lines))
    build_and_run(tmp_path, tmp_path / "main.c", "opencl")
    assert (tmp_path / "product.dense.2").read_bytes() == want.tobytes()
