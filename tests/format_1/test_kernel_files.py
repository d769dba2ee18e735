"""Kernel files of release 0.1.0 load, run and export."""

import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.c_programs import FOREIGN, NATIVE, build_and_run
from tests.format_1.cases import CASES, FOLDER, data
from tilewright.export import export


def load(name, target):
    if target == "cpu" and sys.platform != "linux":
        pytest.skip("the file is for Linux")
    return tw.load(FOLDER / f"{name}_{target}.twk")


def test_sizes_views_constants_and_checks(target):
    kernel = load("mixed", target)
    assert (kernel.name, kernel.attributes) == ("mixed", {"step": 2})
    assert kernel.inputs == (tw.spec(("H", "W")), tw.spec(("H",), "int32"))
    for x in data(3, 7), data(600, 512), data(9, 40)[::-2, 3:31], data(6, 8).T:
        index = data(len(x), dtype="int32") % 10
        for scaled, totals in kernel(x, index), kernel(x, index), pickle.loads(pickle.dumps(kernel))(x, index):
            assert_array_equal(scaled, x[:, : x.shape[1] // 2 * 2 : 2] * data(10)[index, None])
            assert_array_equal(totals, x.sum(axis=1))
    with pytest.raises(tw.Error, match="too narrow"):
        kernel(data(2, 1), np.int32([0, 0]))
    with pytest.raises(tw.Error, match="table"):
        kernel(data(2, 4), np.int32([0, 10]))


def test_a_library_op_with_packed_weights_and_scratch(target):
    kernel = load("upscale", target)
    (x,), expected = CASES["deconv2d"].inputs, np.load(FOLDER / "values.npz")["deconv2d.0"]
    assert_allclose(kernel(x), expected, 1e-5, 1e-5)
    wide = np.zeros((3, 3, 17, 30), np.float32)
    kernel(np.broadcast_to(x, (3, 4, 8, 10)), out=wide[..., 2:23])
    assert_allclose(wide, np.pad(np.repeat(expected, 3, 0), [(0, 0)] * 3 + [(2, 7)]), 1e-5, 1e-5)


@pytest.mark.parametrize("name", [NATIVE, pytest.param(FOREIGN, marks=pytest.mark.slow)])
def test_export(tmp_path, name):
    export(FOLDER / "mixed_cpu.twk", tmp_path, target=name)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "mixed.h"\n'
        "int main(void) { float x[] = {2, 3, 4, 5}, a[2], b; int32_t index = 1;"
        'int status = mixed(x, &index, a, &b, 1, 4); printf("%d %g %g %g", status, a[0], a[1], b); }\n'
    )
    assert build_and_run(tmp_path, tmp_path / "main.c", name) == "0 0.5 1 14"
