from tests.processes import in_child, while_another_thread_pauses_in
from tilewright.dsl.cached import cached_property


class Lazy:
    def __init__(self, compute):
        self.compute = compute

    @cached_property
    def value(self):
        return self.compute()


def test_a_value_is_computed_once():
    lazy = Lazy(object)
    assert lazy.value is lazy.value is not Lazy(object).value


def test_a_child_forked_while_a_value_is_computed_can_compute_its_own():
    with while_another_thread_pauses_in(lambda pause: Lazy(pause).value):
        assert in_child(lambda: Lazy(lambda: 7).value) == 7
