"""A seeded slice of the fuzzer, and the smallest programs that ever went wrong."""

import contextlib
import re
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from tests.c_programs import FOREIGN, tool
from tests.fuzz.case import Case, Invalid, check, compiled, draw_op, draw_schedule, traced
from tests.fuzz.checks import may_skip_checks
from tests.fuzz.seeded import seeded
from tilewright.compiler import compile_program
from tilewright.runtime.cpus import why_not_runnable
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.directives import Winograd


@pytest.mark.parametrize(
    ("name", "count"),
    [("cpu", 40), ("x86-64-v2", 8), ("opencl", 4)]
    + [
        pytest.param(*each, marks=pytest.mark.slow)
        for each in [("cpu", 400), ("x86-64-v3", 80), ("opencl", 40), (FOREIGN, 20)]
    ],
)
def test_random_programs(name, count, request):
    if name == "opencl":
        request.getfixturevalue("opencl")
    elif why_not_runnable(resolve_target(name)):
        tool("qemu-aarch64" if name == "aarch64" else "qemu-x86_64")

    @seeded(count)
    @given(st.randoms(use_true_random=False))
    def agrees_with_the_evaluator(random):
        case = draw_op(random, name)
        try:
            check(case := draw_schedule(random, case))
        except Invalid:
            reject()
        except Exception as error:
            error.add_note(case.reproducer())
            raise

    agrees_with_the_evaluator()


@pytest.mark.parametrize("count", [3, pytest.param(25, marks=pytest.mark.slow)])
def test_random_products_and_attention(opencl, count):
    right = 0
    for number in range(count):
        draws = Random(number)
        with contextlib.suppress(Invalid):
            check(draw_schedule(draws, draw_op(draws, "opencl", products=True), products=True))
            right += 1
    assert right > count / 2


@pytest.mark.parametrize("count", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_random_windows_through_winograd(count):
    used = set()
    for number in range(count):
        draws = Random(number)
        case = draw_schedule(draws, draw_op(draws, "cpu", precision="fast"))
        with contextlib.suppress(Invalid):
            used.update(type(each) for listed in check(case)[0].values() for each in listed)
    assert Winograd in used


def found(title, body, tensors, *stages, **rest):
    """The tensors are x, y and z, and float32 unless a dtype follows the shape."""
    tensors = [
        (*each, False)[:3] if each and isinstance(each[0], tuple) else (each, "float32", False) for each in tensors
    ]
    lines = [f"def fuzzed({', '.join('xyz'[: len(tensors)])}):", *body.strip().splitlines()]
    source = "\n    ".join(line.strip() for line in lines)
    return pytest.param(Case(source, tensors, stages="\n".join(f"stages.{each}" for each in stages), **rest), id=title)


FOUND = [
    found(
        "a group of two items, whose code PoCL copied for each",
        """
        place = lambda p, q, t, u: (p, q + 2 * (3 - u))
        s = tw.scatter((2, 25), (5, 11, 5, 3), place, lambda p, q, t, u: x[10 - q, 3 * t + 2 * u].astype("float16"))
        return tw.compute((13,), lambda i: tw.sum(lambda r: s[r // 2, 2], 4))
        """,
        [(22, 17)],
        """stage1_sum1 = [
          { split = "u", by = 2, into = ["uo", "ui"], tail = "peel" },
          { split = "uo", by = 2, into = ["uoo", "uoi"] },
          { reduce_across = "ui" },
          { vectorize = "uoi" },
          { vectorize = "t" },
          { split = "q", by = 8, into = ["qo", "qi"], tail = "pad" },
          { unroll = "qi" },
        ]""",
        target="opencl",
        seed=32,
    ),
    found(
        "a clamped counter in the rest of a loop that PoCL vectorised",
        "return tw.compute((3, 2, x.shape[0] - 3), lambda k, i, j: x[tw.maximum(j - 1, 0) + 1])",
        [(("n",), "uint16", False)],
        "out = []",
        sizes={"n": 300},
        target="opencl",
        seed=997,
    ),
    found(
        "a gather whose offsets have known bits",
        "return tw.compute((17, 2), lambda i, j: x.get((i - 1, 0, (j % -3 - i) % 4), 0))",
        [(18, 9, 4)],
        """out = [{ fuse = ["i", "i_phase"], into = "f" }, { split = "f", by = 2, into = ["a", "b"], tail = "peel" },
                  { pack = "x", layout = ["a"] }]""",
    ),
    found(
        "views of a linked kernel whose stages and entry point use one intrinsic",
        """n = tw.size("n")
        return tw.scatter((tw.maximum(n - 1, 0), 5), (n, 2), lambda p, q: (p, 2), lambda p, q: x[q, p])""",
        [(2, "n")],
        sizes={"n": 3},
        seed=904,
    ),
    found(
        "a masked lane at the address of an active one",
        """copy = tw.compute((33,), lambda k: x[k], name="copy")
        return tw.compute((31,), lambda i: copy[i])""",
        [(33,)],
        'out = [{ split = "i", by = 1 }]',
        """copy = [{ split = "k", by = 5, into = ["a", "b"], tail = "shift" }, { split = "a", by = 3 },
                   { vectorize = "a_inner" }, { compute_at = "out.i_inner" }]""",
    ),
    found(
        "lanes that overshoot into the next row",
        "return tw.compute((2, 7), lambda i, j: x[i, j])",
        [(2, 7)],
        """out = [{ split = "j", by = 4 }, { split = "j_inner", by = 8, into = ["a", "b"] },
                  { vectorize = "b" }, { vectorize = "i" }]""",
    ),
    found(
        "a nested sum that is the same in every lane",
        "return tw.compute((8,), lambda i: tw.sum(lambda r: x[i, r] * tw.sum(lambda s: y[r, s], 3), 5))",
        [(8, 5), (5, 3)],
        'out = [{ vectorize = "i" }]',
    ),
    found(
        "an empty reduction beside threads",
        """n = tw.size("n")
        return tw.scatter((0, n - 1), (0, n, 1, n), lambda a, b, c, d: (c, b + d), lambda a, b, c, d: x[b, c, d])""",
        [(("n", 3, "n"), "uint8")],
        sizes={"n": 1},
    ),
    found(
        "a constant read inside a nested reduction",
        "return tw.compute((44,), lambda i: tw.argmin(lambda r: tw.sum(lambda s: x[i, r, s] * y[s], 3), 3))",
        [((44, 3, 3), "int32", True), ((3,), "int32")],
    ),
    found(
        "a scatter that always misses",
        'return tw.scatter((3, 4), (3,), lambda p: (p, -1), lambda p: x[p], outside="error")',
        [(3,)],
    ),
    found(
        "a shifted tail beside a reduction that is empty",
        "return tw.compute(x.shape, lambda i: x[i] + tw.sum(lambda r: x[r] * x[i], x.shape[0] - 3))",
        [("n",)],
        'out = [{ split = "i", by = 4, tail = "shift" }]',
        sizes={"n": 3},
    ),
    found(
        "a padded copy beside a reduction that is empty",
        """n = x.shape[0]
        return tw.compute((3,), lambda i: tw.where(i < n, y.get((i,), 7), 5) + tw.sum(lambda r: x[r], n - 2))""",
        [("n",), ("m",)],
        'out = [{ pack = "y" }]',
        sizes={"n": 2, "m": 5},
    ),
    found(
        "a gather whose lanes all read one element",
        "return tw.compute((2,), lambda i: x[i * i // 3 + 2, x.shape[1] - 1])",
        [(3, "n")],
        'out = [{ vectorize = "i" }]',
        sizes={"n": 2},
    ),
    found(
        "a packed copy whose last lanes all read one element",
        "return tw.compute((5, x.shape[1]), lambda i, j: x[i // 2, j])",
        [(3, "n")],
        'out = [{ fuse = ["i", "i_phase"], into = "f" }, { reorder = ["j", "f"] }, { pack = "x", layout = ["f"] }]',
        sizes={"n": 2},
        target="x86-64-v2",
    ),
    found(
        "a product whose zero comes before it would overflow",
        """term = lambda i, r: tw.where(r == 0, 0.0, 1e20 + x[i, r] * 0)
        return tw.compute((3,), lambda i: tw.prod(lambda r: term(i, r), 64))""",
        [(3, 64)],
    ),
    found(
        "work-items that share a tile of symbolic size",
        "return tw.compute((x.shape[0],), lambda i: tw.sum(lambda r, s: x[i, r, s], (3, 4)))",
        [(("n", 3, 4), "int32")],
        'out = [{ reorder = ["r", "i", "s"] }, { reduce_across = "s" }]',
        sizes={"n": 300_000},
        target="opencl",
        scheduler="directives",
    ),
    found(
        "work-items that share an empty sum",
        "return tw.compute((3,), lambda i: tw.sum(lambda r, s: x[i, r, s], (2, 0)) + 1)",
        [(3, 2, 0)],
        'out = [{ reduce_across = "s" }]',
        target="opencl",
        scheduler="directives",
    ),
    found(
        "stored lanes that all lie outside",
        """rows = tw.compute((14, 2), lambda i, j: x[j] * 2, name="rows")
        same = tw.compute((7, 2), lambda i, j: rows[1, j], name="same")
        return tw.compute((2,), lambda j: same[2, j] + same[3, j])""",
        [((2,), "float32", True)],
        """same = [{ split = "i", by = 5, tail = "peel" }, { split = "j", by = 5, tail = "shift" },
                   { fuse = ["j_outer", "j_inner", "i_outer"], into = "f" }, { vectorize = "f" }]""",
        target="opencl",
    ),
    found(
        "a stage named like the sum that is taken out of another",
        """twice = tw.compute((5,), lambda i: x[i] * 2, name="out_sum1")
        return tw.compute((5,), lambda i: twice[i] + tw.sum(lambda r: x[r], 5))""",
        [(5,)],
        'out_sum1 = [{ unroll = "i" }]',
    ),
    found(
        "the greatest of negated integers",
        "return tw.compute((64,), lambda i: tw.max(lambda r: -x[i, r], 4) * tw.max(lambda r: abs(x[i, r]), 4))",
        [((64, 4), "int32")],
        target="opencl",
        seed=3,
    ),
    found(
        "the least int16, negated",
        "return tw.compute((64,), lambda i: (-(x[i] * 0 + np.int16(-32768) + (x[i] & 1)) >> 1) + x[i])",
        [((64,), "int16")],
        target="opencl",
        seed=3,
    ),
    found(
        "the least of means of nothing",
        "return tw.compute((3,), lambda i: tw.minimum(tw.sum(lambda r: x[i, r], 0) / x.get((i, 0), 0), y[i]))",
        [(3, 0), (3,)],
        target="opencl",
        seed=3,
    ),
    found(
        "a loop that ends at half of a negated index",
        "return tw.compute((8, 3, 17), lambda a, b, c: x[c // 4, b * 4 % 8])",
        [(5, 8)],
        """out = [{ fuse = ["b_phase", "c", "a"], into = "f" }, { split = "c_phase", by = 8, tail = "pad" },
                  { reorder = ["c_phase_outer", "c_phase_inner", "f", "b"] }, { split = "f", by = 3 }]""",
        target="opencl",
        seed=3,
    ),
    found(
        "the first of equal negative bytes",
        "return tw.compute((), lambda: tw.argmax(lambda r: y[()].astype('int8'), x.shape[0]))",
        [("n",), ((), "float32")],
        sizes={"n": 4},
        target="opencl",
        seed=573,
    ),
    found(
        "a masked load of four halves",
        """at = lambda a, b, c, t: (1 + a, b, 2 * c - 1)
        return tw.scatter((4, 8, 29), x.shape, at, lambda a, b, c, t: x[a, b, c, t], combine="min")""",
        [((3, 8, 16, 3), "float16")],
        """out = [{ split = "a", by = 3, tail = "pad" }, { split = "c", by = 8, tail = "pad" },
                  { fuse = ["a_outer", "b", "c_outer"], into = "f" }, { split = "f", by = 128 },
                  { reorder = ["f_outer", "f_inner", "t", "a_inner", "c_inner", "c_phase"] },
                  { bind = "f_inner", to = "item" }, { unroll = "t" }, { unroll = "a_inner" },
                  { unroll = "c_inner" }, { unroll = "c_phase" }]""",
        target="opencl",
        seed=325,
    ),
    found(
        "a copy of a constant whose rows were aligned",
        "return tw.compute((), lambda: tw.sum(lambda r, s: x.get((r + s, r), 0), (4, 19)))",
        [((3, 3), "int8", True)],
        """out = [{ split = "r", by = 3, tail = "peel" }, { vectorize = "r_inner" },
                  { pack = "x", layout = ["r_inner"] }, { pack = "x", layout = ["s"] }]""",
        target="opencl",
    ),
    found(
        "a shared operand that is read again after the sum",
        "return tw.compute((31, 5, 3), lambda i, j, k: tw.sum(lambda r: x[j, k, r] * y[r, i], 9) + y[k, i])",
        [((5, 10, 9), "uint64"), ((9, 31), "uint64")],
        target="opencl",
        seed=239,
    ),
    found(
        "an empty tile in local memory",
        "return tw.compute((1,), lambda i: tw.sum(lambda r: x[i, r], 0))",
        [(1, 2)],
        'out = [{ split = "r", by = 3 }, { fuse = ["r_inner", "r_outer"], into = "f" }, { share = "x", at = "f" }]',
        target="opencl",
        scheduler="directives",
    ),
    found(
        "an unused total whose reads fail",
        "return tw.compute((9,), lambda i: tw.reduce(lambda r: (r, y[2 * r]), x[i], combine=lambda a, b: "
        "(a[0] + b[0], tw.maximum(a[1], b[1])), init=(0, 2))[0])",
        [((9,), "uint8"), (4,)],
    ),
    found(
        "a combiner whose own read fails",
        "return tw.compute((4,), lambda i: tw.reduce(lambda r: x[i, r], 16, "
        "combine=lambda a, b: a + b + x[i, x[i, 0].astype('int32') + 16], init=0))",
        [((4, 16), "uint8")],
    ),
]


@pytest.mark.parametrize(("length", "is_hidden"), [("n", True), (512, False)])
def test_nvidia_cannot_see_where_a_branching_loop_starts(opencl, length, is_hidden):
    """Its optimiser crashes on `for (r = 0; r < n; r++) if (r == i)` around a guarded load."""
    source = """def fuzzed(x, y):
        return tw.compute((9,), lambda i: tw.sum(lambda r: tw.where(r == i, x.get((i - 1,), 0), 0), y.shape[0]))"""
    case = Case(source, [((7,), "float32", False), ((length,), "float32", False)], {"n": 11}, target="opencl")
    program, inputs = traced(case)
    kernel = compile_program(program, replace(case.hardware, nvidia_capability=75), {}, "test")
    assert bool(re.search(r"for \([^;]*get_global_offset", kernel.source("opencl"))) == is_hidden
    assert kernel(*inputs).tolist() == pytest.approx([0, *inputs[0], 0], nan_ok=True)


def test_nvidia_cannot_see_the_sign_in_a_remainder(opencl):
    """It loses the read of a private array at `-r % 3` if it knows that the shift gives 0 or -1."""
    source = """def fuzzed(x):
        return tw.compute((1,), lambda i: tw.sum(lambda r: x[-r % 3], 100))"""
    case = Case(source, [((3,), "int32", False)], target="opencl")
    program, inputs = traced(case)
    kernel = compile_program(program, replace(case.hardware, nvidia_capability=90), {}, "test")
    assert re.search(r">> 31\) \^ \(int\)get_global_offset", kernel.source("opencl"))
    assert kernel(*inputs) == inputs[0][-np.arange(100) % 3].sum(dtype="int32")


def test_no_pointer_leaves_a_private_array(opencl):
    """`(copy + t)[24]` with a negative t is undefined, and NVIDIA's compiler drops such a load."""
    source = """def fuzzed(x):
        copy = tw.compute((16,), lambda k: x[k] * 2, name="copy")
        return tw.compute((4,), lambda i: tw.sum(lambda r: copy[15 - 3 * i - r] + copy[r * r], 4))"""
    stages = 'stages.out = [{ bind = "i", to = "item" }]\nstages.copy = [{ compute_at = "out.i" }]'
    case = Case(source, [((16,), "float32", False)], stages=stages, target="opencl")
    text = compiled(case, traced(case)[0])[0].source("opencl")
    assert re.search(r"copy_\d+\[\(+t_\d+ \+ 15\)", text) and not re.search(r"\(copy_\d+ \+", text)
    program, inputs = traced(case)
    guarded = compile_program(program, replace(case.hardware, nvidia_capability=90), compiled(case, program)[1], "test")
    assert re.search(r"\+ 15\) \^ \(int\)get_global_offset", guarded.source("opencl"))
    assert np.array_equal(guarded(*inputs), compiled(case, program)[0](*inputs), equal_nan=True)
    check(case)


@pytest.mark.parametrize("case", FOUND)
def test_found(case, request):
    if case.target == "opencl":
        request.getfixturevalue("opencl")
    check(case)


def test_many_buffers_inside_one_loop_fit_a_small_stack():
    source = """def fuzzed(x):
        rows = tw.compute(x.shape, lambda i, j: x[i, j] * 2, name="rows")
        return tw.compute((40,), lambda i: tw.max(lambda r: rows[i, r * 3 % 4000], 4000))"""
    stages = 'stages.out = [{ unroll = "i" }]\nstages.rows = [{ compute_at = "out.i" }]'
    case = Case(source, [((40, 4000), "float32", False)], stages=stages)
    kernel, _ = compiled(case, traced(case)[0])
    on_stack = [int(count) * 4 for count in re.findall(r"alloca \[(\d+) x float\]", kernel.source("llvm"))]
    assert 16_000 <= sum(on_stack) <= 80_000  # all forty copies would take 640 KB
    check(case)


@pytest.mark.parametrize(("taken", "may_skip"), [(2, True), (3, False)])
def test_only_checks_of_values_that_are_not_needed_may_be_skipped(taken, may_skip):
    source = f"""def fuzzed(x):
        early = tw.compute((4,), lambda i: tw.checked(x[i], i < 2, "late"))
        return tw.compute(({taken},), lambda i: early[i])"""
    assert may_skip_checks(*traced(Case(source, [((4,), "int32", False)])), {}) == may_skip
