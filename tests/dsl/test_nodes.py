"""The table of shared nodes."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import need

MANY_COMPILES = """
import gc, mmap, numpy as np, tilewright as tw

def resident():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

for step in range(1300):
    before = resident() if step == 300 else None if step < 300 else before
    kernel = tw.compile(tw.op(lambda x: x + step), tw.spec((9 + step,), "int32"))
    assert kernel(np.ones(9 + step, np.int32))[-1] == step + 1
print(resident() - before)
"""


@pytest.mark.slow
def test_a_thousand_compiles_keep_under_50_megabytes():
    need(Path("/proc/self/statm").exists(), "memory use is read from /proc")
    result = subprocess.run([sys.executable, "-c", MANY_COMPILES], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 50e6
