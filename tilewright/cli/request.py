"""From the words of a command to an op and its arguments."""

from __future__ import annotations

import inspect
import sys
import traceback
import types
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import tilewright as tw
from tilewright.cli.options import is_in_typer
from tilewright.cli.parsing import Tensor, pairs, parse_value, read_tensors
from tilewright.declare import Op, definition_of, program_of
from tilewright.dsl.errors import Error, suggest
from tilewright.dsl.tensors import Program
from tilewright.runtime.files import as_path
from tilewright.tuning.measure import random_array


def _run_file(name: str) -> types.ModuleType:
    """As an import would, so that what it keeps under `if __name__ == "__main__"` does not run."""
    path = as_path(name)
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None
    module = sys.modules[f"tilewright_ops_{path.stem}"] = types.ModuleType(f"tilewright_ops_{path.stem}")
    module.__file__ = str(path)
    sys.path.insert(0, str(path.absolute().parent))
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except Error:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line, cause = (lines[-1], str(error)) if lines else (getattr(error, "lineno", 1), error.args[0])
        raise Error(f"{type(error).__name__}: {cause}", f"{name}:{line}") from None
    return module


def find_op(name: str) -> Op:
    if name.lower().endswith(".onnx"):
        return tw.from_onnx(name)
    file, _, wanted = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    if file:
        ops = {key: value for key, value in vars(_run_file(file)).items() if isinstance(value, Op)}
        if not wanted and len(ops) == 1:
            (wanted,) = ops
        if wanted not in ops:
            cause = f"{file} has no @tw.op named {wanted!r}" if wanted else f"name an op, as in {file}:NAME"
            raise Error(f"{cause}. {suggest(wanted, ops)}")
        return ops[wanted]
    from tilewright import ops as library

    ops = {key: value for key, value in vars(library).items() if isinstance(value, Op)}
    ops.update({f"compat.{key}": getattr(library.compat, key) for key in library.compat.__all__})
    if name.lower() not in ops:
        raise Error(f"there is no library op {name!r}, and your own is FILE.py:NAME. {suggest(name, sorted(ops))}")
    return ops[name.lower()]


@dataclass(frozen=True)
class Request:
    op: Op
    inputs: Mapping[str, Tensor]
    constants: Mapping[str, Tensor]
    attributes: Mapping[str, Any]

    @staticmethod
    def of(op: str, args: list[str] | None, consts: list[str] | None, sets: list[str] | None) -> Request:
        attributes = {name: parse_value(text) for name, text in pairs(sets, "--set").items()}
        return Request(
            find_op(op), read_tensors(pairs(args, "--arg")), read_tensors(pairs(consts, "--const")), attributes
        )

    def _constant(self, name: str, made_up: bool) -> Any:
        described, data = self.constants[name]
        if data is None:
            shape = tuple(size for size in described.shape if isinstance(size, int))
            if not made_up or len(shape) < described.ndim:
                raise Error(f"the constant {name} needs values: give --const {name}=FILE.npy, or make it an --arg")
            data = random_array(shape, described.dtype, seed=1000 + list(self.constants).index(name))
        return tw.const(data, scale=described.scale, zero_point=described.zero_point)

    def _tensor_names(self) -> dict[str, bool]:
        """In the op's order, each with whether it is required."""
        names: dict[str, bool] = {}
        for name, parameter in definition_of(self.op).signature.parameters.items():
            if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
                given = sum(
                    key.startswith(name) and key[len(name) :].isdecimal() for key in {**self.inputs, **self.constants}
                )
                names.update({f"{name}{position}": True for position in range(max(given, 1))})
            elif parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
                names[name] = parameter.default is parameter.empty
        return names

    def program(self, *, made_up_constants: bool) -> Program:
        definition, names = definition_of(self.op), self._tensor_names()
        for name in [*self.inputs, *self.constants]:
            if name not in names:
                is_attribute = name in definition.signature.parameters and f"{name}0" not in names
                remedy = f"It is an attribute: use --set {name}=VALUE" if is_attribute else suggest(name, names)
                raise Error(f"{definition.name} has no tensor {name!r}. {remedy}")
            if name in self.inputs and name in self.constants:
                raise Error(f"{name} is given both as --arg and as --const")
        for name in self.attributes.keys() & names.keys():
            raise Error(f"{name} is a tensor of {definition.name}: give it with --arg or --const")
        tensors = []
        for name, required in names.items():
            if name in self.inputs or name in self.constants:
                tensors.append(
                    self.inputs[name].spec if name in self.inputs else self._constant(name, made_up_constants)
                )
            elif required:
                raise Error(
                    f"{definition.name} needs the tensor {name}: add --arg {name}=SHAPE or --const {name}=FILE.npy"
                )
            else:
                tensors.append(definition.signature.parameters[name].default)
        program = program_of(self.op, *tensors, **self.attributes)
        # The stages of a library op are put at the line that called it, which here would be one of typer's.
        return replace(program, lines={name: at for name, at in program.lines.items() if not is_in_typer(at)})
