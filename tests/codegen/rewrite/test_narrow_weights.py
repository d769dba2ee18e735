"""Weights that a float product unpacks are never stored as floats."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_close
from tilewright.runtime.kernel import artifact_of

OUTPUTS, DEPTH, GROUP = 256, 128, 32
random = np.random.default_rng(4)
CODES = random.integers(0, 16, (OUTPUTS, DEPTH), "uint8")
SCALES = random.random((OUTPUTS, DEPTH // GROUP), "float32") / 16
WEIGHTS = (CODES - 8.0) * SCALES.repeat(GROUP, 1)


@tw.op
def nibbles_in_place(x, w, s):
    def weight(j, k):
        return ((w[j, k // 2] >> 4 * (k % 2) & 15).astype("float32") - 8) * s[j, k // GROUP]

    return tw.compute((x.shape[0], OUTPUTS), lambda i, j: tw.sum(lambda k: x[i, k] * weight(j, k), DEPTH))


@tw.op
def words_in_a_stage(x, w, s):
    def weight(k, j):
        return ((w[k // 8, j] >> 4 * (k % 8) & 15) - 8).astype("float32") * s[j, k // GROUP]

    return x @ tw.compute((DEPTH, OUTPUTS), weight)


@tw.op
def bytes_reshaped(x, w, s):
    groups = w.reshape((OUTPUTS, DEPTH // GROUP, GROUP)).astype("float32") * s.reshape((*s.shape, 1))
    return x @ groups.reshape((OUTPUTS, DEPTH)).T


FORMS = {
    nibbles_in_place: CODES[:, ::2] | CODES[:, 1::2] << 4,
    words_in_a_stage: np.ascontiguousarray(CODES[:, ::2] | CODES[:, 1::2] << 4).view("int32").T.copy(),
    bytes_reshaped: CODES.astype("int8") - 8,
}


def stored_bytes(kernel):
    artifact = artifact_of(kernel)
    return sum(data.nbytes for data in artifact.constants)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("op", FORMS, ids=lambda op: op.__name__)
def test_constants_keep_their_size(op, rows):
    x = random.standard_normal((rows, DEPTH), "float32")
    kernel = tw.compile(op, x, tw.const(FORMS[op]), tw.const(SCALES))
    assert stored_bytes(kernel) < 1.3 * (FORMS[op].nbytes + SCALES.nbytes)
    assert artifact_of(kernel).code.shared_scratch.constant < WEIGHTS.size * 4 / 2
    assert_close(kernel(x), x @ WEIGHTS.T)


def test_inputs_are_not_unpacked_whole():
    x, w = random.standard_normal((40, DEPTH), "float32"), FORMS[words_in_a_stage]
    kernel = tw.compile(words_in_a_stage, x, w, SCALES)
    assert artifact_of(kernel).code.shared_scratch.constant < WEIGHTS.size * 4 / 2
    assert_close(kernel(x, w, SCALES), x @ WEIGHTS.T)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 40])
def test_on_opencl(opencl, rows):
    x, w = random.standard_normal((rows, DEPTH), "float32"), FORMS[words_in_a_stage]
    kernel = tw.compile(words_in_a_stage, x, tw.const(w), tw.const(SCALES), target=opencl)
    assert stored_bytes(kernel) < 1.5 * (w.nbytes + SCALES.nbytes)
    assert_close(kernel(x), x @ WEIGHTS.T)


def test_a_schedule_records_the_choice(tmp_path):
    tensors = tw.spec((40, DEPTH)), tw.const(FORMS[words_in_a_stage]), tw.const(SCALES)
    kernel = tw.compile(words_in_a_stage, *tensors)
    (tmp_path / "dumped.toml").write_text(kernel.source("schedule"))
    assert tw.compile(words_in_a_stage, *tensors, schedule=tmp_path / "dumped.toml").source() == kernel.source()
    assert (
        stored_bytes(tw.compile(words_in_a_stage, *tensors, schedule=tw.Schedule().split("k", 2))) == WEIGHTS.size * 4
    )
