"""`tw.to_torch`. PyTorch itself is imported only when this is called."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from tilewright.declare import Op
from tilewright.dsl.errors import Error, user_line
from tilewright.schedules.lookup import ScheduleArgument


def to_torch(
    op: Op,
    /,
    *,
    target: str = "cpu",
    schedule: ScheduleArgument = None,
    precision: str | None = None,
    options: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> Any:
    """Register `op`, with these attributes, as a PyTorch custom op on CPU tensors. `tw.grad` gives its backward pass.

    It returns a tensor, or a tuple if there are several. A kernel is compiled for each new set of shapes and dtypes.
    """
    if importlib.util.find_spec("torch") is None:
        raise Error("tw.to_torch needs PyTorch: pip install 'tilewright[torch]'", user_line())
    from tilewright.interop.torch_op import register

    return register(op, attributes, {"target": target, "precision": precision, "options": options}, schedule)
