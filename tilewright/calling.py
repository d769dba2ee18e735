"""Calling an op directly with arrays: compiled on first use, or evaluated by NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.declare import Op, definition_of
from tilewright.dsl.spec import Spec
from tilewright.dsl.trace import trace


def call_reference(op: Op, args: Sequence[Any], keywords: Mapping[str, Any], sizes: Any) -> Any:
    from tilewright.dsl.reference import evaluate

    definition = definition_of(op)
    tensors, _ = definition.bind(args, keywords)
    program = trace(definition, args, keywords)
    assert not any(isinstance(tensor, Spec) for tensor in tensors.values())
    results = evaluate(program, [tensors[array.name] for array in program.inputs], sizes or {})
    return results if program.returns_tuple else results[0]
