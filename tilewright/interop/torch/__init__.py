"""`tw.to_torch`. PyTorch itself is imported only when this is called."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from tilewright.declare import Op
from tilewright.dsl.errors import Error, user_line
from tilewright.runtime.kernel import Kernel
from tilewright.schedules.lookup import ScheduleArgument


def to_torch(
    op: Op | Kernel,
    /,
    *,
    target: str = "cpu",
    schedule: ScheduleArgument = None,
    precision: str | None = None,
    options: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> Any:
    """Register `op`, with these attributes, as a PyTorch custom op. `tw.grad` gives its derivatives.

    It returns a tensor, or a tuple if there are several. A kernel is compiled for each new set of shapes and dtypes:
    for `target` if the tensors are on the CPU, and else for their card. A compiled kernel serves for inference.
    """
    if importlib.util.find_spec("torch") is None:
        raise Error("tw.to_torch needs PyTorch: pip install 'tilewright[torch]'", user_line())
    from tilewright.interop.torch.bridge import KernelBridge, OpBridge
    from tilewright.interop.torch.custom_op import TorchOp

    if not isinstance(op, Kernel):
        return TorchOp(OpBridge(op, attributes, target, {"precision": precision, "options": options}, schedule))
    if attributes or options or target != "cpu" or schedule is not None or precision is not None:
        raise Error(f"{op.name} is compiled already: give attributes and settings to tw.compile", user_line())
    return TorchOp(KernelBridge(op))
