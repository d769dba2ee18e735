"""Memory and code that stages share."""

import tilewright as tw
from tests.codegen.networks import conv, noise
from tests.running import assert_close
from tilewright.runtime.kernel import artifact_of


@tw.op
def tower(x, *, depth):
    for level in range(depth):
        x = conv(x, 16, seed=level + 1, activation="relu")
    return x


def test_a_deeper_tower_needs_no_more_memory_or_code():
    kernels = [tw.compile(tower, tw.spec((1, 16, 8, 8)), depth=depth) for depth in (4, 6)]
    assert len({artifact_of(kernel).code.shared_scratch for kernel in kernels}) == 1
    assert len({kernel.source("llvm").count("\ndefine ") for kernel in kernels}) == 1
    assert_close(kernels[1](noise(1, 16, 8, 8)), tower.reference(noise(1, 16, 8, 8), depth=6))
