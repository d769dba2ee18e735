"""What a task consists of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tilewright as tw

Run = Callable[[], Any]


@dataclass(frozen=True)
class Task:
    """An op in its natural form, its inputs, and the same computation in other libraries."""

    op: tw.Op
    tensors: Sequence[Any]  # arrays, or tw.const
    # Each returns its result; the first one's is taken as right, unless there is `truth`. Slow ones are made on demand.
    peers: Mapping[str, Run] | Callable[[], Mapping[str, Run]]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    tolerance: float = 1e-4  # for floats, of the largest magnitude; for integers, absolute
    truth: Run | None = None
    # For each array, a letter or a dot for each axis: the sizes that a user would leave to the call, and the others.
    letters: Sequence[str] = ()
    is_symbolic: bool = False  # whether the kernel that meets the peers leaves them open

    @property
    def symbolic_tensors(self) -> list[Any]:
        letters = iter(self.letters)

        def spec(array: Any) -> tw.Spec:
            sizes = zip(next(letters), array.shape, strict=True)
            return tw.spec([size if letter == "." else letter for letter, size in sizes], array.dtype)

        return [spec(each) if isinstance(each, np.ndarray) else each for each in self.tensors]


# Named as its task is, and given the number of threads that the peers may use.
Builder = Callable[[int], Task]
