import numpy as np
import pytest

import tilewright as tw
from tilewright.dsl.conditions import all_of, is_zero
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import evaluate_index, size_var
from tilewright.dsl.multiples import find_multiples
from tilewright.dsl.simplify import simplify_index

SIZE = size_var("H")
H = SIZE.index
HALVINGS = [is_zero(H // n - H // (2 * n) * 2) for n in (1, 2, 4)]


def test_quotients_of_a_multiple_have_one_spelling():
    facts = Facts().assume(all_of(HALVINGS))
    assert simplify_index(H // 2 - H // 8, facts) is H // 8 * 3
    assert facts.proves(is_zero(H % 8)) and not facts.proves(is_zero(H % 16)) and not facts.non_negative(H - 1)
    for index in H // 3, (H + 5) // 4, H % 16, H * H // 32:
        for value in range(0, 100, 8):
            assert evaluate_index(simplify_index(index, facts), {SIZE: value}) == evaluate_index(index, {SIZE: value})


@pytest.mark.parametrize("first", [is_zero(H % 2 - 1), is_zero(H // 8 % 2), is_zero(H - H // 2)])
def test_equations_with_other_solutions_make_no_multiple(first):
    assert not find_multiples([first, *HALVINGS[1:]])


def test_a_symbolic_pyramid_takes_exactly_the_multiples():
    def detail(x, levels):
        half = tw.compute(x.shape[0] // 2, lambda i: x[2 * i] + x[tw.minimum(2 * i + 2, x.shape[0] - 1)])
        coarse = detail(half, levels - 1) if levels else half
        return x - tw.compute(2 * half.shape[0], lambda i: coarse[i // 2])

    pyramid = tw.op(lambda x: detail(x, 2))
    kernel = tw.compile(pyramid, tw.spec(("H",), "int32"))
    for length in 0, 8, 40, 264:
        x = np.random.default_rng(length).integers(-99, 99, length, "int32")
        np.testing.assert_array_equal(kernel(x), pyramid.reference(x))
    with pytest.raises(tw.Error):
        kernel(np.zeros(12, "int32"))
