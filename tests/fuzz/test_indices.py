"""The index algebra, the prover, the simplifier and the bound analysis, against Python's integers at every point."""

import itertools
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.seeded import seeded
from tilewright.dsl import index as ix
from tilewright.dsl.bounds import Span, largest_extent, span
from tilewright.dsl.conditions import all_of, any_of, holds, is_zero, negate, non_negative
from tilewright.dsl.expr import Axis
from tilewright.dsl.facts import Facts
from tilewright.dsl.samples import Samples
from tilewright.dsl.simplify import simplify_cond, simplify_index

VARS = {"n": ix.size_var("n"), **{name: ix.fresh_var(name) for name in "ijk"}}
OPERATIONS = {  # in Python, and on indices
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (lambda a, b: a // b if b else 0, operator.floordiv),
    "%": (lambda a, b: a % b if b else 0, operator.mod),
    "min": (min, ix.minimum),
    "max": (max, ix.maximum),
    "if": (lambda test, a, b: a if test >= 0 else b, ix.choice),
}
TESTS = {
    ">=": (lambda a: a >= 0, non_negative),
    "==": (lambda a: a == 0, is_zero),
    "!=": (lambda a: a != 0, lambda a: negate(is_zero(a))),
    "and": (lambda *parts: all(parts), lambda *parts: all_of(parts)),
    "or": (lambda *parts: any(parts), lambda *parts: any_of(parts)),
}


def term(random, depth=3):
    if not depth or not random.randrange(6):
        return random.choice("iijjkn") if random.randrange(5) else random.randint(-4, 9)
    op = random.choice(["+", "+", "+", "-", "-", "*", "*", "//", "//", "//", "%", "%", "%", "min", "max", "if"])
    if op in ("*", "//", "%") and random.randrange(4):
        return op, term(random, depth - 1), random.choice([2, 2, 3, 4, 6, 8, 16, -2, -3])
    return op, *[term(random, depth - 1) for _ in range(3 if op == "if" else 2)]


def condition(random):
    if random.randrange(5) == 4:
        return random.choice(["and", "or"]), condition(random), condition(random)
    return random.choice([">=", ">=", ">=", "==", "!="]), ("-", term(random, 2), term(random, 1))


def value(tree, point):
    if isinstance(tree, tuple):
        return (OPERATIONS | TESTS)[tree[0]][0](*[value(part, point) for part in tree[1:]])
    return point.get(tree, tree)


def built(tree):
    if isinstance(tree, tuple):
        return (OPERATIONS | TESTS)[tree[0]][1](*map(built, tree[1:]))
    return VARS[tree].index if tree in VARS else ix.as_index(tree)


def named(point):
    return {VARS[name]: number for name, number in point.items()}


def scope(random, most_conditions=2):
    """Facts, the extents of the three loops, and every point at which the facts hold for n up to 6."""
    sized = ["n", ("+", "n", 2), ("-", "n", 1), ("//", ("+", "n", 3), 4), ("%", "n", 4), ("min", "n", 3)]
    extents = {name: random.choice([2, 3, 4, 5, 1, random.choice(sized), random.choice(sized)]) for name in "ijk"}
    assumed = [condition(random) for _ in range(random.randint(0, most_conditions))]
    facts = Facts().over(Axis(VARS[name], built(extent)) for name, extent in extents.items())
    for cond in assumed:
        facts = facts.assume(built(cond))
    points = [
        dict(zip("nijk", (n, *counters), strict=True))
        for n in range(7)
        for counters in itertools.product(*[range(value(extent, {"n": n})) for extent in extents.values()])
    ]
    return facts, extents, [point for point in points if all(value(cond, point) for cond in assumed)]


def check_algebra(random):
    tree, inner = term(random, 4), term(random, 2)
    index = built(tree)
    substituted = ix.substitute_index(index, {VARS["i"]: built(inner)})
    for _ in range(12):
        point = {name: random.randint(-20, 20) for name in VARS}
        assert ix.evaluate_index(index, named(point)) == value(tree, point)
        assert ix.evaluate_index(substituted, named(point)) == value(tree, {**point, "i": value(inner, point)})


def check_prover(random):
    """The sharpest false claims: one short of the least value, and one past the greatest."""
    facts, _, points = scope(random)
    tree = term(random)
    if values := [value(tree, point) for point in points]:
        index = built(tree)
        lo, hi = facts.interval(index)
        assert lo <= min(values) and max(values) <= hi
        assert not facts.non_negative(index - min(values) - 1)
        assert not facts.non_negative(max(values) - 1 - index)


def check_simplifier(random):
    facts, _, points = scope(random)
    tree, cond = term(random, 4), condition(random)
    index, simple = simplify_index(built(tree), facts), simplify_cond(built(cond), facts)
    proved = facts.proves_by_cases(built(cond))
    for point in points[:: len(points) // 60 + 1]:
        assert ix.evaluate_index(index, named(point)) == value(tree, point)
        assert holds(simple, named(point)) == value(cond, point) >= proved


def check_bounds(random):
    _, extents, points = scope(random, 0)
    outer = Facts().over([Axis(VARS["i"], built(extents["i"]))])
    tree = term(random)
    region = span(built(tree), {VARS[name]: built(extents[name]) for name in "jk"}, outer)
    room = region and largest_extent(region, outer)
    for point in points[:: len(points) // 60 + 1] if region else ():
        lo, hi = (ix.evaluate_index(end, named({"n": point["n"], "i": point["i"]})) for end in region)
        assert lo <= value(tree, point) <= hi
        assert room is None or hi - lo < ix.evaluate_index(room, named({"n": point["n"]}))


@pytest.mark.parametrize("check", [check_algebra, check_prover, check_simplifier, check_bounds])
@pytest.mark.parametrize("count", [150, pytest.param(1500, marks=pytest.mark.slow)])
def test_against_brute_force(check, count, monkeypatch):
    monkeypatch.setattr(Samples, "refute", lambda *_: False)  # samples would hide most faults of the proof rules
    seeded(count)(given(st.randoms(use_true_random=False))(check))()


def test_the_prover_proves_what_tiling_needs():
    n, i, j = (VARS[name].index for name in "nij")
    facts = Facts().over([Axis(VARS["i"], n // 8), Axis(VARS["j"], ix.as_index(8))])
    assert facts.non_negative(n - 1 - (8 * i + j))
    assert simplify_index((8 * i + j) // 8, facts) is i
    assert simplify_index((8 * i + j) % 8, facts) is j
    assert largest_extent(span((8 * i + j) // 3, {VARS["j"]: ix.as_index(8)}, facts), facts).constant == 4


def test_the_limit_on_a_size_is_not_taken_for_an_extent():
    n, i = VARS["n"].index, VARS["i"].index
    facts = Facts().assume(non_negative(2**31 - n)).over([Axis(VARS["i"], n)])
    assert largest_extent(Span(i, n - 1), facts) in (None, n)
    assert largest_extent(Span(i, ix.minimum(i + 3, n - 1)), facts).constant == 4
