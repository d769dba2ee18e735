"""`tw.op`: a definition that compiles itself when called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilewright.dsl.errors import Error, user_line
from tilewright.dsl.recording import is_recording
from tilewright.dsl.tensors import Program
from tilewright.dsl.trace import Definition, trace


class Op:
    """An operator. Call it with arrays to run it, or with tensors inside another op to compose the two."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function)
        self.__name__ = definition.name
        self._definition = definition

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if is_recording():
            return self._definition.nested(args, keywords)
        from tilewright.calling import call

        return call(self, args, keywords)

    def reference(self, /, *args: Any, sizes: Any = None, **keywords: Any) -> Any:
        """The result as NumPy evaluates the definition, with no compiler involved."""
        from tilewright.calling import call_reference

        return call_reference(self, args, keywords, sizes)

    def __repr__(self) -> str:
        return f"<tilewright op {self.__name__}({', '.join(self._definition.signature.parameters)})>"


def op(function: Callable[..., Any]) -> Op:
    """Declare an op. Positional parameters are tensors; keyword-only ones are attributes, fixed when compiling."""
    return Op(Definition(function))


def definition_of(given: Any) -> Definition:
    if not isinstance(given, Op):
        raise Error(f"expected an op, but got {given!r}: decorate the function with @tw.op", user_line())
    return given._definition


def program_of(given: Any, /, *args: Any, **keywords: Any) -> Program:
    return trace(definition_of(given), args, keywords)
