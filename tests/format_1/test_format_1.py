"""Files of format version 1 must open for ever. Never rebuild those in this folder; add a folder for a new version.

The kernel files hold `lookup` below for x of shape (H, W): one for x86-64-v2 and aarch64, one for OpenCL, and one
for OpenCL that also has kernels with 32-bit indices.
"""

import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.c_programs import FOREIGN, NATIVE, build_and_run
from tilewright.dsl.index import size_var
from tilewright.export import export
from tilewright.runtime.kernel import artifact_of

FOLDER = Path(__file__).parent
TABLE = np.arange(10, dtype=np.float32) ** 2
X = np.arange(11 * 23, dtype=np.int32).reshape(11, 23) % 10


@tw.op
def lookup(x, table, *, steps):
    """Has a constant, an attribute, a requirement, a check on data, and two outputs."""
    h, w = x.shape
    looked_up = tw.compute((h, w), lambda i, j: table[x[i, j]], name="looked_up")
    tw.require(w >= steps[0], "too narrow")
    return looked_up, tw.compute((h, w // steps[0]), lambda i, j: x[i, j * steps[0]] + steps[1], name="sampled")


@tw.op
def blur(x):
    h, w = x.shape
    rows = tw.compute((h, w - 2), lambda i, j: (x[i, j] + x[i, j + 1] + x[i, j + 2]) / 3, name="rows")
    return tw.compute((h - 2, w - 2), lambda i, j: (rows[i, j] + rows[i + 1, j] + rows[i + 2, j]) / 3)


def test_the_kernel_files_load_and_run(target):
    if target == "cpu" and sys.platform != "linux":
        pytest.skip("the file is for Linux")
    assert_looks_up(tw.load(FOLDER / f"lookup_{target}.twk"))


def test_a_kernel_file_keeps_its_32_bit_kernels_for_the_sizes_that_they_reach(opencl):
    kernel = tw.load(FOLDER / "lookup_narrow_opencl.twk")
    assert_looks_up(kernel)
    code, h, w = artifact_of(kernel).code, size_var("H"), size_var("W")
    assert code.kernels_for({h: 11, w: 23}) == code.narrow_kernels != ()
    assert code.kernels_for({h: 2**16, w: 2**15}) == tuple(launch.kernel for launch in code.launches)


def assert_looks_up(kernel):
    assert (kernel.name, kernel.attributes) == ("lookup", {"steps": (2, 5)})
    assert kernel.inputs == (tw.spec(("H", "W"), "int32"),)
    for x in X, X[::-1, 1:]:
        looked_up, sampled = kernel(x)
        assert_array_equal(looked_up, TABLE[x])
        assert_array_equal(sampled, x[:, :22:2] + 5)
    with pytest.raises(tw.Error, match="too narrow"):
        kernel(X[:, :1])
    with pytest.raises(tw.Error, match="table"):
        kernel(X + 1)


@pytest.mark.parametrize("name", [NATIVE, FOREIGN])
def test_the_kernel_file_exports(tmp_path, name):
    export(FOLDER / "lookup_cpu.twk", tmp_path, target=name)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "lookup.h"\n'
        "int main(void) { int32_t x[] = {3, 9}, b; float a[2]; int status = lookup(x, a, &b, 1, 2);"
        'printf("%d %g %g %d", status, a[0], a[1], b); }\n'
    )
    assert build_and_run(tmp_path, tmp_path / "main.c", name) == "0 9 81 8"


def test_the_schedule_file_applies():
    x = X.astype(np.float32)
    kernel = tw.compile(blur, tw.spec(("H", "W")), schedule=FOLDER / "blur.toml")
    assert "strip" in kernel.source("loops")
    assert_allclose(kernel(x), blur.reference(x), 1e-6)
