"""What the default scheduler offers the tuner: families of schedules with named choices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.schedules.directives import StageDirectives

Choices: TypeAlias = Mapping[str, int | str]


def _nearest(value: int | str | None, values: Sequence[int | str], default: int | str) -> int | str:
    numbers = [each for each in values if isinstance(each, int)]
    if value is not None and value in values:
        return value
    if isinstance(value, int) and numbers:
        return min(numbers, key=lambda each: abs(math.log1p(abs(each)) - math.log1p(abs(value))))
    return default


@dataclass(frozen=True)
class Sketch:
    """One way to compute a stage, together with the producers that it computes inside its loops."""

    name: str
    space: Mapping[str, tuple[int | str, ...]]  # the values worth trying for each choice; numbers ascend
    default: Choices
    cost: float  # a rough time for `default`, comparable among the sketches of one target
    directives: Callable[[Choices], StageDirectives | None]  # None where the choices exceed the target's limits
    estimate: Callable[[Choices], float] | None = None  # `cost` for any choices, if the sketch can tell them apart
    is_approximate: bool = False  # whether it needs precision="fast"

    def nearest(self, choices: Choices) -> Choices:
        """Choices that were made for another shape or release, moved to the nearest that this sketch offers."""
        near = {name: _nearest(choices.get(name), each, self.default[name]) for name, each in self.space.items()}
        return {**self.default, **near}
