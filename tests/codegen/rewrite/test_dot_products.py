"""Integer sums of products keep every bit when they take several terms at a time."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.c_programs import build_and_run
from tests.export.test_operators import PRELUDE, calls_in_c
from tests.running import assert_same
from tilewright import ops
from tilewright.compiler import compile_program
from tilewright.declare import program_of
from tilewright.export import export
from tilewright.runtime.cpus import NAMED_CPUS, why_not_runnable
from tilewright.runtime.kernel import artifact_of
from tilewright.runtime.target_names import resolve_target

random = np.random.default_rng(18)


def extremes(shape, dtype, least=None, greatest=None):
    """Half of the values are the ends of the range, where an instruction that saturates goes wrong."""
    limits = np.iinfo(dtype)
    least, greatest = limits.min if least is None else least, limits.max if greatest is None else greatest
    ends = random.choice([least, greatest], shape)
    return np.where(random.random(shape) < 0.5, ends, random.integers(least, greatest + 1, shape)).astype(dtype)


@tw.op
def product(a, b):
    return tw.compute(
        (a.shape[0], b.shape[1]),
        lambda i, j: tw.sum(lambda k: a[i, k].astype("int32") * b[k, j].astype("int32"), over=a.shape[1]),
    )


@tw.op
def product_with_zeros(a, a_zero, b, b_zeros):
    def term(i, j, k):
        return (a[i, k].astype("int32") - a_zero[()]) * (b[k, j].astype("int32") - b_zeros[j])

    return tw.compute((a.shape[0], b.shape[1]), lambda i, j: tw.sum(lambda k: term(i, j, k), over=a.shape[1]))


def layer(op, x_shape, w_shape, outputs, dtype="uint8", zeros=(201, 0), **attributes):
    @tw.op
    def quantised(x, w, bias):
        return op(x.quantised(0.02, zeros[0]), w, bias, out_scale=0.3, out_zero_point=100, **attributes)

    w = tw.const(extremes(w_shape, "uint8" if zeros[1] else "int8"), scale=0.01, zero_point=zeros[1])
    return quantised, [extremes(x_shape, dtype)], [w, tw.const(extremes(outputs, "int32", -999, 999))]


def matrices(left, right, *weight_range):
    return product, [extremes((13, 67), left)], [tw.const(extremes((67, 37), right, *weight_range))]


# An op, its inputs and its constants.
CASES = {
    "u8 by s8": matrices("uint8", "int8"),
    "s8 by s8": matrices("int8", "int8"),
    "u8 by u8": matrices("uint8", "uint8"),
    "seven bits": matrices("uint8", "int8", -64, 64),
    "just over seven bits": matrices("uint8", "int8", -65, 64),
    "two inputs": (product, [extremes((33, 22), "int8"), extremes((22, 40), "uint8")], []),
    "zero points as inputs": (
        product_with_zeros,
        [extremes((33, 22), "uint8"), np.array(77, "uint8"), extremes((22, 40), "int8"), extremes(40, "int8")],
        [],
    ),
    "convolution": layer(ops.conv2d, (1, 7, 9, 7), (20, 7, 3, 3), 20, padding=1, layout="NHWC"),
    "planar, in groups": layer(ops.conv2d, (2, 12, 7, 19), (16, 6, 3, 3), 16, "int8", (-5, 99), padding=1, groups=2),
    "depthwise": layer(ops.conv2d, (1, 9, 9, 24), (24, 1, 3, 3), 24, padding=1, groups=24, layout="NHWC"),
    "transposed": layer(ops.deconv2d, (1, 5, 6, 10), (10, 18, 3, 3), 18, stride=2, padding=1, layout="NHWC"),
}
QUICK = ["u8 by s8", "seven bits", "just over seven bits", "convolution"]


def runnable(name):
    if name != "cpu" and (reason := why_not_runnable(NAMED_CPUS[name])):
        pytest.skip(reason)
    return name


def uses_dots(kernel):
    return "dot_product" in kernel.source("schedule")


@pytest.mark.parametrize(
    ("case", "target"),
    [
        pytest.param(case, target, marks=[] if case in QUICK and target != "x86-64-v2" else [pytest.mark.slow])
        for case in CASES
        for target in ("x86-64-v2", "x86-64-v3", "x86-64-v4:vnni")
    ],
)
def test_every_bit_is_kept(case, target):
    op, inputs, constants = CASES[case]
    kernel = tw.compile(op, *inputs, *constants, target=runnable(target))
    assert uses_dots(kernel)
    assert_same(kernel(*inputs), op.reference(*inputs, *constants))


@pytest.mark.slow
def test_every_bit_is_kept_on_arm(tmp_path):
    includes, body, expected = ['#include "check.h"'], [], {}
    for number, (op, inputs, constants) in enumerate(CASES.values()):
        if any(x.ndim == 0 for x in inputs):  # the program passes views
            continue
        kernel, name = tw.compile(op, *inputs, *constants, target="aarch64:dotprod"), f"kernel_{number}"
        assert uses_dots(kernel)
        kernel.save(tmp_path / "kernel.twk")
        export(tmp_path / "kernel.twk", tmp_path, name)
        want = op.reference(*inputs, *constants)
        includes.append(f'#include "{name}.h"')
        body += ["{", *calls_in_c(tmp_path, name, inputs, [want], [], False), "}"]
        expected |= {f"{name}.{kind}.{len(inputs)}": want for kind in ("dense", "views")}
    (tmp_path / "main.c").write_text("\n".join([*includes, PRELUDE, "int main(void) {", *body, "return 0;", "}", ""]))
    build_and_run(tmp_path, tmp_path / "main.c", "aarch64", "cortex-a76")
    for file, want in expected.items():
        assert_same(np.fromfile(tmp_path / file, want.dtype).reshape(want.shape), want)


@pytest.mark.parametrize(
    ("case", "target", "instruction"),
    [
        ("u8 by s8", "x86-64-v2", r"pmaddwd.*%xmm"),
        ("u8 by s8", "x86-64-v3", r"vpmaddwd.*%ymm"),
        ("u8 by u8", "x86-64-v3", r"vpmovzxbw.*%ymm"),
        ("seven bits", "x86-64-v3", r"vpmaddubsw.*%ymm"),
        ("s8 by s8", "x86-64-v3:vnni", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("u8 by s8", "x86-64-v4:vnni", r"vpdpbusd.*%zmm"),
        ("u8 by s8", "aarch64:dotprod", r"sdot\s+v\d+\.4s"),
        ("u8 by u8", "aarch64:cortex-a76", r"udot\s+v\d+\.4s"),
    ],
)
def test_weights_stay_bytes_for_the_targets_instruction(case, target, instruction):
    op, inputs, constants = CASES[case]
    kernel = tw.compile(op, *inputs, *constants, target=target)
    assert re.search(instruction, kernel.source("asm"))
    assert sum(data.nbytes for data in artifact_of(kernel).constants) < 2 * 67 * 37


def test_a_zero_point_joins_the_bias():
    op, inputs, constants = CASES["convolution"]
    loops = tw.compile(op, *inputs, *constants, target="x86-64-v4:vnni").source("loops")
    assert "+ out_bias[" in loops
    assert " bias[" not in loops
    assert "- 201" not in loops


def test_sums_wrap_as_written():
    a, b = np.full((9, 6), -(2**15), "int16"), np.full((6, 20), -(2**15), "int16")
    kernel = tw.compile(product, a, tw.const(b), schedule=tw.Schedule().dot_product("k"))
    assert_same(kernel(a), (a.astype("int64") @ b).astype("int32"))


def test_sizes_may_be_symbolic():
    specs = tw.spec(("M", "K"), "int8"), tw.spec(("K", "N"), "int8")
    kernel = tw.compile(product, *specs, target=runnable("x86-64-v3"))
    assert uses_dots(kernel)
    for m, k, n in (1, 1, 1), (5, 0, 3), (7, 13, 35), (20, 64, 17):
        a, b = extremes((m, k), "int8"), extremes((k, n), "int8")
        assert_same(kernel(a, b), a.astype("int32") @ b)


def test_a_dumped_schedule_gives_the_same_loops(tmp_path):
    op, inputs, constants = CASES["convolution"]
    kernel = tw.compile(op, *inputs, *constants, target="x86-64-v3")
    (tmp_path / "dumped.toml").write_text(kernel.source("schedule"))
    again = tw.compile(op, *inputs, *constants, target="x86-64-v3", schedule=tmp_path / "dumped.toml")
    assert again.source("loops") == kernel.source("loops")


def test_a_schedule_that_does_not_ask_keeps_its_axes():
    op, inputs, constants = CASES["u8 by s8"]
    kernel = tw.compile(op, *inputs, *constants, target="x86-64-v3", schedule=tw.Schedule().pack("a"))
    assert "for k in range(67)" in kernel.source("loops")


def test_a_target_without_the_instructions_spells_them_out(opencl):
    op, inputs, constants = CASES["s8 by s8"]
    kernel = tw.compile(op, *inputs, *constants, target=opencl, schedule=tw.Schedule().dot_product("k"))
    assert_same(kernel(*inputs), op.reference(*inputs, *constants))


# What the PTX manual says that the instruction does, for a device that lacks it.
DP4A_IN_C = """
#define BYTE_u32(word, n) (int)(uchar)((uint)(word) >> 8 * n)
#define BYTE_s32(word, n) (int)(char)((uint)(word) >> 8 * n)
#define DP4A(A, B, total, a, b) for (int n = 0; n < 4; n++) total = (uint)total + BYTE_##A(a, n) * BYTE_##B(b, n);
"""
DP4A = re.compile(r'asm\("dp4a\.(\w+)\.(\w+) %0, %1, %2, %0;" : "\+r"\((.+)\) : "r"\((.+)\), "r"\((.+)\)\);')


@pytest.mark.parametrize("case", [pytest.param(x, marks=[] if x == "u8 by s8" else [pytest.mark.slow]) for x in CASES])
def test_nvidia_gets_dp4a(opencl, case):
    op, inputs, constants = CASES[case]
    device = resolve_target(opencl)
    card = replace(device, is_gpu=True, max_group_size=min(device.max_group_size, 256), nvidia_capability=61)
    built = artifact_of(compile_program(program_of(op, *inputs, *constants), card, {}, "test"))
    source, count = DP4A.subn(r"DP4A(\1, \2, \3, \4, \5)", built.code.source)
    assert count
    source = built.code.source if device.can.dot_products else DP4A_IN_C + source
    kernel = tw.Kernel(replace(built, code=replace(built.code, target=device, source=source)))
    assert_same(kernel(*inputs), op.reference(*inputs, *constants))


@pytest.mark.parametrize(
    ("dtype", "axis", "message"), [("int8", "j", "no reduction axis 'j'"), ("int32", "k", "fit in 16 bits")]
)
def test_refusals(dtype, axis, message):
    a = tw.spec((8, 8), dtype)
    with pytest.raises(tw.Error, match=message):
        tw.compile(product, a, a, schedule=tw.Schedule().dot_product(axis).unroll("i"))
