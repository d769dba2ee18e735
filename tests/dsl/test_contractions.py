"""`@` and `tw.einsum`, against NumPy."""

import functools
import operator

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.shorthand import REFERENCE, assert_as_numpy, assert_refused, numbers
from tests.running import assert_close
from tilewright.declare import program_of
from tilewright.dsl.tensors import topological


def operands(shapes, dtype="float32"):
    return [numbers(shape, dtype, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    "shapes",
    [[(3,), (3,)], [(2, 3), (3,)], [(3,), (3, 4)], [(2, 3), (3, 4)], [(5, 2, 3), (3,)], [(3,), (5, 3, 4)],
     [(6, 1, 2, 3), (5, 3, 4)], [(1, 1), (5, 1, 4)], [(2, 0), (0, 4)]],
    ids=str,
)  # fmt: skip
def test_matrix_products_broadcast(shapes):
    assert_as_numpy(operator.matmul, *operands(shapes))


@pytest.mark.parametrize(
    "dtypes", [("bool", "bool"), ("int8", "int8"), ("uint8", "int8"), ("float16", "float16"), ("float16", "float64")]
)
def test_products_have_numpys_dtypes(dtypes):
    assert_as_numpy(operator.matmul, numbers((3, 90), dtypes[0]), numbers((90, 3), dtypes[1]))


def test_an_array_on_either_side_is_a_constant():
    weights = numbers((3, 3))
    assert_as_numpy(lambda x: weights @ x @ weights, numbers((3, 3), seed=1))


SUMS = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    " k j , j i ": [(2, 3), (3, 4)],
    "aB,Bc": [(2, 3), (3, 4)],
    "aA": [(2, 3)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "ij->": [(2, 3)],
    "i,j": [(2,), (3,)],
    ",i": [(), (3,)],
    "ij,ij->i": [(2, 1), (2, 3)],
    "ij,kl->ki": [(2, 3), (4, 5)],
    "...ij,...jk": [(5, 1, 2, 3), (6, 3, 4)],
    "i...i->...i": [(3, 4, 5, 3)],
    "i...,i->...": [(3,), (3,)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "i,ij,j": [(2,), (2, 3), (3,)],
    "ab,cd,bc,dd,e->ea": [(2, 3), (4, 5), (3, 4), (5, 5), (6,)],
    "bi,bi,bi->b": [(2, 3), (1, 3), (2, 1)],
}


@pytest.mark.parametrize("subscripts", SUMS)
def test_einsum(subscripts):
    ours, numpys = (functools.partial(module.einsum, subscripts) for module in (tw, np))
    assert_as_numpy(ours, *operands(SUMS[subscripts]), numpys=numpys)


def test_a_chain_is_contracted_from_its_cheap_end():
    chain = tw.op(lambda a, b, c, v: tw.einsum("ij,jk,kl,l", a, b, c, v))
    program = program_of(chain, *[tw.spec((500, 500))] * 3, tw.spec((500,)))
    assert [len(array.shape) for array in topological(program.outputs) if array not in program.inputs] == [1, 1, 1]


def test_float16_is_rounded_once_and_a_literal_takes_its_dtype():
    large, small = np.float16([1000, 1000]), np.float16([2**-14])
    got = tw.op(lambda a, b: tw.einsum("i,i,j,->", a, a, b, 0.5)).reference(large, small)
    assert got.dtype == np.float16 and got == np.float16(2e6 * 2**-15)


@tw.op
def attention(q, k, v):
    scores = q @ k.mT / tw.sqrt(q.shape[-1])
    weights = tw.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "run", ["reference", *[pytest.param(x, marks=pytest.mark.slow) for x in ("cpu", "opencl")]], indirect=True
)
def test_attention_and_its_gradient(run):
    rng = np.random.default_rng(0)
    q, k, v, dy = (rng.standard_normal((2, n, 8), np.float32) for n in (5, 7, 7, 5))
    shares = np.exp(q @ k.mT / 8**0.5)
    shares /= shares.sum(-1, keepdims=True)
    specs = [tw.spec(("b", name, 8)) for name in ("s", "t", "t")]
    assert_close(run.compiled(attention, *specs)(q, k, v), shares @ v)
    d_scores = shares * (dy @ v.mT - (dy * (shares @ v)).sum(-1, keepdims=True)) / 8**0.5
    gradients = run(tw.grad(attention), q, k, v, dy)
    for got, want in zip(gradients, (d_scores @ k, d_scores.mT @ q, shares.mT @ dy), strict=True):
        assert_close(got, want)


def test_symbolic_inner_sizes_are_checked_on_each_call():
    kernel = REFERENCE.compiled(tw.op(lambda a, b: a @ b), tw.spec((2, "k")), tw.spec(("l", 2)))
    with pytest.raises(tw.Error, match="inner sizes differ"):
        kernel(*operands([(2, 3), (4, 2)]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x @ x, "inner sizes differ"),
        (lambda x: x[:, :1] @ x, "inner sizes differ"),
        (lambda x: x.reshape(2, 4, 3) @ x.reshape(4, 3, 2), "batch sizes differ"),
        (lambda x: x @ 2, "at least one axis"),
        (lambda x: x @ [1, 2], "but got list"),
        (lambda x: tw.einsum(x, [0, 1]), "subscripts first|but got list"),
        (lambda x: tw.einsum("ij,jk", x), r"2 operand\(s\), but tw.einsum got 1"),
        (lambda x: tw.einsum(""), "got 0"),
        (lambda x: tw.einsum("i", x), "does not fit the 2 axes"),
        (lambda x: tw.einsum("ijk...", x), "does not fit the 2 axes"),
        (lambda x: tw.einsum("i..j", x), "cannot read"),
        (lambda x: tw.einsum("i1", x), "cannot read"),
        (lambda x: tw.einsum("ij->i->j", x), "cannot read"),
        (lambda x: tw.einsum("ij->ii", x), "'i' twice"),
        (lambda x: tw.einsum("ij->k", x), "no operand does"),
        (lambda x: tw.einsum("...j->j", x), "needs ... too"),
        (lambda x: tw.einsum("ii", x[:1]), "do not fit"),
        (lambda x: tw.einsum("ij,ji", x, x), "do not fit"),
    ],
)
def test_mistakes_are_named(formula, message):
    assert_refused(formula, [(4, 6)], message)
