"""Calling an op directly with arrays: compiled on first use, or evaluated by NumPy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import kept
from tilewright.compiler import as_precision, check_options, compile_found
from tilewright.dsl.errors import Error, user_line
from tilewright.dsl.fingerprint import contents
from tilewright.dsl.handles import Tensor
from tilewright.dsl.spec import Spec, spec
from tilewright.dsl.tensors import Constant, Input, Program, topological
from tilewright.dsl.trace import Definition, trace
from tilewright.repeats import Files, Likeness, Repeat, Unlike, repeat_of
from tilewright.runtime.arguments import as_host_array, cuda_card, is_cuda_array, is_device_array
from tilewright.runtime.files import as_path
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup
from tilewright.watch import Watch, watch

_MOST_REPEATS = 256  # of one op
_MOST_MEMORIES = 8  # one op has a memory for each set of functions among its attributes


class _Memory(NamedTuple):
    """The calls that have been traced since anything that the op can reach last changed."""

    watch: Watch
    repeats: dict[Hashable, Repeat]


class Caller:
    """Runs the direct calls of one op. Only a call that can be shown to repeat an earlier one goes untraced."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._memories: dict[tuple[Any, ...], _Memory] = {}

    def call(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        out, sizes = keywords.pop("out", None), keywords.pop("sizes", None)
        try:
            like = Likeness(args, keywords)
        except Unlike:
            like = None
        memory = like and self._memory(like.functions)
        if like and memory:
            repeat = memory.repeats.get(like.key)
            if repeat and repeat.fits(like.values) and (kernel := repeat.kept.use()):
                return kernel(*[like.values[place] for place in repeat.places], out=out, sizes=sizes)

        given = dict(keywords)
        schedule, named = given.pop("schedule", None), given.pop("target", None)
        precision = as_precision(given.pop("precision", None))
        check_options(given.pop("options", None))
        program, inputs = _traced(self._definition, args, given)
        target = resolve_target(named or _target_holding(inputs))
        own_file = [as_path(schedule)] if isinstance(schedule, str | os.PathLike) else []
        files = Files([*own_file, lookup.tuned_path(program.name, target)])  # first, so that no edit goes unseen
        found = lookup.find(program, target, precision, schedule)
        key = contents(program), target, precision, tuple(found.directives.items())
        held = kept.find(key)
        kernel = held.use() if held else None
        if not (held and kernel):
            kernel = compile_found(program, target, found, precision)
            held = kept.keep(key, kernel, program)
        if like and memory and memory.watch.sees_no_change():  # tracing itself may have changed something
            if len(memory.repeats) >= _MOST_REPEATS:
                memory.repeats.clear()
            with contextlib.suppress(Unlike):
                memory.repeats[like.key] = repeat_of(like, held, files, inputs, program.attributes.values())
        return kernel(*inputs, out=out, sizes=sizes)

    def _memory(self, functions: tuple[Any, ...]) -> _Memory | None:
        memory = self._memories.get(functions)
        if memory and memory.watch.sees_no_change():
            return memory
        self._memories.pop(functions, None)
        fresh = watch([self._definition, *functions])
        if fresh is None:
            return None
        if len(self._memories) >= _MOST_MEMORIES:
            self._memories.clear()
        memory = self._memories[functions] = _Memory(fresh, {})
        return memory


def _traced(definition: Definition, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Program, list[Any]]:
    """The op as it is now, closures included, and what was given for its inputs."""
    tensors, attributes = definition.bind(args, keywords)
    program = trace(definition, [_as_tensor(definition, *item) for item in tensors.items()], attributes)
    return program, [tensors[array.name] for array in program.inputs]


def _as_tensor(definition: Definition, name: str, given: Any) -> Any:
    if isinstance(given, Spec):
        raise Error(f"{definition.name}: {name} is a tw.spec, with no data: pass it to tw.compile", user_line())
    if given is None or type(given) in (bool, int, float) or isinstance(given, Tensor) or is_device_array(given):
        return given
    if is_cuda_array(given):  # which need have nothing but its protocol
        from tilewright.runtime.cuda.libraries import current_stream, view_of

        view = view_of(given, name, current_stream(given))
        return spec(view.shape, view.dtype)
    return as_host_array(given, name)


def _target_holding(arrays: Sequence[Any]) -> str:
    for array in filter(is_cuda_array, arrays):
        return f"cuda:{cuda_card(array)}"
    return "opencl" if any(map(is_device_array, arrays)) else "cpu"


def _on_host(array: Any, name: str) -> Any:
    if is_cuda_array(array):
        from tilewright.runtime.cuda.runner import fetch

        return fetch(array)
    return array.get() if is_device_array(array) else as_host_array(array, name)


def _evaluated(program: Program, inputs: Sequence[Any], sizes: Any) -> tuple[Any, ...]:
    from tilewright.dsl.reference import evaluate

    named = zip(program.inputs, inputs, strict=True)
    return evaluate(program, [_on_host(x, array.name) for array, x in named], sizes or {})


def call_reference(definition: Definition, args: Sequence[Any], keywords: Mapping[str, Any], sizes: Any) -> Any:
    program, inputs = _traced(definition, args, keywords)
    results = _evaluated(program, inputs, sizes)
    return results if program.returns_tuple else results[0]


def call_stages(definition: Definition, args: Sequence[Any], keywords: Mapping[str, Any], sizes: Any) -> dict[str, Any]:
    program, inputs = _traced(definition, args, keywords)
    stages = tuple(array for array in topological(program.outputs) if not isinstance(array, Input | Constant))
    values = _evaluated(replace(program, outputs=stages), inputs, sizes)
    return {stage.name: value for stage, value in zip(stages, values, strict=True)}
