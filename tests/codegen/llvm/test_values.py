"""Values in LLVM."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tests.support import need
from tilewright.runtime.target_names import resolve_target


@pytest.mark.parametrize("name", ["cpu", "x86-64-v2", "x86-64-v3"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float16_needs_no_helper_library(name, dtype):
    need(resolve_target(name).features <= resolve_target("cpu").features, f"this CPU cannot run {name}")
    x = np.array([1.5, -0.1, 65519, 65520, 6e-8, 1 + 2**-11 + 2**-40, np.inf, np.nan, 3], dtype)
    narrow = tw.op(lambda x: x.astype("float16"))(x, target=name)
    with np.errstate(over="ignore"):
        assert_same(narrow, x.astype(np.float16))
    assert_same(tw.op(lambda x: x.astype(dtype))(narrow, target=name), narrow.astype(dtype))
