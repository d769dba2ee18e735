"""What the stored digest ignores, and what it must notice."""

import numpy as np
import pytest

import tilewright as tw
from tests.format_1.cases import CASES
from tilewright.declare import program_of
from tilewright.dsl.digest import Digest, digest

SQUARE = tw.spec((8, 8))


def digest_of(function, *tensors):
    return digest(program_of(tw.op(function), *tensors or (SQUARE, SQUARE)))


def product(a, b):
    return tw.compute(a.shape, lambda i, j: tw.sum(lambda k: a[i, k] * b[k, j], 8))


def test_the_order_of_commuting_operands_changes_nothing():
    def one(a, b):
        return tw.compute((4, 4), lambda i, j: tw.where((i < j) & (i > 0), a[i + j, tw.minimum(i, j)] + b[i, j], 0))

    def other(a, b):
        return tw.compute((4, 4), lambda i, j: tw.where((i > 0) & (i < j), b[i, j] + a[j + i, tw.minimum(j, i)], 0))

    assert digest_of(one) == digest_of(other)
    assert digest_of(product) == digest_of(
        lambda a, b: tw.compute(a.shape, lambda i, j: tw.sum(lambda k: b[k, j] * a[i, k], 8))
    )


def test_names_change_only_their_own_part():
    def one(a):
        return tw.compute(a.shape, lambda i, j: tw.sum(lambda k: a.get((i * k + j, k)), 3, where=lambda k: k != i - j))

    def other(z):
        def element(y, x):
            return tw.sum(lambda c: z.get((y * c + x, c)), 3, where=lambda c: c != y - x)

        return tw.compute(z.shape, element, name="result")

    first, second = digest_of(one, tw.spec(("H", "W"))), digest_of(other, tw.spec(("rows", "columns")))
    assert first.work == second.work and first.names != second.names
    swapped = digest_of(lambda a, b: tw.compute(a.shape, lambda j, i: tw.sum(lambda k: a[j, k] * b[k, i], 8)))
    assert swapped.work == digest_of(product).work and swapped.names != digest_of(product).names


def test_different_work_has_different_digests():
    def of_terms(term, reduce=tw.sum):
        return lambda a, b: tw.compute(a.shape, lambda i, j: reduce(lambda k: term(a, b, i, j, k), 8))

    def nested(read):
        return lambda a, b: tw.compute(8, lambda i: tw.sum(lambda r: tw.max(lambda s: read(a, r, s), 8), 8))

    found = [
        *map(digest_of, [product, lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a * 2, lambda a, b: a * 3]),
        digest_of(lambda a, b: (a + 1, b + 1)),
        digest_of(lambda a, b: (b + 1, a + 1)),
        digest_of(of_terms(lambda a, b, i, j, k: a[k, i] * b[k, j])),
        digest_of(of_terms(lambda a, b, i, j, k: a[j, k] * b[k, i])),
        digest_of(of_terms(lambda a, b, i, j, k: b[i, k] * a[k, j])),
        digest_of(of_terms(lambda a, b, i, j, k: a[i, k] * b[k, j], tw.max)),
        digest_of(of_terms(lambda a, b, i, j, k: a[i, k] * b[k, j], tw.argmax)),
        digest_of(nested(lambda a, r, s: a[r, s])),
        digest_of(nested(lambda a, r, s: a[s, r])),
        digest_of(lambda a, b: tw.scatter(8, (8, 8), lambda p, q: p, lambda p, q: a[p, q])),
        digest_of(lambda a, b: tw.scatter(8, (8, 8), lambda p, q: p, lambda p, q: a[p, q], combine="max")),
        digest_of(product, SQUARE, tw.const(np.ones((8, 8), np.float32))),
        digest_of(product, SQUARE, tw.spec((8, 8), "float64")),
        digest_of(product, SQUARE, tw.spec((8, 9))),
    ]
    assert len({each.work for each in found}) == len(found)


@pytest.mark.parametrize("text", ["8da7350fbf9819fa67ec", "a:b:c", "9" * 5000 + ":a:b"])
def test_anything_but_three_parts_is_version_1(text):
    assert Digest.parse(text) == (1, text, "")
    assert Digest.parse(str(digest_of(product))) == digest_of(product)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("product", "2:f209d0e3d2231cf5ab0c:98ee2a41"),
        ("winners", "2:26a786a5d2e365bf8a0a:3eeb442a"),
        ("histogram", "2:bb247192fa218113193c:6455f5e4"),
        ("spread", "2:e0ee1d892533c86095f5:a090b9ac"),
        ("variance", "2:f8c88184141c42188a7d:837cbc59"),
        ("smooth", "2:cfdcff00708bf14c9689:acf470fd"),
    ],
)
def test_digests_that_users_have_stored_stay(name, stored):
    case = CASES[name]
    assert digest(program_of(case.op, *case.tensors, **case.attributes))[1:] == Digest.parse(stored)[1:]
