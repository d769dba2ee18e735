"""What tracing an op produces: a graph of tensors, and the conditions on its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy.typing as npt

from tilewright.dsl.expr import Array, Axis, Reducer, reads
from tilewright.dsl.index import Cond, Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.spec import Spec


class Input(Array):
    """A tensor passed on each call."""


@dataclass(eq=False, repr=False)
class Constant(Array):
    """A tensor known when compiling. `data` is dense and read-only."""

    data: npt.NDArray[Any]


@dataclass(eq=False, repr=False)
class Compute(Array):
    """`self[axes] = body`."""

    axes: tuple[Axis, ...]
    body: Expr


@dataclass(eq=False, repr=False)
class Scattered(Array):
    """`self[cells] = init`; then, at each point of `over` where `where` holds, `value` is combined into `self[at]`.

    A target outside the tensor is dropped, and its `value` is not evaluated. (To refuse one, `where` holds a `Fail`.)
    Each of `at` is an `Index`, or an int64 expression if it depends on data.
    """

    over: tuple[Axis, ...]
    at: tuple[Expr, ...]
    value: Expr
    where: Expr
    reducer: Reducer
    init: Expr
    cells: tuple[Axis, ...] = ()  # only an `init` that moves needs them


class Previous(Array):
    """What the step of a scan reads: one of its states a step earlier, without the axis that it runs along."""


class State(NamedTuple):
    previous: Previous
    start: Expr  # what `previous` holds before the first step
    next: Expr


@dataclass(eq=False)
class Recurrence:
    """At each position of `axes`, each state is its `next`. The steps run along `axes[along]`."""

    axes: tuple[Axis, ...]
    along: int
    reverse: bool
    states: tuple[State, ...]


@dataclass(eq=False, repr=False)
class Scanned(Array):
    """State `position` of `recurrence`, at every step."""

    recurrence: Recurrence
    position: int


class Requirement(NamedTuple):
    """A condition on sizes that every call must meet."""

    cond: Cond
    message: str


class Provenance(NamedTuple):
    """What tells a call of an op apart when its definition cannot, since a release has rewritten it."""

    author: Literal["user", "library", "both"] = "user"  # a gradient or an imported model is by both
    tensors: frozenset[str] = frozenset()  # the names of the tensor parameters
    defaulted: frozenset[str] = frozenset()  # attributes


@dataclass(frozen=True)
class Program:
    """A traced op. Names of inputs and of stages are unique; each output is a stage of its own."""

    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[Array, ...]
    input_specs: tuple[Spec, ...]
    output_specs: tuple[Spec, ...]
    returns_tuple: bool
    sizes: tuple[Var, ...]  # in order of first appearance
    requirements: tuple[Requirement, ...]
    attributes: Mapping[str, Any]
    provenance: Provenance = Provenance()
    # By stage, its "file:line" or its node in a model. No code depends on these, so no digest covers them.
    lines: Mapping[str, str] = field(default_factory=dict, compare=False)


def expressions(array: Array) -> tuple[Expr, ...]:
    """Everything that the definition of `array` evaluates."""
    if isinstance(array, Compute):
        return (array.body,)
    if isinstance(array, Scanned):
        return tuple(value for state in array.recurrence.states for value in (state.next, state.start))
    return (array.value, array.where, array.init, *array.at) if isinstance(array, Scattered) else ()


def axes_of_definition(array: Array) -> tuple[Axis, ...]:
    if isinstance(array, Scanned):
        return array.recurrence.axes
    return array.axes if isinstance(array, Compute) else array.over if isinstance(array, Scattered) else ()


def producers(array: Array) -> list[Array]:
    own = [state.previous for state in array.recurrence.states] if isinstance(array, Scanned) else []
    return list(dict.fromkeys(read.array for read in reads(*expressions(array)) if read.array not in own))


def topological(outputs: Iterable[Array]) -> list[Array]:
    """Every tensor that `outputs` depend on, and themselves, producers first."""
    order: list[Array] = []
    seen: set[Array] = set()
    pending = [(array, False) for array in reversed(list(outputs))]
    while pending:
        array, expanded = pending.pop()
        if expanded:
            order.append(array)
        elif array not in seen:
            seen.add(array)
            pending.append((array, True))
            pending += [(producer, False) for producer in reversed(producers(array))]
    return order
