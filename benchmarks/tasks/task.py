"""What a task consists of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tilewright as tw

Run = Callable[[], Any]


@dataclass(frozen=True)
class Task:
    """An op in its natural form, its inputs, and the same computation in other libraries."""

    op: tw.Op
    tensors: Sequence[Any]  # arrays, or tw.const
    peers: Mapping[str, Run]  # each returns its result; the first one's is taken as right, unless there is `truth`
    attributes: Mapping[str, Any] = field(default_factory=dict)
    tolerance: float = 1e-4  # for floats, of the largest magnitude; for integers, absolute
    truth: Run | None = None
    specs: Sequence[Any] | None = None  # what to compile for, if not the tensors themselves


# Named as its task is, and given the number of threads that the peers may use.
Builder = Callable[[int], Task]
