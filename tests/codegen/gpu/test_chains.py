"""Attention and its kin as one kernel."""

import dataclasses

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from tests.codegen.gpu.devices import H200, assert_right, compile_for, small_gpu, values, with_sketch
from tilewright import ops
from tilewright.declare import program_of
from tilewright.runtime.kernel import artifact_of

pytestmark = pytest.mark.usefixtures("opencl")


def stages(q, k, visible):
    rows, keys = q.shape[0], k.shape[0]
    scores = tw.compute((rows, keys), lambda i, j: tw.sum(lambda c: q[i, c] * k[j, c], q.shape[1]) / 4, name="scores")

    def along(reduction, term):
        return lambda i, *rest: reduction(lambda j: term(i, j, *rest), keys, where=lambda j: visible(i, j))

    top = tw.compute((rows,), lambda i: along(tw.max, lambda i, j: scores[i, j])(i), name="top")
    powers = tw.compute((rows, keys), lambda i, j: tw.exp(scores[i, j] - top[i]), name="powers")
    total = tw.compute((rows,), lambda i: along(tw.sum, lambda i, j: powers[i, j])(i), name="total")
    return scores, powers, total, along


MASKS = {"all": lambda i, j: True, "causal": lambda i, j: j <= i, "before": lambda i, j: j < i - 2}
MASKS |= {"band": lambda i, j: (j <= i) & (j > i - 9), "thirds": lambda i, j: j % 3 != i % 3}


@tw.op
def attend(q, k, v, *, mask="all", normalised_first=False, keeps_scores=False):
    scores, powers, total, along = stages(q, k, MASKS[mask])

    def element(i, e):
        if normalised_first:
            return along(tw.sum, lambda i, j: powers[i, j] / total[i] * v[j, e])(i)
        return along(tw.sum, lambda i, j: powers[i, j] * v[j, e])(i) / total[i]

    out = tw.compute((q.shape[0], v.shape[1]), element, name="out")
    return (out, scores) if keeps_scores else out


def tensors(rows=40, keys=50, features=6, columns=5):
    return [values(rows, features, seed=1), values(keys, features, seed=2), values(keys, columns, seed=3)]


def is_one_kernel(kernel):
    code = artifact_of(kernel).code
    return len(code.launches) == 1 and not code.temporaries and "tile_chain" in kernel.source("schedule")


@pytest.mark.parametrize(
    ("mask", "normalised_first"),
    [("causal", False), ("before", True), *[pytest.param(x, False, marks=pytest.mark.slow) for x in MASKS]],
)
def test_plain_attention_is_one_kernel_that_stores_no_scores(mask, normalised_first):
    program = program_of(attend, *tensors(), mask=mask, normalised_first=normalised_first)
    kernel = with_sketch(small_gpu(), program, "chain", rows=16, keys=16)
    assert is_one_kernel(kernel)
    assert_right(kernel, program, tensors())


def test_a_causal_mask_ends_the_steps_at_the_diagonal():
    kernel = with_sketch(H200, program_of(attend, *tensors(512, 512), mask="causal"), "chain", rows=64, keys=32)
    assert "for key_step in range(2 * row_group_2 + 2):" in kernel.source("loops")
    assert "with row_group_2 = int32(-row_group + 7):" in kernel.source("loops")  # the longest starts first


def test_a_value_that_is_not_finite_reaches_only_the_rows_that_see_it():
    q, k, v = tensors()
    v[21, 1], v[30:] = np.inf, np.nan
    got = compile_for(small_gpu(), attend, q, k, v, mask="causal")(q, k, v)
    assert np.isfinite(got[:21]).all() and (got[21:30, 1] == np.inf).all() and np.isnan(got[30:]).all()
    np.testing.assert_allclose(got, attend.reference(q, k, v, mask="causal"), atol=1e-5)


def test_extreme_scores_and_rows_with_no_key():
    q, k, v = tensors()
    mask = np.where(values(40, 50) > 0, np.float32(0), np.finfo(np.float32).min)
    mask[3], mask[4, :30], mask[5], mask[6, 40], mask[7, 45] = -np.inf, -np.inf, mask.min(), np.nan, np.inf
    mask[8] = np.linspace(-3000, -1000, 50)
    kernel = compile_for(small_gpu(), ops.attention, q, k, v, mask)
    assert is_one_kernel(kernel)
    np.testing.assert_allclose(kernel(q, k, v, mask), ops.attention.reference(q, k, v, mask), atol=1e-3)


@pytest.mark.slow
def test_one_kernel_serves_any_lengths_and_keeps_a_long_sum_accurate():
    kernel = compile_for(small_gpu(), attend, tw.spec(("S", 4)), tw.spec(("T", 4)), tw.spec(("T", 4)))
    assert is_one_kernel(kernel)
    for rows, keys in (1, 1), (19, 0), (33, 70):
        inputs = tensors(rows, keys, 4, 4)
        np.testing.assert_allclose(kernel(*inputs), attend.reference(*inputs), atol=1e-5)
    keys = np.zeros((200_000, 4), np.float32)
    np.testing.assert_allclose(kernel(keys[:1], keys, keys + np.float32(0.1)), 0.1, rtol=1e-6)


@tw.op
def gated(x, up, down):
    hidden = tw.maximum(ops.matmul(x, up), 0)
    return ops.matmul(hidden, down)


@pytest.mark.parametrize(("width", "fused"), [(64, True), (16, False)])
def test_without_a_softmax_only_a_wide_middle_is_worth_fusing(width, fused):
    inputs = [values(20, 4), values(4, width), values(width, 4)]
    kernel = compile_for(small_gpu(), gated, *inputs)
    assert is_one_kernel(kernel) == fused
    assert_right(kernel, program_of(gated, *inputs), inputs)


def test_scores_that_something_else_needs_are_stored():
    assert "fuse_chain" not in compile_for(H200, attend, *tensors(), keeps_scores=True).source("schedule")
    named = tw.Schedule().stage("scores").bind("i", "group")
    assert "fuse_chain" not in compile_for(H200, attend, *tensors(), schedule=named).source("schedule")


def test_the_dumped_schedule_gives_the_same_code(tmp_path):
    specs = [tw.spec((8, 256, 64), "float16")] * 3
    kernel = compile_for(H200, ops.attention, *specs, causal=True)
    (path := tmp_path / "dumped.toml").write_text(kernel.source("schedule"))
    again = compile_for(H200, ops.attention, *specs, causal=True, schedule=path)
    assert "wgmma" in kernel.source("opencl") == again.source("opencl")


def test_the_rewrite_alone_is_right_on_a_cpu():
    kernel = tw.compile(attend, *tensors(), mask="band", schedule=tw.Schedule().stage("out").fuse_chain())
    assert "softmax_sum" in kernel.source("loops")
    assert_right(kernel, program_of(attend, *tensors(), mask="band"), tensors())


def chained(keys=8, across=4):
    schedule = tw.Schedule().stage("out").fuse_chain().split("e", across, into=["run", "across"], tail="pad")
    schedule.split("j", keys, into=["step", "key"]).bind("i", "group").bind("across", "item")
    return schedule.reorder("step", "key", "run")


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (tw.Schedule().stage("out").bind("i", "group").tile_chain("j"), "a stage that fuse_chain has made"),
        (chained().unroll("run").tile_chain("key"), "steps of the keys just inside the items"),
        (chained(keys=6).unroll("run").tile_chain("step"), "must divide the keys"),
        (chained().tile_chain("step"), "unrolled rows or columns"),
        (chained().unroll("run").tile_chain("step", buffers=0), "from 1 to 16 buffers"),
        (chained().unroll("run").tile_chain("step").tensor_cores("step"), "warps = 4"),
        (chained().unroll("run").tile_chain("step").tensor_cores("step", warps=4), 'precision="tf32"'),
    ],
)
def test_refusals(schedule, message):
    with pytest.raises(tw.Error, match=message):
        compile_for(small_gpu(), attend, *tensors(), schedule=schedule)


@pytest.mark.parametrize("scale", [0.3, 0.25])
def test_a_row_of_huge_scores_in_16_bits_stays_finite(scale):
    @tw.op
    def padded(q, k, v, mask):
        scores = (q @ k.mT + mask) * scale
        powers = tw.exp(scores - scores.max(-1, keepdims=True))
        return powers @ v / powers.sum(-1, keepdims=True)

    inputs = [x.astype(bfloat16) for x in (*tensors(), np.zeros((40, 50)))]
    inputs[3][7] = -1e9
    kernel = compile_for(small_gpu(), padded, *inputs)
    assert is_one_kernel(kernel)
    np.testing.assert_allclose(kernel(*inputs).astype("f"), padded.reference(*inputs).astype("f"), atol=0.05)


def test_keys_may_be_interleaved():
    schedule = tw.Schedule().fuse_chain().split("j", 5, into=["key", "step"]).bind("i", "group").bind("e", "item")
    inputs = tensors(40, 40, 6, 4)
    kernel = compile_for(
        small_gpu(), attend, *inputs, mask="causal", schedule=schedule.reorder("step", "key").tile_chain("step")
    )
    assert_right(kernel, program_of(attend, *inputs, mask="causal"), inputs)


@pytest.mark.parametrize(("target", "in_warp"), [(H200, True), (dataclasses.replace(H200, nvidia_capability=0), False)])
def test_weights_change_hands_within_a_warp_where_the_target_has_warps(target, in_warp):
    kernel = with_sketch(target, program_of(attend, *tensors(512, 512)), "chain", rows=64, keys=32, across=8)
    assert ("warp_barrier()" in kernel.source("loops")) == in_warp


def test_a_chain_fetches_its_values_in_wide_runs():
    kernel = compile_for(H200, ops.attention, *[tw.spec((64, 2048, 64))] * 3)
    fetches = [line for line in kernel.source("loops").splitlines() if "fetch(v[" in line]
    assert fetches and all("count=4" in line for line in fetches)
