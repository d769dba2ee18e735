"""Questions about an op that need only descriptions of its tensors, and compile nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.declare import Op, program_of
from tilewright.dsl.errors import Error
from tilewright.dsl.spec import Spec, extents, quantisation_of, spec


@dataclass(frozen=True)
class Verdict:
    """True if the arguments are acceptable; otherwise false, and `reason` says why."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason


def infer(op: Op, /, *tensors: Any, **attributes: Any) -> Any:
    """The spec of the op's result, or a tuple of them."""
    program = program_of(op, *tensors, **attributes)
    return program.output_specs if program.returns_tuple else program.output_specs[0]


def validate(op: Op, /, *tensors: Any, out: Any = None, **attributes: Any) -> Verdict:
    """Whether the op accepts these tensors and attributes, and would give a result described by `out`."""
    try:
        results = program_of(op, *tensors, **attributes).output_specs
        if out is None:
            return Verdict()
        proposed = out if isinstance(out, tuple | list) else (out,)
        if len(proposed) != len(results):
            return Verdict(f"the op has {len(results)} results, but out has {len(proposed)}")
        for given, result in zip(proposed, results, strict=True):
            if not (hasattr(given, "shape") and hasattr(given, "dtype")):
                return Verdict(f"out must be a tw.spec or an array, not {type(given).__name__}")
            described = given if isinstance(given, Spec) else spec(tuple(given.shape), given.dtype)
            if described.dtype != result.dtype:
                return Verdict(f"out has dtype {described.dtype}, but the result has {result.dtype}")
            if extents(described) != extents(result):
                return Verdict(f"out has shape {described.shape}, but the result has {result.shape}")
            if isinstance(given, Spec) and quantisation_of(given) != quantisation_of(result):
                return Verdict(f"out is {given}, but the scale and zero point of the result are those of {result}")
    except Error as error:
        return Verdict(error.message)
    return Verdict()
