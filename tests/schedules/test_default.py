"""The default scheduler fits its tiles to each CPU, and every choice that it offers the tuner is right."""

import random
import re

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.codegen import pipeline
from tilewright.compiler import compile_program, tunable
from tilewright.declare import program_of
from tilewright.dsl.errors import ScheduleError, blame
from tilewright.runtime.kernel import artifact_of
from tilewright.runtime.target_names import resolve_target

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def innermost_loops(assembly):
    """The instructions between a label and the first jump back to it, where no other loop lies between."""
    lines, labels, last_end = assembly.splitlines(), {}, -1
    for number, line in enumerate(lines):
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = number
        elif (jump := re.search(r"\s(\.LBB\w+)$", line)) and jump[1] in labels:
            if labels[jump[1]] > last_end:
                yield lines[labels[jump[1]] : number]
            last_end = number


@pytest.mark.parametrize(
    ("cpu", "multiply", "least"),
    [
        ("x86-64-v3", r"vfmadd\w+ps.*%ymm", 10),
        ("x86-64-v4", r"vfmadd\w+ps.*%zmm", 20),
        ("aarch64:cortex-a76", r"fmla\s+v\d+\.4s", 16),
    ],
)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_tile_fills_the_registers_without_spilling(cpu, multiply, least, layout):
    x = tw.spec((1, 24, 48, 64) if layout == "NHWC" else (1, 64, 24, 48))
    kernel = tw.compile(ops.deconv2d, x, tw.const(normal(64, 96, 4, 4)), stride=2, padding=1, layout=layout, target=cpu)
    hot = max(innermost_loops(kernel.source("asm")), key=lambda loop: len(re.findall(multiply, "\n".join(loop))))
    assert len(re.findall(multiply, "\n".join(hot))) >= least
    assert [line for line in hot if re.search(r"%[xyz]mm\d+, -?\d*\(%r[sb]p\)|st[rp]\s+q.*\[sp", line)] == []


def test_scratch_is_a_few_rows_and_never_a_matrix_of_patches():
    kernel = tw.compile(ops.conv2d, tw.spec((1, 512, 64, 32)), tw.const(normal(32, 32, 3, 3)), padding=1, layout="NHWC")
    code = artifact_of(kernel).code
    assert 0 < code.shared_scratch.offset + code.worker_scratch.offset < 512 * 64 * 32 * 4 / 8


def test_a_long_float_sum_keeps_its_accuracy():
    @tw.op
    def totals(x):
        return tw.sum(lambda i, j: x[i, j], over=x.shape), tw.compute(
            3, lambda j: tw.sum(lambda i: x[i, j], x.shape[0])
        )

    x = np.full((2_000_000, 3), 0.1, np.float32)
    whole, columns = totals(x)
    np.testing.assert_allclose([whole / 3, *columns], 200_000, rtol=5e-5)


CASES = {
    "deconv": (ops.deconv2d, [(2, 9, 21, 36)], [(36, 20, 3, 4), (20,)], {"stride": 2, "padding": 1, "layout": "NHWC"}),
    "deconv_planar": (ops.deconv2d, [(1, 33, 9, 37)], [(33, 3, 5, 5)], {"stride": 3, "padding": 2}),
    "deconv_turned": (ops.deconv2d, [(1, 9, 37, 33)], [(33, 2, 5, 5)], {"stride": 3, "padding": 2, "layout": "NHWC"}),
    "transpose": (ops.transpose, [(70, 45)], [], {}),
    "deconv_variable": (ops.deconv2d, [(1, 6, 9, 19), (6, 5, 3, 3)], [], {"stride": 2, "padding": 1}),
    "deconv_disjoint": (ops.deconv2d, [(1, 7, 9, 40)], [(40, 12, 2, 2), (12,)], {"stride": 2, "layout": "NHWC"}),
    "grouped": (ops.conv2d, [(1, 11, 13, 24)], [(36, 8, 3, 3)], {"groups": 3, "padding": 1, "layout": "NHWC"}),
    "matmul": (ops.matmul, [(3, 37, 70), (3, 70, 45)], [], {}),
    "pool": (ops.max_pool2d, [(2, 30, 41, 45)], [], {"kernel": 3, "stride": 2, "padding": 1}),
    "bilinear": (ops.upsample2d, [(1, 20, 30, 37)], [], {"scale": 3, "mode": "bilinear"}),
    "softmax": (ops.softmax, [(300, 131)], [], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_random_choices_of_each_sketch_are_right(name):
    op, input_shapes, constant_shapes, attributes = CASES[name]
    inputs, constants = [normal(*shape) for shape in input_shapes], [normal(*shape) for shape in constant_shapes]
    want = op.reference(*inputs, *constants, **attributes)
    program, cpu = program_of(op, *inputs, *map(tw.const, constants), **attributes), resolve_target("cpu")
    draw, checked = random.Random(name), 0
    for sketch in tunable(program, cpu)[-1][1]:
        drawn = ({key: draw.choice(values) for key, values in sketch.space.items()} for _ in range(2000))
        for directives, _ in zip(filter(None, map(sketch.directives, drawn)), range(4), strict=False):
            got = compile_program(program, cpu, directives, "test", cache=False)(*inputs)
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, err_msg=str(directives))
            checked += 1
    assert checked >= 4


def test_a_deep_planar_window_reads_a_channel_last_copy():
    x, w = normal(1, 50, 5, 6), normal(50, 64, 4, 4)
    kernel = tw.compile(ops.deconv2d, x, tw.const(w), stride=2, padding=1)
    assert re.search(r'pack = "x".*last = 1', kernel.source("schedule"))
    np.testing.assert_allclose(kernel(x), ops.deconv2d.reference(x, w, stride=2, padding=1), atol=1e-4)


def test_a_default_that_a_later_pass_refuses_gives_way_to_the_next_sketch(opencl, monkeypatch):
    def refusing_local_memory(nest, plan, *rest):
        with blame(plan.stage.name):
            if plan.shares:
                raise ScheduleError("no room")
        return nest

    a, b = normal(64, 64), normal(64, 64)
    program, target = program_of(ops.matmul, a, b), resolve_target("opencl")
    (first, *_) = tunable(program, target)[0][1]
    monkeypatch.setattr(pipeline, "cooperate", refusing_local_memory)
    with pytest.raises(tw.Error, match="no room"):  # what was asked for is never replaced
        compile_program(program, target, first.directives(first.default), "test", cache=False)
    kernel = compile_program(program, target, {}, "default", cache=False)
    assert "share" not in kernel.source("schedule") and "bind" in kernel.source("schedule") and kernel.source("ir")
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)
