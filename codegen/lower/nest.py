"""Scheduled loop nests: scalar statements over multi-dimensional arrays, with loops still marked by kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.codegen.lower.loops import LoopKind
from tilewright.dsl.conditions import TRUE
from tilewright.dsl.expr import Array, ReduceKind
from tilewright.dsl.index import Cond, Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.tensors import Constant


@dataclass(eq=False, repr=False)
class Local(Array):
    """Storage that lowering adds. If `covers_loops`, no iteration can index outside it, guarded or not."""

    covers_loops: bool


class Shared(Local):
    """Storage in a work-group's local memory."""


@dataclass(eq=False, repr=False)
class Packed(Constant):
    """A packed constant, which no iteration can index outside of. With `strides`, `data` has gaps."""

    strides: tuple[Index, ...] = ()


class Image(Packed):
    """A packed constant that an OpenCL kernel gets as an image2d_t."""


@dataclass(frozen=True)
class Repeat:
    """`var` runs from `start` to below `stop`, which lie within [0, extent]. Only serial loops are narrowed."""

    var: Var
    extent: Index
    kind: LoopKind
    body: Nest
    start: Index
    stop: Index
    lanes: int = 0  # of each vector that a vector loop is cut into
    partition: tuple[Var, ...] = ()  # loops, this or parallel ones around it, whose interior gets its own version
    peel: tuple[Cond, ...] = ()  # guards that get the same
    bounds: Cond = TRUE  # the guards that `start` and `stop` took over
    source: Expr = TRUE  # a "recalled" loop runs once, with this value for its counter


@dataclass(frozen=True)
class When:
    cond: Expr
    body: Nest
    otherwise: Nest = ()


@dataclass(frozen=True)
class Assign:
    """`array[at] = value`, or with `combine` an update, in which lanes that meet in one element are all counted."""

    array: Array
    at: tuple[Expr, ...]
    value: Expr
    combine: ReduceKind | None = None


@dataclass(frozen=True)
class Declare:
    array: Local


@dataclass(frozen=True)
class Hint:
    """Prefetch an element, which may lie outside."""

    array: Array
    at: tuple[Index, ...]


@dataclass(frozen=True)
class Special:
    """What a work-group's items do together, such as a barrier. `emit(vectoriser, context)` writes its loop IR."""

    text: str
    emit: Callable[[Any, Any], None]


Node: TypeAlias = Repeat | When | Assign | Declare | Hint | Special
Nest: TypeAlias = tuple[Node, ...]


def nodes(nest: Nest) -> Iterator[Node]:
    for node in nest:
        yield node
        if isinstance(node, Repeat):
            yield from nodes(node.body)
        elif isinstance(node, When):
            yield from nodes(node.body + node.otherwise)
