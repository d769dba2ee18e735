"""`tw.op`: a definition that compiles itself when called."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from tilewright.dsl.cached import cached_property
from tilewright.dsl.errors import Error, user_line
from tilewright.dsl.recording import is_recording
from tilewright.dsl.tensors import Program
from tilewright.dsl.trace import Definition, trace

if TYPE_CHECKING:
    from tilewright.calling import Caller


class Op:
    """An operator. Call it with arrays to run it, or with tensors inside another op to compose the two."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function)
        self.__name__ = definition.name
        self._definition = definition
        self._caller: Caller | None = None

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if is_recording():
            return self._definition.nested(args, keywords)
        if self._caller is None:
            from tilewright.calling import Caller

            self._caller = Caller(self._definition)
        return self._caller.call(args, keywords)

    def reference(self, /, *args: Any, sizes: Any = None, **keywords: Any) -> Any:
        """The result as NumPy evaluates the definition, with no compiler involved."""
        from tilewright.calling import call_reference

        return call_reference(self._definition, args, keywords, sizes)

    def stages(self, /, *args: Any, sizes: Any = None, **keywords: Any) -> dict[str, Any]:
        """The same for every stage that the result needs: arrays by name, producers first."""
        from tilewright.calling import call_stages

        return call_stages(self._definition, args, keywords, sizes)

    def __copy__(self) -> Self:
        """As with a function, a copy is the op itself."""
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """An op travels as its function does: by name with `pickle`, and by value if cloudpickle sees the need."""
        function, module = self._definition.function, self.__module__
        name = _global_name(self) if isinstance(function, types.FunctionType) else None
        if name and protocol < 4:  # torch.save's; it would reach the function through the op, for ever
            return _look_up, (module, name)
        if name and _look_up(module, function.__qualname__) is not function:
            function.__qualname__ = f"{name}.__wrapped__"  # the op has taken its place in the module
        return _unpickled_op, (function, name)

    @cached_property
    def _definition(self) -> Definition:
        """Of an unpickled op. If its function refers back to it, that is not yet whole when the op is made."""
        return Definition(vars(self)["__wrapped__"])

    def __repr__(self) -> str:
        return f"<tilewright op {self.__name__}({', '.join(self._definition.signature.parameters)})>"


def _look_up(module: str, dotted_name: str) -> Any:
    found = sys.modules.get(module)
    for name in dotted_name.split("."):
        found = getattr(found, name, None)
    return found


def _global_name(wanted: Op) -> str | None:
    """What the op is called in the module of its function, if it can be found there."""
    module = wanted.__module__
    names = [getattr(wanted, "__qualname__", ""), *getattr(sys.modules.get(module), "__dict__", ())]
    return next((name for name in names if _look_up(module, name) is wanted), None)


def _unpickled_op(function: Callable[..., Any], name: str | None) -> Op:
    found = _look_up(function.__module__, name) if name else None
    if not (isinstance(found, Op) and found._definition.function is function):
        found = object.__new__(Op)
        found.__name__ = "op"
        functools.update_wrapper(found, function)
        found._caller = None
    return found


def op(function: Callable[..., Any]) -> Op:
    """Declare an op. Positional parameters are tensors; keyword-only ones are attributes, fixed when compiling."""
    return Op(Definition(function))


def definition_of(given: Any) -> Definition:
    if not isinstance(given, Op):
        raise Error(f"expected an op, but got {given!r}: decorate the function with @tw.op", user_line())
    return given._definition


def program_of(given: Any, /, *args: Any, **keywords: Any) -> Program:
    return trace(definition_of(given), args, keywords)
