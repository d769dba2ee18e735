"""The state of the op that is being traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilewright.dsl.conditions import FALSE, TRUE
from tilewright.dsl.dtypes import FLOAT32, DType
from tilewright.dsl.errors import Error, user_line
from tilewright.dsl.expr import Array, Read
from tilewright.dsl.index import Cond, Index, Var
from tilewright.dsl.limits import MAX_STAGES
from tilewright.dsl.tensors import Requirement


@dataclass
class Recording:
    requirements: list[Requirement] = field(default_factory=list)
    read_lines: dict[Read, str | None] = field(default_factory=dict)
    stage_scopes: dict[Array, str] = field(default_factory=dict)  # the nested ops around each, as "outer.inner."
    stage_lines: dict[Array, str | None] = field(default_factory=dict)
    place: str | None = None  # where new stages come from, if not from the user's current line
    named: set[Array] = field(default_factory=set)
    constants: dict[Array, Array] = field(default_factory=dict)  # this op's own copy of each `tw.const` that it reads
    extents: dict[Var, Index] = field(default_factory=dict)  # of every axis so far
    scope: str = ""
    calls_library: bool = False
    weak_float: DType = FLOAT32  # see `weak_floats`
    wants_float64: bool = False
    _calls: Counter[str] = field(default_factory=Counter)

    def add_stage(self, stage: Array) -> None:
        if len(self.stage_scopes) >= MAX_STAGES:
            raise Error(f"the op has more than {MAX_STAGES} stages")
        self.stage_scopes[stage] = self.scope
        self.stage_lines[stage] = self.place or user_line()
        if stage.name:
            self.named.add(stage)

    @contextmanager
    def placed_at(self, place: str | None) -> Iterator[None]:
        outer, self.place = self.place, place
        try:
            yield
        finally:
            self.place = outer

    @contextmanager
    def inside(self, op_name: str) -> Iterator[None]:
        """Qualify the names of stages with that of a nested op: `blur.`, then `blur_2.` for its second use."""
        outer = self.scope
        self._calls[outer + op_name] += 1
        count = self._calls[outer + op_name]
        self.scope = f"{outer}{op_name}{f'_{count}' if count > 1 else ''}."
        try:
            yield
        finally:
            self.scope = outer


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def is_recording() -> bool:
    return _current.get() is not None


def recording() -> Recording:
    current = _current.get()
    if current is None:
        raise Error("this can only be used inside a function decorated with @tw.op")
    return current


def add_requirement(cond: Cond, message: str) -> None:
    if cond is FALSE:
        raise Error(message)
    if cond is not TRUE:
        recording().requirements.append(Requirement(cond, message))


@contextmanager
def record(weak_float: DType = FLOAT32) -> Iterator[Recording]:
    token = _current.set(Recording(weak_float=weak_float))
    try:
        yield recording()
    finally:
        _current.reset(token)
