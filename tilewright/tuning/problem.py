"""What the tuner and its workers tell each other."""

from __future__ import annotations

import dataclasses
import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from tilewright.dsl.expr import walk
from tilewright.dsl.tensors import Program, expressions, topological
from tilewright.runtime.memory import HostArray
from tilewright.schedules.directives import StageDirectives

# "illegal" is a schedule that the compiler refused, as it should. Those in FAULTS show a bug in the compiler.
Status: TypeAlias = Literal["ok", "illegal", "timeout", "wrong", "crashed"]
FAULTS = ("wrong", "crashed")
DROPPED = "dropped"  # a worker's answer to a step that it was told to abandon


@dataclass(frozen=True)
class Problem:
    """A traced op and what to run it on. It holds none of the user's code, so a worker needs only this package."""

    program: Program
    precision: str
    sizes: Mapping[str, int]  # a typical value for every symbolic size
    examples: Mapping[str, HostArray]  # for the inputs that the user gave as arrays
    roots: tuple[str, ...]  # the stages that can be timed apart from each other


class Parcel(NamedTuple):
    """A pickled Problem. It is sent to each worker once."""

    key: str
    content: bytes


class Yardstick(NamedTuple):
    """A schedule that is timed beside a candidate, to cancel the drift in the machine's speed."""

    directives: StageDirectives
    seconds: float | None  # None until it has been timed


@dataclass(frozen=True)
class Job:
    """Check the entrants, then time them in turns."""

    stage: str | None  # one of Problem.roots, or None for the whole op
    entrants: tuple[StageDirectives | bytes, ...]  # to be compiled, or kernel files from earlier outcomes
    seconds: float  # to spend on timing
    to_beat: float = math.inf  # the best time so far: much slower entrants are dropped early
    compile_limit: float | None = None  # seconds; None for schedules that have to be waited for, however slow
    yardstick: Yardstick | None = None
    profiles: bool = False  # whether the steps of its one entrant are timed too


@dataclass(frozen=True)
class Outcome:
    status: Status
    seconds: float = math.inf
    message: str = ""
    compile_seconds: float = 0.0
    beside: float | None = None  # the yardstick's time, if `seconds` could not yet be scaled by it
    kernel: bytes | None = None  # only of those that may yet win
    steps: tuple[tuple[str, float], ...] = ()  # the stage and the seconds of each, if the job asked


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if type(value) is tuple else value is None or type(value) in (bool, int, float, str)
    )


def pack_problem(problem: Problem) -> bytes:
    # Attributes have done their work, and may be anything. Plain ones stay so that the kernel cache knows the op.
    plain = {name: value for name, value in problem.program.attributes.items() if _is_plain(value)}
    program = dataclasses.replace(problem.program, attributes=plain)
    # Operands come before their users, so that pickle never recurses through a long chain of stages.
    parts = [part for array in topological(program.outputs) for part in (*walk(*expressions(array)), array)]
    return pickle.dumps((parts, dataclasses.replace(problem, program=program)))


def unpack_problem(content: bytes) -> Problem:
    problem: Problem = pickle.loads(content)[1]
    return problem
