"""`tw.grad`: the gradient of an op, as another op."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.declare import Op, definition_of
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.errors import Error, suggest, user_line
from tilewright.dsl.grad import pull_back
from tilewright.dsl.handles import Tensor, array_of, copy_of, spec_of
from tilewright.dsl.language import require
from tilewright.dsl.recording import recording
from tilewright.dsl.tensors import Constant
from tilewright.dsl.trace import Definition, result_tensors, trace

_Parameter = inspect.Parameter


class _Gradient(Definition):
    """Takes the tensors of `forward`, then a gradient per float result: `dy`, or `dy0`, `dy1` and so on."""

    def __init__(self, forward: Definition, wrt: tuple[str, ...] | None) -> None:
        super().__init__(forward.function, f"{forward.name}_grad")
        self._forward, self._wrt = forward, wrt
        parameters = list(forward.signature.parameters.values())
        self._prefix = "dy"
        while any(self._is_gradient(parameter.name) for parameter in parameters):
            self._prefix = "d" + self._prefix
        tensors = [parameter for parameter in parameters if parameter.kind < _Parameter.KEYWORD_ONLY]
        self._variadic = any(parameter.kind is _Parameter.VAR_POSITIONAL for parameter in tensors)
        self._tensor_names = [parameter.name for parameter in tensors]
        own = [] if self._variadic else [_Parameter(self._prefix, _Parameter.POSITIONAL_OR_KEYWORD, default=None)]
        self.signature = inspect.Signature([*tensors, *own, *parameters[len(tensors) :]])
        self._counts: dict[str, int] = {}

    def _is_gradient(self, name: str) -> bool:
        return re.fullmatch(rf"{self._prefix}\d*", name) is not None

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        named = sorted(filter(self._is_gradient, keywords), key=lambda name: (len(name), name))
        rest = {key: value for key, value in keywords.items() if key not in named}
        cut = len(args) if named else len(args) - self._count_gradients(args, rest)
        gradients = [*args[cut:], *[keywords[name] for name in named]]
        tensors, attributes = self._forward.bind(args[:cut], rest)
        for position, gradient in enumerate(gradients):
            tensors[self._prefix + (str(position) if len(gradients) > 1 else "")] = gradient
        return tensors, attributes

    def _count_gradients(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> int:
        """With optional tensors left out, only the op itself can tell where its own arguments end."""
        key = repr([[getattr(arg, "dtype", arg) for arg in args], keywords])
        if key in self._counts:
            return self._counts[key]
        described = [spec_of(a) if isinstance(a, Tensor) and not isinstance(array_of(a), Constant) else a for a in args]
        refusals, results = [], None
        for count in range(1, len(args) + 1):
            try:
                self._forward.bind(args[:-count], keywords)
            except Error:
                continue
            try:
                program = trace(self._forward, described[:-count], keywords)
            except Error as error:
                refusals.append(error)
                continue
            results = sum(is_float(output.dtype) for output in program.outputs)
            if results == count:
                return self._counts.setdefault(key, count)
        if refusals and results is None:
            raise refusals[0]
        self._forward.bind(args[: len(self._tensor_names)], keywords)
        raise Error(self._usage(results), user_line())

    def _usage(self, results: int | None) -> str:
        if results == 0:
            return f"{self._forward.name} has no float result, so it has no gradient"
        wanted = "one gradient per float result" if results is None else f"{results} gradient(s), one per float result"
        return f"{self.name} takes the tensors of {self._forward.name} ({', '.join(self._tensor_names)}), then {wanted}"

    def _sources(self, tensors: Mapping[str, Any]) -> list[str]:
        floats = [name for name, x in tensors.items() if isinstance(x, Tensor) and is_float(x.dtype)]
        for name in self._wrt or ():
            if name not in tensors:
                raise Error(f"wrt names {name!r}, which is not a tensor of the op. {suggest(name, tensors)}")
            if name not in floats:
                raise Error(f"wrt names {name!r}, which has a gradient only if it is given as a tensor of floats")
        if not floats:
            raise Error("none of the tensors holds floats, so there is no gradient")
        return floats if self._wrt is None else list(self._wrt)

    def apply(self, tensors: Mapping[str, Any], attributes: Mapping[str, Any]) -> tuple[Tensor, ...]:
        given = {name: x for name, x in tensors.items() if not self._is_gradient(name)}
        gradients = {name: x for name, x in tensors.items() if self._is_gradient(name)}
        sources = self._sources(given)
        if recording().scope:
            # Inside another op, a tensor may also arrive as another argument, through one, or through a closure.
            given.update({name: copy_of(given[name]) for name in sources})
        outputs = [y for y in result_tensors(self._forward.apply(given, attributes)) if is_float(y.dtype)]
        if len(outputs) != len(gradients):
            raise Error(self._usage(len(outputs)))
        for y, (name, dy) in zip(outputs, gradients.items(), strict=True):
            if not isinstance(dy, Tensor) or not is_float(dy.dtype):
                raise Error(f"{name} must be a tensor of floats with the shape of the result, {y.shape}")
            message = f"{name} has shape {dy.shape}, but the result of {self._forward.name} has {y.shape}"
            require(dy.ndim == y.ndim, message)
            for own, wanted in zip(dy.shape, y.shape, strict=True):
                require(own == wanted, message)
        groups = outputs, gradients.values(), [given[name] for name in sources]
        return tuple(map(Tensor, pull_back(*[list(map(array_of, group)) for group in groups])))


class _GradientOp(Op):
    def __init__(self, forward: Op, definition: _Gradient) -> None:
        super().__init__(definition)
        self.__doc__ = f"The gradient of {forward.__name__}."
        self._forward, self._wrt = forward, definition._wrt

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return functools.partial(grad, wrt=self._wrt), (self._forward,)


def grad(op: Op, *, wrt: str | Sequence[str] | None = None) -> Op:
    """The op that gives the gradients of the tensors named in `wrt`, by default every float tensor given.

    It takes the tensors and attributes of `op` and, after those tensors, the gradient of each float result. It always
    returns a tuple.
    """
    forward = definition_of(op)
    if wrt is not None and not (isinstance(wrt, Sequence) and wrt and all(isinstance(name, str) for name in wrt)):
        raise Error(f"wrt is the name of a tensor of {forward.name}, or several, not {wrt!r}", user_line())
    definition = _Gradient(forward, (wrt,) if isinstance(wrt, str) else None if wrt is None else tuple(wrt))
    for name in definition._wrt or ():
        if name not in definition._tensor_names and name.rstrip("0123456789") not in definition._tensor_names:
            hint = suggest(name, definition._tensor_names)
            raise Error(f"wrt names {name!r}, which is not a tensor of {forward.name}. {hint}", user_line())
    return _GradientOp(op, definition)
