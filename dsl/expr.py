"""Value expressions, and the few traversals that every pass is written with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tilewright.dsl.conditions import FALSE, TRUE, all_of, any_of, map_indices, negate
from tilewright.dsl.dtypes import BOOL, DType, is_float
from tilewright.dsl.index import ZERO, Cond, Index, Var, as_index, substitute_index
from tilewright.dsl.nodes import Expr, Node

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


# The extent of an axis that a `Below` in its condition ends. No loop gets this far, and powers of two divide it.
OPEN = as_index(2**40 + 2**20)


class Axis(NamedTuple):
    """`var` takes the values from 0 to `extent - 1`."""

    var: Var
    extent: Index


def fresh_axes(axes: Sequence[Axis]) -> tuple[tuple[Axis, ...], dict[Var, Index]]:
    """Axes like these for another stage or reduction, and the substitution that moves an expression onto them."""
    fresh = tuple(Axis(var.fresh(), extent) for var, extent in axes)
    return fresh, {old.var: new.var.index for old, new in zip(axes, fresh, strict=True)}


def row_major(axes: Sequence[Axis]) -> Index:
    """The number of the current point of `axes`, with the last axis running fastest."""
    position = ZERO
    for var, extent in axes:
        position = position * extent + var.index
    return position


@dataclass(eq=False)
class Array:
    """Anything that `Read` can read. The kinds that an op consists of are in `tensors`."""

    name: str
    shape: tuple[Index, ...]
    dtype: DType

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclass(eq=False)
class Const(Expr):
    """Held as bytes, so that -0.0 and NaN intern correctly. Build one with `const`."""

    data: bytes
    dtype: DType

    lanes = 1

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0].item()


@dataclass(eq=False)
class Read(Expr):
    """An element. Each index is an `Index`, or an int64 expression if it depends on data."""

    array: Array
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.array.dtype, 1)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Read(self.array, tuple(operands))

    @property
    def static(self) -> tuple[Index, ...] | None:
        """The indices, unless one of them depends on data."""
        indices = tuple(index for index in self.indices if isinstance(index, Index))
        return indices if len(indices) == len(self.indices) else None


@dataclass(eq=False)
class Call(Expr):
    """An operation with NumPy's meaning, on operands of one dtype. Comparisons give bool, the rest that dtype.

    Numbers: add sub mul pow neg abs floordiv mod maximum minimum (NaN propagates, else the first wins a tie), and
    lt le eq ne. Floats: div sqrt rsqrt floor ceil rint exp expm1 log log1p tanh erf erfc sin cos atan2.
    Integers: shl shr. Integers and bool: and or xor not. Bool also has eq and ne. The loop IR adds its own operations.
    """

    op: str
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(BOOL if self.op in COMPARISONS else self.args[0].dtype, self.args[0].lanes)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return call(self.op, *operands)


@dataclass(eq=False)
class Cast(Expr):
    """Integers wrap; float to integer truncates and saturates, with NaN giving 0; anything but zero is True."""

    value: Expr
    dtype: DType

    def __post_init__(self) -> None:
        self._derive(self.dtype, self.value.lanes)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return cast(operands[0], self.dtype)


@dataclass(eq=False)
class Bitcast(Expr):
    value: Expr
    dtype: DType

    def __post_init__(self) -> None:
        self._derive(self.dtype, self.value.lanes)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Bitcast(operands[0], self.dtype)


@dataclass(eq=False)
class Select(Expr):
    """The branch not taken has no effect: its reads may lie outside, and its `Fail` does not count."""

    cond: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        self._derive(self.then.dtype, self.then.lanes)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.cond, self.then, self.otherwise

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return select(*operands)


@dataclass(eq=False)
class Fail(Expr):
    """Reaching this makes the call raise `message`. Its value is unspecified."""

    message: str
    dtype: DType

    lanes = 1


@dataclass(eq=False)
class Below(Expr):
    """`index < limit`, where `index` is an axis of `OPEN` extent. Its loop ends at `limit`, which depends on data."""

    index: Expr
    limit: Expr

    def __post_init__(self) -> None:
        self._derive(BOOL, 1)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.index, self.limit

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Below(*operands)


@dataclass(eq=False)
class Slot(Expr):
    """In a reducer, value `position` of the total so far or, if `joining`, of what is combined into it."""

    joining: bool
    position: int
    dtype: DType

    lanes = 1


@dataclass(eq=False)
class Reducer(Node):
    """How terms become a tuple of totals. `reducers` has the instances.

    `init` changes no total that it is combined with. `step` gives the totals after one more term. `merge` joins two
    totals, or two terms, whichever came first; it is None if the order of the terms matters beyond rounding.
    """

    name: str  # for people, and for the names of stages
    init: tuple[Expr, ...]
    step: tuple[Expr, ...]
    merge: tuple[Expr, ...] | None

    @property
    def is_ordered(self) -> bool:
        return self.merge is None

    def operation(self, position: int = 0) -> str | None:
        """The one operation that combines this total with its own term, if its step is nothing more."""
        step = self.step[position]
        slots = {Slot(joining, position, step.dtype) for joining in (False, True)}
        return step.op if isinstance(step, Call) and set(step.args) == slots else None


@dataclass(eq=False)
class Reduce(Expr):
    """`init` combined with `terms` at every point of `axes` where `where` holds, in row-major order.

    Its value is the first total, and `Part` gives the others. Terms beyond the number of totals are parameters: values
    from outside the reduction that the reducer computes with.
    """

    reducer: Reducer
    axes: tuple[Axis, ...]
    terms: tuple[Expr, ...]
    where: Expr
    init: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.init[0].dtype, 1)
        self.variables = self.variables.union(*[axis.extent.variables for axis in self.axes]).difference(
            axis.var for axis in self.axes
        )

    @property
    def operands(self) -> tuple[Expr, ...]:
        return *self.terms, self.where, *self.init

    def rebuild(self, operands: Sequence[Expr]) -> Reduce:
        count = len(self.terms)
        return Reduce(self.reducer, self.axes, tuple(operands[:count]), operands[count], tuple(operands[count + 1 :]))

    def having(self, **changes: Any) -> Reduce:
        """The same reduction, but for the given fields."""
        return Reduce(*[changes.get(each.name, getattr(self, each.name)) for each in fields(self)])

    @property
    def totals(self) -> tuple[Expr, ...]:
        return self, *[Part(self, position) for position in range(1, len(self.init))]

    @property
    def parameters(self) -> tuple[Expr, ...]:
        return self.terms[len(self.init) :]


@dataclass(eq=False)
class Part(Expr):
    """A total of `reduction` other than the first."""

    reduction: Reduce
    position: int

    def __post_init__(self) -> None:
        self._derive(self.reduction.init[self.position].dtype, 1)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.reduction,)

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        assert isinstance(operands[0], Reduce)
        return Part(operands[0], self.position)


def const(value: Any, dtype: DType) -> Expr:
    """`value` rounded or wrapped to `dtype`."""
    if dtype == BOOL:
        return TRUE if value else FALSE
    if dtype.kind in "iu":
        return Const((int(value) % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little"), dtype)
    with np.errstate(over="ignore"):
        return Const(np.array(value, dtype).tobytes(), dtype)


def constant_value(expr: Expr) -> Any:
    """The Python number that `expr` always has, or None."""
    if isinstance(expr, Const):
        return expr.value
    if isinstance(expr, Index):
        return expr.constant
    return True if expr is TRUE else False if expr is FALSE else None


def call(op: str, *args: Expr) -> Expr:
    """A `Call`, except that logic on index conditions stays an index condition."""
    if args[0].dtype == BOOL and op in ("and", "or", "not"):
        conds = [arg for arg in args if isinstance(arg, Cond)]
        if len(conds) == len(args):
            return negate(conds[0]) if op == "not" else all_of(conds) if op == "and" else any_of(conds)
        if conds and conds[0] in (TRUE, FALSE):
            other = args[1] if args[0] is conds[0] else args[0]
            return other if (conds[0] is TRUE) == (op == "and") else conds[0]
    return Call(op, args)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    known = constant_value(value)
    if isinstance(known, int) and abs(known) <= 2**53 or isinstance(known, float) and is_float(dtype):
        return const(known, dtype)
    return Cast(value, dtype)


def select(cond: Expr, then: Expr, otherwise: Expr) -> Expr:
    if cond is TRUE or then is otherwise and isinstance(cond, Cond):
        return then
    return otherwise if cond is FALSE else Select(cond, then, otherwise)


def split_condition(cond: Expr) -> tuple[Cond, Expr]:
    """The part of a conjunction that is about indices, and the part that is about data."""
    static: list[Cond] = []
    data: Expr = TRUE
    seen: set[Expr] = set()
    pending = [cond]
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        if isinstance(part, Cond):
            static.append(part)
        elif isinstance(part, Call) and part.op == "and":
            pending += reversed(part.args)
        else:
            data = call("and", data, part)
    return all_of(static), data


def walk(*roots: Expr, operands: Callable[[Expr], Sequence[Expr]] = attrgetter("operands")) -> Iterator[Expr]:
    """Every distinct node once, operands first."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(operand, False) for operand in reversed(operands(node))]


def reads(*roots: Expr) -> list[Read]:
    return [node for node in walk(*roots) if isinstance(node, Read)]


def reductions(*roots: Expr) -> list[Reduce]:
    """Inner ones first."""
    return [node for node in walk(*roots) if isinstance(node, Reduce)]


def outermost_reductions(*roots: Expr) -> list[Reduce]:
    found = reductions(*roots)
    nested = {inner for node in found for inner in walk(*node.operands)}
    return [node for node in found if node not in nested]


def can_fail(*roots: Expr) -> bool:
    return any(isinstance(node, Fail) for node in walk(*roots))


def reached(root: Expr, ignoring: Expr | None = None) -> dict[Expr, Expr]:
    """For each node outside reductions, the condition under which evaluating `root` evaluates it.

    A condition that itself needs `ignoring` counts as true: evaluating it has reached that node already.
    """
    paths: dict[Expr, Expr] = {root: TRUE}
    for node in reversed(list(walk(root))):
        if node not in paths or isinstance(node, Reduce):
            continue
        here = [paths[node]] * len(node.operands)
        if isinstance(node, Select) and (ignoring is None or ignoring not in walk(node.cond)):
            here[1:] = call("and", here[0], node.cond), call("and", here[0], call("not", node.cond))
        for operand, path in zip(node.operands, here, strict=True):
            other = paths.get(operand, path)
            paths[operand] = path if other is path else call("or", other, path)
    return paths


def path_to(node: Expr, *roots: Expr) -> Expr:
    """The condition under which evaluating `roots` evaluates `node`."""
    path: Expr = FALSE
    for root in roots:
        path = call("or", path, reached(root, node).get(node, FALSE))
    return path


def transform(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuild from the leaves up, passing each rebuilt node through `change` once."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        old = node.operands
        new = tuple([done[operand] for operand in old])
        done[node] = change(node if new == old else node.rebuild(new))
    return done[root]


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Swap the given nodes, as they stand in `root`, for others."""
    done = dict(replacements)
    for node in walk(root):
        if node not in done:
            new = tuple([done[operand] for operand in node.operands])
            done[node] = node if new == node.operands else node.rebuild(new)
    return done[root]


def substitute(root: Expr, values: Mapping[Var, Index]) -> Expr:
    """Give variables other values. The extents of reductions depend on sizes alone, and stay."""

    def change(node: Expr) -> Expr:
        if isinstance(node, Index):
            return substitute_index(node, values)
        return substitute_cond(node, values) if isinstance(node, Cond) else node

    return root if root.variables.isdisjoint(values) else transform(root, change)


def substitute_cond(cond: Cond, values: Mapping[Var, Index]) -> Cond:
    if cond.variables.isdisjoint(values):
        return cond
    return map_indices(cond, lambda index: substitute_index(index, values))
