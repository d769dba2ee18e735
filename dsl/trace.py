"""Run an op's Python function on descriptions of its tensors, to get its `Program`."""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from tilewright.dsl.check_reads import check_reads
from tilewright.dsl.conditions import all_of, comparisons
from tilewright.dsl.dlpack import from_dlpack
from tilewright.dsl.dtypes import FLOAT32, FLOAT64, DType, is_float
from tilewright.dsl.errors import Error, is_users_file, suggest, user_line
from tilewright.dsl.expr import Array, Reduce, walk
from tilewright.dsl.facts import Facts
from tilewright.dsl.handles import Tensor, array_of, compute_stage, const, copy_of, spec_of
from tilewright.dsl.index import Cond, Index, Var
from tilewright.dsl.names import Names
from tilewright.dsl.recording import Recording, record, recording
from tilewright.dsl.scalars import Scalar
from tilewright.dsl.spec import Spec, extents, quantisation_of, size_names, spec
from tilewright.dsl.tensors import (
    Constant,
    Input,
    Previous,
    Program,
    Provenance,
    Requirement,
    Scattered,
    expressions,
    topological,
)

RESERVED_NAMES = ("target", "schedule", "precision", "budget", "out", "sizes", "options")
_READ_TOO_SOON = (
    "is read before it is defined. A stage cannot read itself or a later one: "
    "write a recurrence with tw.scan, whose step gets the previous one's values"
)


class Definition:
    """A function whose positional parameters are tensors and whose keyword-only ones are attributes."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        if not callable(function):
            raise Error(f"tw.op decorates a function, not {function!r}", user_line())
        self.function = function
        self.name: str = name or getattr(function, "__name__", "op")
        self.signature = inspect.signature(function)
        for taken in set(RESERVED_NAMES).intersection(self.signature.parameters):
            raise Error(f"{self.name} cannot have a parameter named {taken!r}, which tw uses: rename it", user_line())

    @property
    def author(self) -> Literal["user", "library", "both"]:
        if type(self) is not Definition:  # the other kinds derive an op from something that the user gave
            return "both"
        return "library" if str(getattr(self.function, "__module__", "")).startswith("tilewright.") else "user"

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The tensors by name, in order and None where left out; and every attribute, with defaults filled in."""
        parameters = self.signature.parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for key in keywords.keys() - parameters.keys():
                raise Error(f"{self.name} has no parameter {key!r}. {suggest(key, parameters)}", user_line())
        try:
            bound = self.signature.bind(*args, **keywords)
        except TypeError as error:
            raise Error(f"{self.name}({', '.join(parameters)}): {error}", user_line()) from None
        bound.apply_defaults()
        tensors: dict[str, Any] = {}
        for key, value in bound.arguments.items():
            if parameters[key].kind is inspect.Parameter.VAR_POSITIONAL:
                names = Names(tensors)
                tensors.update({names.fresh(f"{key}{position}"): each for position, each in enumerate(value)})
            elif parameters[key].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
                tensors[key] = value
        return tensors, dict(bound.kwargs)

    def apply(self, tensors: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
        """Declare the op's stages in the current recording."""
        return self.function(*tensors.values(), **attributes)

    def nested(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Use the op inside another."""
        tensors, attributes = self.bind(args, keywords)
        given = {key: const(x) if isinstance(x, np.ndarray) else x for key, x in tensors.items()}
        recording().calls_library |= self.author != "user"
        with recording().inside(self.name):
            result = self.apply(given, attributes)
            _name_results(result if isinstance(result, tuple | list) else (result,), recording())
        return result


def result_tensors(result: Any) -> list[Tensor]:
    """What an op's function returned, with each single value made a tensor without axes."""
    listed = result if isinstance(result, tuple | list) else (result,)
    for each in listed:
        if not isinstance(each, Tensor | Scalar):
            raise Error(f"an op returns a tensor or a tuple of them, not {type(each).__name__}")
    if not listed:
        raise Error("an op returns at least one tensor")
    return [compute_stage((), each) if isinstance(each, Scalar) else each for each in listed]


def _name_results(results: Sequence[Any], state: Recording) -> None:
    """Call the stages that the current op made and returns `out`, or `out0`, `out1`..., unless it named them."""
    for position, tensor in enumerate(results):
        stage = array_of(tensor) if isinstance(tensor, Tensor) else None
        if stage is None or stage not in state.stage_scopes:
            continue
        scope = state.stage_scopes[stage]
        if scope.startswith(state.scope) and not (scope == state.scope and stage in state.named):
            stage.name, state.stage_scopes[stage] = f"out{position}" if len(results) > 1 else "out", state.scope
            state.named.discard(stage)


def _argument(name: str, given: Any) -> Any:
    """What the op's function receives for a tensor argument. A Python number stays a literal."""
    if given is None or type(given) in (bool, int, float):
        return given
    if isinstance(given, Tensor):
        array = array_of(given)
        if not isinstance(array, Constant):
            raise Error(f"{name} is a tensor from inside another op")
        return Tensor(Constant(name, array.shape, array.dtype, array.data), quantisation_of(given))
    if not isinstance(given, Spec):
        if not hasattr(given, "shape") and hasattr(given, "__dlpack__"):
            given = from_dlpack(given)
        if not (hasattr(given, "shape") and hasattr(given, "dtype")):
            raise Error(f"{name} must be an array, a tw.spec or a tw.const, not {type(given).__name__}")
        given = spec(tuple(given.shape), given.dtype)
    return Tensor(Input(name, extents(given), given.dtype), quantisation_of(given))


def trace(definition: Definition, args: Sequence[Any], keywords: Mapping[str, Any]) -> Program:
    """Every failure, Python's own included, is an `Error` at the user's innermost line."""
    tensors, attributes = definition.bind(args, keywords)
    try:
        return _trace(definition, tensors, attributes, FLOAT32)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
        line = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else user_line()
        if isinstance(error, Error):
            raise Error(f"{definition.name}: {error.message}", error.where or line) from None
        if isinstance(error, NameError) and "free variable" in str(error):
            raise Error(f"{definition.name}: {error.name} {_READ_TOO_SOON}", line) from None
        shapes = ", ".join(f"{k} is {tuple(x.shape)}" for k, x in tensors.items() if hasattr(x, "shape"))
        raise Error(f"{definition.name} raised {type(error).__name__}: {error} ({shapes})", line) from error


def _trace(definition: Definition, tensors: dict[str, Any], attributes: dict[str, Any], weak_float: DType) -> Program:
    given = {name: _argument(name, value) for name, value in tensors.items()}
    inputs = [x for x in given.values() if isinstance(x, Tensor) and isinstance(array_of(x), Input)]
    only_float64 = {x.dtype for x in inputs if is_float(x.dtype)} == {FLOAT64}
    with record(FLOAT64 if only_float64 else weak_float) as state:
        result = definition.apply(given, attributes)
        if not state.wants_float64 or state.weak_float == FLOAT64:
            program = _finish(definition.name, given, result, attributes, state)
            return replace(program, provenance=_provenance(definition, tensors, attributes, state))
    return _trace(definition, tensors, attributes, FLOAT64)


def _provenance(
    definition: Definition, tensors: Mapping[str, Any], attributes: Mapping[str, Any], state: Recording
) -> Provenance:
    defaults = {name: parameter.default for name, parameter in definition.signature.parameters.items()}
    defaulted = frozenset(name for name, value in attributes.items() if name in defaults and value is defaults[name])
    author = "both" if definition.author == "user" and state.calls_library else definition.author
    return Provenance(author, frozenset(tensors), defaulted)


def _finish(name: str, given: dict[str, Any], result: Any, attributes: dict[str, Any], state: Recording) -> Program:
    returns_tuple = isinstance(result, tuple | list)
    results: list[Tensor] = []
    for tensor in result_tensors(result):
        is_own_stage = array_of(tensor) in state.stage_scopes and array_of(tensor) not in map(array_of, results)
        results.append(tensor if is_own_stage else copy_of(tensor))
    _name_results(results, state)
    outputs = tuple(map(array_of, results))
    arguments = [x for x in given.values() if isinstance(x, Tensor)]
    passed = [x for x in arguments if isinstance(array_of(x), Input)]
    arrays = topological(outputs)
    _settle_names([*map(array_of, arguments), *outputs, *arrays], state)
    facts = Facts().assume(all_of(requirement.cond for requirement in state.requirements))
    for array in arrays:
        if isinstance(array, Input) and array not in map(array_of, passed):
            raise Error(f"{array.name} belongs to another op: pass it as an argument")
        if isinstance(array, Previous):
            raise Error("`prev` is read one element at a time, inside the step of its own scan: write tw.sum for `@`")
        check_reads(array, facts)
    requirements = tuple({r.cond: r for r in reversed(state.requirements) if not Facts().proves(r.cond)}.values())[::-1]
    inputs = tuple(array for array in map(array_of, passed) if isinstance(array, Input))
    sizes = _sizes([*inputs, *outputs, *arrays], requirements)
    specs = tuple(map(spec_of, passed)), tuple(map(spec_of, results))
    lines = {array.name: line for array in arrays if (line := state.stage_lines.get(array))}
    return Program(name, inputs, outputs, *specs, returns_tuple, sizes, requirements, attributes, lines=lines)


def _settle_names(arrays: list[Array], state: Recording) -> None:
    names = Names()
    unnamed: Counter[str] = Counter()
    for array in dict.fromkeys(arrays):
        scope = state.stage_scopes.get(array, "")
        if not array.name:
            unnamed[scope] += 1
        array.name = names.fresh(scope + (array.name or f"stage{unnamed[scope]}"))


def _sizes(arrays: list[Array], requirements: Sequence[Requirement]) -> tuple[Var, ...]:
    used: list[Index] = [extent for array in arrays for extent in array.shape]
    for array in dict.fromkeys(arrays):
        used += [axis.extent for axis in array.over] if isinstance(array, Scattered) else []
        for node in walk(*expressions(array)):
            used += [node] if isinstance(node, Index) else []
            used += [axis.extent for axis in node.axes] if isinstance(node, Reduce) else []
            used += [part.index for part in comparisons(node)] if isinstance(node, Cond) else []
    used += [part.index for requirement in requirements for part in comparisons(requirement.cond)]
    return tuple(var for var in size_names([tuple(used)]) if var.is_size)
