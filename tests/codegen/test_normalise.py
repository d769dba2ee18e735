"""The passes taken together."""

import sys

import tilewright as tw
from tests.codegen.networks import conv, noise
from tilewright import ops
from tilewright.compiler import graph_of
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target


def test_the_work_of_normalising_is_linear_in_the_stages():
    @tw.op
    def residual(x, *, depth):
        for _ in range(depth):
            x = ops.relu(conv(x, 16) * noise(16, 1, 1) + x)
        return x

    def calls(depth):
        program, count = program_of(residual, tw.spec((1, 16, 4, 4)), depth=depth), [0]
        sys.setprofile(lambda *event: count.__setitem__(0, count[0] + 1))
        try:
            graph_of(program, resolve_target("cpu"), {})
        finally:
            sys.setprofile(None)
        return count[0]

    calls(2)  # imports are no part of the work
    short, middle, long = map(calls, (6, 12, 24))
    assert long - middle < 2.2 * (middle - short)
