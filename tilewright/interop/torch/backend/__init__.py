"""`torch.compile(model, backend="tilewright")`.

PyTorch first turns the model into graphs of its own operators, forward and backward, that change nothing in place.
The operators that `table` can express become kernels, as many together as possible, and the rest stay as they are.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import aot_module_simplified, make_boxed_func  # type: ignore[import-untyped]
from torch.fx import GraphModule, Node

from tilewright.compiler import as_precision
from tilewright.dsl.errors import Error, suggest
from tilewright.interop.torch.backend.partition import Partition
from tilewright.interop.torch.backend.region import Settings

_OPTIONS = ("precision", "freeze", "explain")
_untraced: Callable[[Any], Callable[..., Any]] = torch.compiler.disable


def _check(options: Mapping[str, Any], mode: str | None) -> None:
    if mode is not None:
        raise Error(f"mode={mode!r} is for Inductor; the tilewright backend takes options: {', '.join(_OPTIONS)}")
    for name, value in options.items():
        if name not in _OPTIONS:
            raise Error(f"the tilewright backend has no option {name!r}. {suggest(name, _OPTIONS)}")
        if name != "precision" and not isinstance(value, bool):
            raise Error(f"the option {name} is True or False, not {value!r}")
    as_precision(options.get("precision"))


def _is_tracked_buffer(node: Node, value: Any) -> bool:
    """A buffer shows only in the name of its input. Changes to one that was made in inference mode go uncounted."""
    return "_buffers_" in node.name and torch.is_tensor(value) and not value.is_inference()


def _weights(module: GraphModule, inputs: Sequence[Any]) -> frozenset[int]:
    """The addresses of the parameters and buffers among the inputs."""
    named = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    found = [x for node, x in named if isinstance(x, torch.nn.Parameter) or _is_tracked_buffer(node, x)]
    plain = (torch.Tensor, torch.nn.Parameter)
    return frozenset(x.data_ptr() for x in found if type(x) in plain and x.layout == torch.strided)


def _explain(kind: str, partition: Partition) -> None:
    left = Counter(f"{node.target}: {reason}" for node, reason in partition.left.items())
    lines = [f"tilewright: {kind} graph: {partition.kernels} kernel(s); {left.total()} node(s) left to PyTorch"]
    print("\n".join(lines + [f"  {count} x {line}" for line, count in left.most_common()]), file=sys.stderr)


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """The entry point that PyTorch calls, with each graph that it has captured."""
    options = options or {}
    _check(options, mode)
    weights = _weights(module, inputs) if options.get("freeze") else frozenset()

    def compiler(kind: str, frozen: frozenset[int]) -> Callable[..., Any]:
        def compile_one(graph: GraphModule, _: Sequence[Any]) -> Any:
            partition = Partition(graph, Settings(options.get("precision"), frozen))
            if options.get("explain"):
                _explain(kind, partition)
            return make_boxed_func(_untraced(partition.module.forward))

        return _untraced(compile_one)

    compiled = aot_module_simplified(
        module,
        inputs,
        fw_compiler=compiler("forward", frozenset()),
        bw_compiler=compiler("backward", frozenset()),
        inference_compiler=compiler("inference", weights),
    )
    return _untraced(compiled)
