"""32-bit indices for the calls whose sizes allow them."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tests.fuzz.seeded import seeded
from tilewright.codegen.lower.reach import Reach
from tilewright.dsl.expr import Axis
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import as_index, evaluate_index, fresh_var, maximum, minimum, size_var
from tilewright.runtime.kernel import artifact_of

M, N, i, j = size_var("M"), size_var("N"), fresh_var("i"), fresh_var("j")
AXES = [Axis(i, M.index * N.index), Axis(j, N.index + 2)]
OPERATIONS = [
    *[getattr(type(M.index), f"__{name}__") for name in ("add", "sub", "mul", "floordiv", "mod")],
    minimum,
    maximum,
]
INDICES = st.recursive(
    st.sampled_from([var.index for var in (M, N, i, j)]) | st.integers(-9, 9).map(as_index),
    lambda parts: st.builds(lambda combine, a, b: combine(a, b), st.sampled_from(OPERATIONS), parts, parts),
    max_leaves=6,
)


@seeded(300)
@given(INDICES, st.integers(0, 4), st.integers(0, 4))
def test_no_part_of_an_index_exceeds_the_greatest_bound(index, m, n):
    reach, sizes = Reach(), {M: m, N: n}
    reach.count(AXES)
    assert reach.admits(index, Facts().over(AXES))
    greatest = max(evaluate_index(bound, sizes) for bound in reach.bounds)
    parts = [index, *[part for atom in index.atoms() for part in (atom.index, *atom.parts)]]
    for point in itertools.product(range(m * n), range(n + 2)):
        values = sizes | dict(zip((i, j), point, strict=True))
        assert all(abs(evaluate_index(part, values)) <= greatest for part in parts)


def test_what_the_sizes_do_not_limit_stays_wide():
    reach = Reach()
    assert not reach.admits(i.index, Facts()) and not reach.admits(M.index * 2**31, Facts())


@tw.op
def turned(x):
    rows, columns = x.shape
    return tw.compute((columns, rows), lambda a, b: x[rows - 1 - b, a])


def test_the_sizes_of_a_call_pick_the_kernel(opencl, tmp_path):
    tw.compile(turned, tw.spec(("M", "N"), "uint8"), target="opencl").save(tmp_path / "turned.twk")
    kernel = tw.load(tmp_path / "turned.twk")
    code = artifact_of(kernel).code
    assert code.kernels_for({M: 20_000, N: 20_000}) == code.narrow_kernels != ()
    assert code.kernels_for({M: 2**16, N: 2**15}) == tuple(launch.kernel for launch in code.launches)
    narrow = code.source.partition(code.narrow_kernels[0])[2].partition("{")[2]
    assert "int" in narrow and "long" not in narrow
    x = np.arange(35, dtype=np.uint8).reshape(5, 7)
    np.testing.assert_array_equal(kernel(x), x[::-1].T)


def test_a_card_takes_more_than_2_to_the_31_elements(cuda):
    torch = pytest.importorskip("torch")
    kernel = tw.compile(turned, tw.spec(("M", "N"), "uint8"), target="cuda")
    for shape in (20_000, 20_001), (50_000, 50_001):
        x = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
        assert torch.equal(kernel(x), x.flip(0).T)


def test_finding_a_point_takes_one_plain_division_and_no_checks():
    pairs = tw.op(lambda x: tw.compute((x.shape[0], x.shape[1] - 1), lambda i, j: x[i, j] + x[i, j + 1]))
    spread = tw.Schedule().fuse("i", "j").split("i_j", 8).bind("i_j_outer", "group").bind("i_j_inner", "item")
    kernel = tw.compile(pairs, tw.spec(("H", "W")), target="opencl", schedule=spread)
    assert "?" not in kernel.source("opencl")
    for shape in (3, 1), (0, 4), (5, 7):
        x = np.arange(np.prod(shape), dtype="float32").reshape(shape)
        np.testing.assert_array_equal(kernel(x), x[:, :-1] + x[:, 1:])
