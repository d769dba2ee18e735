"""What the generators of random kernels give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tilewright as tw
from benchmarks.workloads import Array


class Drawn(NamedTuple):
    description: str
    op: tw.Op
    inputs: Sequence[Array]
