"""If."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tilewright as tw
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.known import Evaluator, NotKnown
from tilewright.interop.onnx.table import translates
from tilewright.ops._attributes import proved

Branch = Callable[[], Sequence[Tensor]]


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.ndim, a.dtype) == (b.ndim, b.dtype) and all(proved(m == n) for m, n in zip(a.shape, b.shape, strict=True))


@translates("If", results=None)
def _if(condition: Tensor, *, then_branch: Branch, else_branch: Branch, evaluator: Evaluator) -> Any:
    """Only the branch that constants and sizes select is traced. If they do not, both are computed."""
    try:
        (holds,) = evaluator.elements(condition, "the condition")
    except NotKnown as unknown:
        pairs = list(zip(then_branch(), else_branch(), strict=True))
        if not all(_alike(a, b) for a, b in pairs):
            raise Error(f"its branches give different shapes, so {unknown.message}") from None
        chosen = tw.compute((), lambda: condition[(0,) * condition.ndim])
        return [tw.where(chosen, a, b) for a, b in pairs]
    return then_branch() if holds else else_branch()
