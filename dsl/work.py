"""Rough measures of work, for decisions that affect only speed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping

from tilewright.dsl.conditions import TRUE
from tilewright.dsl.dtypes import FLOAT64, is_float, is_narrow_float
from tilewright.dsl.expr import (
    OPEN,
    Axis,
    Below,
    Call,
    Cast,
    Const,
    Read,
    Reduce,
    Select,
    reached,
    reads,
    reductions,
    walk,
)
from tilewright.dsl.index import Cond, Div, Index, evaluate_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Stage

ASSUMED_SIZE = 64  # of a symbolic size, when nothing better is known
CHAINS = 4  # of dependent operations, that keep a core busy if they take turns
_LONG_CHAIN = 12
_BY_CONSTANT = 3  # to divide integers: a multiplication and shifts
_SLOW = {"div": 4, "sqrt": 4, "rsqrt": 8, "floordiv": 20, "mod": 20, "pow": 60}
_SLOW |= dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "atan2"), 14)


def estimate(extent: Index, typical: Mapping[str, int] | None = None) -> int:
    if extent is OPEN:
        return ASSUMED_SIZE
    typical = typical or {}
    sizes = {var: typical.get(var.name, ASSUMED_SIZE) if var.is_size else 0 for var in extent.variables}
    guessed = [var for var in sizes if var.is_size and var.name not in typical]
    quotients = [atom.index for atom in extent.atoms() if isinstance(atom, Div)] if guessed else []
    if any(evaluate_index(quotient, sizes) == 0 for quotient in quotients):  # 128 * (n // 128) is about n, not 0
        return max(-(-evaluate_index(extent, sizes | dict.fromkeys(guessed, ASSUMED_SIZE**2)) // ASSUMED_SIZE), 0)
    return max(evaluate_index(extent, sizes), 0)


def points(axes: Iterable[Axis], typical: Mapping[str, int] | None = None) -> int:
    return math.prod(estimate(axis.extent, typical) for axis in axes)


def evaluations(stage: Stage, read: Read) -> int:
    """How often the stage makes one of its reads."""
    around = [axis for node in reductions(*stage.expressions) if read in walk(node) for axis in node.axes]
    count = points([*stage.axes, *around])
    path = reached(stage.expressions[0]).get(read, TRUE)
    if isinstance(path, Cond) and path is not TRUE:  # each branch of a concatenation covers only its own part
        return min(count, math.prod(map(estimate, read.array.shape)))
    return count


def _instructions(node: Expr) -> int:
    if isinstance(node, Call) and node.op in ("floordiv", "mod") and isinstance(node.args[1], Const):
        return _SLOW[node.op] if is_float(node.dtype) else _BY_CONSTANT
    return _SLOW.get(node.op, 1) if isinstance(node, Call) else isinstance(node, Cast | Select | Read)


def operations(*roots: Expr) -> int:
    """In vector instructions, counting each reduction's term once."""
    return sum(map(_instructions, walk(*roots)))


def is_one_chain(*roots: Expr) -> bool:
    """Whether most operations are on floats and wait for the one before, as in a polynomial."""
    waits: dict[Expr, int] = {}
    for node in walk(*roots):
        own = _instructions(node) if is_float(node.dtype) else 0
        waits[node] = own + max((waits[operand] for operand in node.operands), default=0)
    longest = max(waits.values(), default=0)
    return longest >= _LONG_CHAIN and 2 * longest >= operations(*roots)


def widest_itemsize(*roots: Expr) -> int:
    """Bytes per lane of the widest value that `roots` compute with, leaving index arithmetic aside."""
    nodes = [node for node in walk(*roots) if isinstance(node, Read | Call | Reduce) or node in roots]
    sizes = [4 if is_narrow_float(node.dtype) and isinstance(node, Call) else node.dtype.itemsize for node in nodes]
    positions = [node.operands for node in walk(*roots) if isinstance(node, Read | Below)]
    choosing = set(reads(*itertools.chain(*positions)))
    data = [node for node in nodes if isinstance(node, Read) and node not in choosing or node in roots]
    wide_data = any(node.dtype.itemsize == 8 for node in data)
    return max(sizes) if wide_data or FLOAT64 in [node.dtype for node in nodes] else min(max(sizes), 4)
