"""`tile`, and `vectorize`, `unroll` and `parallel` with a factor."""

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.samples import matmul
from tests.running import assert_same
from tilewright.schedules.builder import directives_of
from tilewright.schedules.file import parse_schedules

S = tw.Schedule
TILED = S().split("i", 8).split("j", 32).reorder("i_outer", "j_outer", "i_inner", "j_inner")


def from_file(directive):
    return parse_schedules(f'version = 1\n[[schedule]]\nop = "a"\nstages.out = [\n{directive}]', "s.toml")[0].stages


@pytest.mark.parametrize(
    ("short", "text", "spelled_out"),
    [
        (S().tile("i", "j", 8, 32), '{ tile = ["i", "j"], by = [8, 32] }', TILED),
        (S().tile(["i", "j"], (8, np.int64(32))), '{ BY = [8, 32], Tile = "i, j" }', TILED),
        (
            S().tile("i", "j", by=4, into=["a", "b", "c", "d"], tail="shift"),
            '{ tile = ["i", "j"], by = 4, into = ["a", "b", "c", "d"], tail = "shift" }',
            S().split("i", 4, into="a,c", tail="shift").split("j", 4, into="b,d", tail="shift").reorder("a,b,c,d"),
        ),
        (S().vectorize("j", 8), '{ vectorize = "j", by = 8 }', S().split("j", 8, into="j,j_lane").vectorize("j_lane")),
        (
            S().unroll("j", by=2, tail="peel", into=["a", "b"]),
            '{ unroll = "j", by = 2, tail = "peel", into = ["a", "b"] }',
            S().split("j", 2, into="a,b", tail="peel").unroll("b"),
        ),
        (S().parallel("i", 16), '{ parallel = "i", by = 16 }', S().split("i", 16, into="i,i_task").parallel("i")),
    ],
)
def test_shorthand_is_its_directives_in_python_and_in_a_file(short, text, spelled_out):
    assert directives_of(short) == from_file(text) == directives_of(spelled_out)
    assert str(short) == str(spelled_out)
    assert {each.where for each in from_file(text)["out"]} == {"s.toml:5"}


@pytest.mark.parametrize(
    "schedule",
    [
        S().vectorize("j", 4).unroll("j", 2).parallel("i", 3).unroll("r", 2),
        S().tile("i", "j", "r", 2, 8, 3).vectorize("j_inner", 4).parallel("i_outer"),
    ],
)
def test_chains_of_shorthand_are_right_at_ragged_edges(schedule, target):
    kernel = tw.compile(matmul, tw.spec(("m", "k")), tw.spec(("k", "n")), schedule=schedule, target=target)
    for m, k, n in (7, 5, 19), (1, 1, 1):
        a, b = (np.arange(p * q, dtype=np.float32).reshape(p, q) for p, q in ((m, k), (k, n)))
        assert_same(kernel(a, b), a @ b)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: S().tile("i", "j"), "needs the key 'by'"),
        (lambda: S().tile("i", "j", 2, 3, 4), "one for each of its 2 loops, not 3"),
        (lambda: S().tile("i", "i", 2), "different loops"),
        (lambda: S().tile("i", 2, by=2), "not both"),
        (lambda: S().tile("i", 2, "j", 2), "whole number, not 'j'"),
        (lambda: S().tile("i", "j", 2, into=["a", "b"]), "`into` names 2"),
        (lambda: S().vectorize("j", tail="peel"), "needs the key 'by'"),
        (lambda: S().vectorize("j", 2.5), "whole number"),
        (lambda: S().vectorize("j", 4, tale="peel"), "Did you mean 'tail'"),
        (lambda: S().vectorize("j", 0), "positive"),
        (lambda: S().unroll("k", 2), "no loop 'k'"),
        (lambda: S().unroll("j", 2, into="a"), "gives two loops"),
    ],
)
def test_a_mistake_names_its_cause_and_line(make, message):
    with pytest.raises(tw.Error, match=message) as error:
        tw.compile(matmul, tw.spec((4, 4)), tw.spec((4, 4)), schedule=make())
    assert error.value.where == f"{__file__}:{make.__code__.co_firstlineno}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{ tiles = ["i", "j"], by = 4 }', "Did you mean 'tile'"),
        ('{ tile = ["i", "j"], size = 4 }', "tile has no key 'size'"),
        ('{ split = "j", by = 4, vectorize = "j" }', "separate directives"),
    ],
)
def test_a_mistake_in_a_file(text, message):
    with pytest.raises(tw.Error, match=f"s.toml:5: .*{message}"):
        from_file(text)
