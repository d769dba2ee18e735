"""What the default scheduler offers the tuner: families of schedules with named choices."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.schedules.directives import StageDirectives

Choices: TypeAlias = Mapping[str, int | str]


@dataclass(frozen=True)
class Sketch:
    """One way to compute a stage, together with the producers that it computes inside its loops."""

    name: str
    space: Mapping[str, tuple[int | str, ...]]  # the values worth trying for each choice; numbers ascend
    default: Choices
    cost: float  # a rough time for `default`, comparable among the sketches of one target
    directives: Callable[[Choices], StageDirectives | None]  # None where the choices exceed the target's limits
    estimate: Callable[[Choices], float] | None = None  # `cost` for any choices, if the sketch can tell them apart
