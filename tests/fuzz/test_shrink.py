"""A failing program is made smaller."""

from tests.fuzz.case import Case
from tests.fuzz.shrink import shrink

SOURCE = """
def fuzzed(x, y):
    unused, spare = y, y
    first, second = x, x
    return first + 1
"""


def test_statements_with_several_targets_stay_only_if_one_is_needed():
    case = Case(SOURCE, [((3,), "float32", False)] * 2, {}, "", "cpu", 0, False)
    smallest = shrink(case, lambda smaller: "return first" in smaller.source, 10)
    assert "first, second" in smallest.source and "unused" not in smallest.source and len(smallest.tensors) == 1
