"""Rough measures of work, for decisions that affect only speed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping

from tilewright.dsl.dtypes import FLOAT64, is_narrow_float
from tilewright.dsl.expr import OPEN, Axis, Below, Call, Cast, Read, Reduce, Select, reads, walk
from tilewright.dsl.index import Index, evaluate_index
from tilewright.dsl.nodes import Expr

ASSUMED_SIZE = 64  # of a symbolic size, when nothing better is known
_SLOW = {"div": 4, "sqrt": 4, "rsqrt": 8, "floordiv": 20, "mod": 20, "pow": 60}
_SLOW |= dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "atan2"), 14)


def estimate(extent: Index, typical: Mapping[str, int] | None = None) -> int:
    if extent is OPEN:
        return ASSUMED_SIZE
    sizes = {var: (typical or {}).get(var.name, ASSUMED_SIZE) if var.is_size else 0 for var in extent.variables}
    return max(evaluate_index(extent, sizes), 0)


def points(axes: Iterable[Axis], typical: Mapping[str, int] | None = None) -> int:
    return math.prod(estimate(axis.extent, typical) for axis in axes)


def operations(*roots: Expr) -> int:
    """In vector instructions, counting each reduction's term once."""
    return sum(
        _SLOW.get(node.op, 1) if isinstance(node, Call) else isinstance(node, Cast | Select | Read)
        for node in walk(*roots)
    )


def widest_itemsize(*roots: Expr) -> int:
    """Bytes per lane of the widest value that `roots` compute with, leaving index arithmetic aside."""
    nodes = [node for node in walk(*roots) if isinstance(node, Read | Call | Reduce) or node in roots]
    sizes = [4 if is_narrow_float(node.dtype) and isinstance(node, Call) else node.dtype.itemsize for node in nodes]
    positions = [node.operands for node in walk(*roots) if isinstance(node, Read | Below)]
    choosing = set(reads(*itertools.chain(*positions)))
    data = [node for node in nodes if isinstance(node, Read) and node not in choosing or node in roots]
    wide_data = any(node.dtype.itemsize == 8 for node in data)
    return max(sizes) if wide_data or FLOAT64 in [node.dtype for node in nodes] else min(max(sizes), 4)
