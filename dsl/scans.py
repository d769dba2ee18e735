"""`tw.scan`: a tensor whose elements follow from those one step earlier."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import Any

from tilewright.dsl.dtypes import DType, as_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import const
from tilewright.dsl.handles import Tensor, axis_values
from tilewright.dsl.language import Formula, as_tuple, axes_of, holding, stage_name, start_at
from tilewright.dsl.recording import recording
from tilewright.dsl.scalars import Scalar, common_dtype, convert, is_weak_float
from tilewright.dsl.spec import as_extents
from tilewright.dsl.tensors import Previous, Recurrence, Scanned, State
from tilewright.dsl.weak_floats import weak_float


def scan(
    shape: Any,
    step: Formula,
    *,
    axis: int = -1,
    init: Any = 0,
    reverse: bool = False,
    dtype: Any = None,
    name: str | None = None,
) -> Any:
    """The tensor whose element at each position is `step(prev, *position)`, computed in order along `axis`.

    `prev` is the result one step earlier: a tensor without that axis. Before the first step it is `init`, a number or
    a tensor that broadcasts to it. If `init` is a tuple, so are `prev`, the value of `step` and the result.
    """
    extents = as_extents(shape)
    along = _along(axis, len(extents))
    if not callable(step):
        raise Error(f"expected a function such as `lambda prev, i: ...`, but got {step!r}")
    try:
        inspect.signature(step).bind(None, *extents)
    except TypeError:
        wanted = f"`prev` and {len(extents)} axes"
        raise Error(f"the step of this scan takes {wanted}, but the function takes {inspect.signature(step)}") from None
    axes = axes_of(functools.partial(step, None), extents, "i")
    others = axes[:along] + axes[along + 1 :]
    is_tuple = isinstance(init, tuple | list)
    starts = [start_at(each, others, "scan") for each in (init if is_tuple else [init])]
    asked = list(dtype) if isinstance(dtype, tuple | list) else [dtype] * len(starts)
    if not starts or len(asked) != len(starts):
        raise Error(f"a scan has one or more states, each with one dtype: got {len(starts)} and {len(asked)}")
    # A state without a dtype of its own starts out weak, and is traced again until it holds what its step gives.
    kinds = [start if each is None else _of_dtype(as_dtype(each)) for start, each in zip(starts, asked, strict=True)]
    while True:
        previous = [Previous("prev", tuple(dict(others).values()), _traced_dtype(kind)) for kind in kinds]
        tensors = [
            Tensor(array, weak=array if kind.weak else None) for array, kind in zip(previous, kinds, strict=True)
        ]
        values = as_tuple(step(tuple(tensors) if is_tuple else tensors[0], *axis_values(axes)), init, "`step`")
        settled = _settled(kinds, values, starts, asked)
        if [(kind.dtype, kind.weak) for kind in settled] == [(kind.dtype, kind.weak) for kind in kinds]:
            break
        kinds = settled
    triples = zip(previous, starts, values, strict=True)
    states = tuple(State(x, convert(start, x.dtype), convert(value, x.dtype)) for x, start, value in triples)
    results = declare_scan(Recurrence(axes, along, bool(reverse), states), stage_name(name))
    return tuple(map(Tensor, results)) if is_tuple else Tensor(results[0])


def declare_scan(recurrence: Recurrence, name: str = "") -> list[Scanned]:
    shape = tuple(extent for _, extent in recurrence.axes)
    results = [Scanned(name, shape, x.previous.dtype, recurrence, at) for at, x in enumerate(recurrence.states)]
    for result in results:
        recording().add_stage(result)
    return results


def _along(axis: Any, rank: int) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -rank <= operator.index(axis) < rank:
        raise Error(f"a scan runs along one of its {rank} axes, so `axis` cannot be {axis!r}")
    return operator.index(axis) % rank


def _of_dtype(dtype: DType) -> Scalar:
    return Scalar(const(0, dtype))


def _traced_dtype(kind: Scalar) -> DType:
    return weak_float() if is_weak_float(kind) else kind.dtype


def _settled(kinds: list[Scalar], values: list[Scalar], starts: list[Scalar], asked: list[Any]) -> list[Scalar]:
    """The next guess at each state's dtype. Weak ones wait while another state may still give them one."""
    settled = list(kinds)
    for at, (kind, value, start) in enumerate(zip(kinds, values, starts, strict=True)):
        if asked[at] is None and not (kind.weak and value.weak):
            settled[at] = _of_dtype(holding(value, start) if kind.weak else common_dtype(kind, value))
    if [kind.weak for kind in settled] != [kind.weak for kind in kinds]:
        return settled
    pairs = zip(settled, values, strict=True)
    return [_of_dtype(common_dtype(kind, value)) if kind.weak else kind for kind, value in pairs]
