"""bfloat16, which NumPy lacks, goes everywhere that float16 does."""

import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from tests.c_programs import build_and_run
from tests.running import assert_same
from tests.support import ROOT
from tests.tuning.test_tuning import few_candidates
from tilewright import ops
from tilewright.cli import main
from tilewright.export import export
from tilewright.runtime.kernel import artifact_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

narrow = tw.op(lambda x: x.astype("bfloat16"))
scale = tw.op(lambda x, w: x * w + 1)
X, W = np.array([1.5, -2, 1e30], bfloat16), np.array([2, 0.25, 4], bfloat16)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(bfloat16)


def test_ml_dtypes_is_imported_only_for_bfloat16():
    script = """
import sys, numpy as np, tilewright as tw
tw.ops.softmax(np.ones(3, np.float16))
assert "ml_dtypes" not in sys.modules
assert tw.spec(3, "bfloat16").dtype == sys.modules["ml_dtypes"].bfloat16
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("formula", "want"),
    [
        (lambda x: x * 0.1 + 3, "bfloat16"),
        (lambda x: x / tw.size("n"), "bfloat16"),
        (lambda x: tw.arctan2(tw.exp(x), x**3), "bfloat16"),
        (lambda x: x.sum() + x.mean() + x @ x, "bfloat16"),
        (lambda x: x * np.int8(2), "bfloat16"),
        (lambda x: x * np.int32(2), "float32"),
        (lambda x: x * np.float16(2), "float32"),
        (lambda x: tw.bitcast(tw.bitcast(x, "int16"), bfloat16), "bfloat16"),
    ],
)
def test_promotion(formula, want):
    assert tw.infer(tw.op(formula), tw.spec(3, "bfloat16")).dtype == np.dtype(want)


def test_every_value_widens_and_every_tie_rounds_to_even(run):
    bits = np.arange(1 << 16, dtype=np.uint32)
    widened = run(tw.op(lambda x: x.astype("float32")), bits.astype(np.uint16).view(bfloat16))
    assert_same(widened, (bits << 16).view(np.float32))
    finite = bits[np.isfinite(widened)]
    ties = (finite << 16 | 0x8000).view(np.float32)
    for wide in ties, ties.astype(np.float64):
        near = np.stack([np.nextafter(wide, 0), wide, np.nextafter(wide, wide * np.inf)])
        assert_same(run(narrow, near).view(np.uint16), np.uint16([finite, finite + finite % 2, finite + 1]))
    assert np.isnan(run(narrow, np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32))).all()


@pytest.mark.parametrize("dtype", ["int64", *[pytest.param(x, marks=pytest.mark.slow) for x in ("int32", "uint64")]])
def test_an_integer_is_rounded_once(run, dtype):
    limits = np.iinfo(dtype)
    ties = [sign * (tie << shift) for sign in (1, -1) for tie in (257, 259, 511) for shift in range(56)]
    values = [n for tie in ties for n in (tie - 1, tie, tie + 1) if limits.min <= n <= limits.max]
    steps = [2 ** max(abs(n).bit_length() - 8, 0) for n in values]
    want = [round(Fraction(n, step)) * step for n, step in zip(values, steps, strict=True)]
    assert run(narrow, np.array(values, dtype)).tolist() == want


def test_sums_and_gradients_are_gathered_in_float32(run):
    ones, weight = np.ones(1000, bfloat16), np.ones(1, bfloat16)
    assert_same(run(tw.op(lambda x: tw.sum(lambda r: x[r] * x[r], x.shape)), ones), bfloat16(1000))
    assert_same(run(tw.grad(scale, wrt="w"), ones, weight, ones)[0], np.array([1000], bfloat16))


LIBRARY = {
    "matmul": (ops.matmul, [(9, 40), (40, 17)], {}),
    "conv2d": (ops.conv2d, [(1, 3, 8, 8), (5, 3, 3, 3), (5,)], {"padding": 1, "activation": "elu"}),
    "deconv2d": (ops.deconv2d, [(1, 3, 4, 4), (3, 2, 3, 3)], {"stride": 2}),
    "max_pool2d": (ops.max_pool2d, [(1, 2, 7, 7)], {"kernel": 3, "padding": 1}),
    "avg_pool2d": (ops.avg_pool2d, [(1, 2, 7, 7)], {"kernel": 3}),
    "softmax": (ops.softmax, [(3, 20)], {}),
    "layer_norm": (ops.layer_norm, [(3, 20), (20,), (20,)], {}),
    "rms_norm": (ops.rms_norm, [(3, 20)], {"eps": 1e-6}),
    "attention": (ops.attention, [(2, 5, 8)] * 3, {"causal": True}),
    "pad": (ops.pad, [(3, 4)], {"padding": 1, "value": 0.5}),
}


@pytest.mark.parametrize("name", LIBRARY)
@pytest.mark.parametrize(
    "run", ["reference", *[pytest.param(x, marks=pytest.mark.slow) for x in ("cpu", "opencl")]], indirect=True
)
def test_library_ops_round_what_they_give_in_float32(run, name):
    op, shapes, attributes = LIBRARY[name]
    first, *others = (random(*shape, seed=seed) for seed, shape in enumerate(shapes))
    got = run(op, first, *map(tw.const, others), **attributes)
    want = op.reference(*[x.astype(np.float32) for x in (first, *others)], **attributes)
    assert got.dtype == bfloat16
    np.testing.assert_allclose(got.astype(np.float32), want, rtol=2**-7, atol=2**-7)


def test_calls_tell_it_from_the_other_types_of_two_bytes(target):
    kernel = tw.compile(scale, tw.spec("n", "bfloat16"), tw.spec("n", "bfloat16"), target=target)
    out = np.zeros(6, bfloat16)[::2]
    for _ in range(2):  # the second call replays the first
        assert_same(kernel(X, W), X * W + 1)
        assert_same(kernel(X[::-1], W, out=out), X[::-1] * W + 1)
    for other in "float16", "uint16", "V2":
        with pytest.raises(tw.Error, match="must be bfloat16"):
            kernel(X.view(other), W)


def test_device_arrays(opencl):
    assert_same(scale(tw.to_device(X)[::-1], tw.to_device(W), target=opencl).get(), X[::-1] * W + 1)


@pytest.mark.slow
def test_a_kernel_file_opens_in_a_process_that_knows_no_bfloat16(tmp_path, target):
    tw.compile(scale, X, tw.const(W), target=target).save(tmp_path / "scale.twk")
    np.save(tmp_path / "x.npy", X)
    command = [sys.executable, "-m", "tilewright", "run", tmp_path / "scale.twk", "--arg", f"x={tmp_path}/x.npy"]
    subprocess.run([*command, "--output", tmp_path / "y.npy"], check=True, cwd=ROOT)
    assert_same(np.load(tmp_path / "y.npy").view(bfloat16), X * W + 1)


@pytest.mark.slow
def test_the_command_line_builds_and_times_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("w.npy", W)
    for command in "build matmul --arg a=2x3:bfloat16 --const b=w.npy --output k.twk", "bench k.twk":
        with pytest.raises(SystemExit, match="^0$"):
            main(command.split())
    assert_same(tw.load("k.twk")(np.ones((2, 3), bfloat16)), np.array([6.25, 6.25], bfloat16))


def test_export_to_c(tmp_path):
    tw.compile(scale, X, tw.const(W)).save(tmp_path / "k.twk")
    export(tmp_path / "k.twk", tmp_path, "scale")
    (tmp_path / "main.c").write_text(
        f"""#include <stdio.h>
#include "scale.h"
int main(void) {{
    tilewright_bfloat16 x[] = {{{", ".join(map(str, X.view(np.uint16)))}}}, y[3];
    int status = scale(x, y);
    printf("%d %d %d", y[0], y[1], y[2]);
    return status;
}}
"""
    )
    assert_same(np.uint16(build_and_run(tmp_path, tmp_path / "main.c", "cpu").split()).view(bfloat16), X * W + 1)


@pytest.mark.slow
def test_the_tuner_checks_its_candidates(monkeypatch):
    few_candidates(monkeypatch, 3)
    a, b = random(8, 32), random(32, 16)
    kernel = tw.tune(ops.matmul, a, tw.const(b), budget=300, options={"workers": 1})
    assert artifact_of(tw.compile(ops.matmul, a, tw.const(b))).schedule_origin.startswith("tuned result")
    np.testing.assert_allclose(kernel(a).astype(float), a.astype(float) @ b.astype(float), rtol=2**-7)
