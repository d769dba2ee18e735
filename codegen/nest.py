"""Scheduled loop nests: scalar statements over multi-dimensional arrays, with loops still marked by kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, assert_never

from tilewright.dsl.conditions import TRUE
from tilewright.dsl.expr import Array, Read, Reducer, reads
from tilewright.dsl.index import ZERO, Cond, Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.schedules.plan.arrays import Local
from tilewright.schedules.plan.loops import Loop, LoopKind


@dataclass(frozen=True)
class Repeat:
    """`var` runs from `start` to below `stop`, within [0, extent]. Only serial and unrolled loops are narrowed."""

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
    open: bool = False  # data decides `stop`, which may be absurd if that is bad: a failed check ends the loop


@dataclass(frozen=True)
class Let:
    """In `body`, `var` is an index with this value, which lies below `extent` and is the same in all lanes."""

    var: Var
    extent: Index
    value: Expr
    body: Nest


@dataclass(frozen=True)
class When:
    cond: Expr
    body: Nest
    otherwise: Nest = ()


@dataclass(frozen=True)
class Assign:
    array: Array
    at: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True)
class Update:
    """One step of `reducer` on the totals `arrays[k][at]`. Lanes that meet in one element are all counted."""

    arrays: tuple[Array, ...]
    at: tuple[Expr, ...]
    terms: tuple[Expr, ...]
    reducer: Reducer
    atomic: bool = False  # whether other work-items may be updating the same element


@dataclass(frozen=True)
class Declare:
    array: Local


@dataclass(frozen=True)
class Hint:
    """Prefetch an element, which may lie outside."""

    array: Array
    at: tuple[Index, ...]


@dataclass(frozen=True)
class Barrier:
    """Every item of the work-group waits here, and then sees what the others wrote to local memory."""

    in_warp: bool = False  # only the items of each warp wait for each other


class Issue(NamedTuple):
    """One use of an intrinsic. Each operand is a vector of these values, and the result's lanes go to `results`."""

    results: tuple[Read, ...]
    operands: tuple[tuple[Expr, ...], ...]


@dataclass(frozen=True)
class Intrinsic:
    """An instruction of the target, named as in `ir`, that the items of a warp run together."""

    op: str
    issues: tuple[Issue, ...]


@dataclass(frozen=True)
class Fetch:
    """Starts copying `count` aligned neighbours to local memory, or zeros unless `exists`. See `Arrive`."""

    source: Read
    target: Read
    count: int
    exists: Cond


@dataclass(frozen=True)
class Arrive:
    """Closes a batch of this item's fetches, and waits until only the last `pending` batches are under way."""

    pending: int


@dataclass(frozen=True)
class Publish:
    """After the next barrier, a `Multiply` sees what this item has written to local memory."""


@dataclass(frozen=True)
class Panel:
    """An operand in a swizzled tile. Its rows hold terms or, with a `step` between blocks of them, columns."""

    corner: Read
    step: int = 0


@dataclass(frozen=True)
class Product:
    """One use of the target's `GroupUnit`. Without `adds`, what the totals held is ignored.

    A left operand in registers that is float32 gets rounded to the dtype of the right one, or to tf32.
    """

    totals: tuple[Read, ...]
    left: Panel | tuple[Expr, ...]
    right: Panel
    adds: bool = True


@dataclass(frozen=True)
class Multiply:
    """Starts a batch of products. Only further ones may touch their totals before a `Settle`."""

    products: tuple[Product, ...]

    @property
    def totals(self) -> tuple[Read, ...]:
        return tuple(dict.fromkeys(total for product in self.products for total in product.totals))


@dataclass(frozen=True)
class Settle:
    """Waits until only the last `pending` batches of products are under way."""

    totals: tuple[Read, ...]
    pending: int = 0


@dataclass(frozen=True)
class AsyncCopy:
    """Starts `target = source`, at each point of `loops` where `guard` holds. Only a `Wait` for it makes that so.

    With `arrival`, an expression in `source`, that is what is stored instead. `fetch` does the same for a whole run of
    the last loop, if the hardware can.
    """

    loops: tuple[Loop, ...]
    guard: Cond
    source: Expr
    target: Read
    arrival: Expr | None = None
    fetch: Fetch | None = None


@dataclass(frozen=True)
class Wait:
    """Until this item's part of `copies` has arrived, but for the last `pending` times that they were started."""

    copies: tuple[AsyncCopy, ...]
    pending: int = 0


Overlapped: TypeAlias = Fetch | Arrive | Publish | Multiply | Settle  # these run beside the work-items
Node: TypeAlias = (
    Repeat | Let | When | Assign | Update | Declare | Hint | Barrier | Intrinsic | AsyncCopy | Wait | Overlapped
)
Nest: TypeAlias = tuple[Node, ...]


def in_loops(loops: Sequence[Loop], body: Nest) -> Nest:
    for loop in reversed(loops):
        body = (Repeat(loop.var, loop.extent, loop.kind, body, ZERO, loop.extent),)
    return body


def guarded(cond: Expr, body: Nest) -> Nest:
    return body if cond is TRUE else (When(cond, body),)


def nodes(nest: Nest) -> Iterator[Node]:
    for node in nest:
        yield node
        if isinstance(node, Repeat | Let):
            yield from nodes(node.body)
        elif isinstance(node, When):
            yield from nodes(node.body + node.otherwise)


def with_bodies(node: Node, change: Callable[[Nest], Nest]) -> Node:
    """`node`, with `change` applied to each nest directly inside it."""
    if isinstance(node, When):
        return When(node.cond, change(node.body), change(node.otherwise))
    return replace(node, body=change(node.body)) if isinstance(node, Repeat | Let) else node


def evaluated(node: Node) -> tuple[Expr, ...]:
    """The expressions of the node itself, with a `Read` for each element that it writes."""
    match node:
        case Assign(array, at, value):
            return value, Read(array, at)
        case Update(arrays, at, terms):
            return *terms, *[Read(array, at) for array in arrays]
        case Hint(array, at):
            return (Read(array, at),)
        case When(cond):
            return (cond,)
        case Let(_, extent, value):
            return extent, value
        case Repeat():
            return node.extent, node.start, node.stop
        case Intrinsic(_, issues):
            return tuple(value for issue in issues for values in (*issue.operands, issue.results) for value in values)
        case AsyncCopy():
            return node.guard, node.arrival or node.source, node.target
        case Fetch(source, target, _, exists):
            return source, target, exists
        case Multiply(products):
            sides = [side for each in products for side in (each.left, each.right, each.totals)]
            return tuple(value for side in sides for value in ((side.corner,) if isinstance(side, Panel) else side))
        case Settle(totals):
            return totals
        case Declare() | Barrier() | Wait() | Arrive() | Publish():
            return ()
    assert_never(node)


def arrays_in(nest: Nest) -> list[Array]:
    """Those that it declares, reads or writes, each once and in order."""
    every = list(nodes(nest))
    declared: list[Array] = [node.array for node in every if isinstance(node, Declare)]
    accessed = reads(*[value for node in every for value in evaluated(node)])
    return list(dict.fromkeys([*declared, *[read.array for read in accessed]]))
