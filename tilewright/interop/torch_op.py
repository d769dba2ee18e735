"""An op as PyTorch sees it: a kernel, the shapes and strides of its results, and a backward pass."""

from __future__ import annotations

import inspect
import math
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import CustomOpDef

import tilewright as tw
from tilewright import ops
from tilewright.declare import Op, definition_of, program_of
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor, array_of, compute_stage
from tilewright.dsl.index import Choice, Div, Index, Max, Min, Mod, Var
from tilewright.dsl.recording import recording
from tilewright.dsl.scalars import Scalar
from tilewright.dsl.tensors import Compute
from tilewright.dsl.trace import Definition
from tilewright.runtime.kernel import Kernel
from tilewright.schedules.lookup import ScheduleArgument

Order = tuple[int, ...] | None  # axes as they lie in memory, slowest first; None for row-major
Tensors = Sequence[torch.Tensor | None]
_CHANNELS_LAST = (0, 2, 3, 1)
_KEPT_KERNELS = 256


def _memory_order(tensor: torch.Tensor | None) -> Order:
    if tensor is None or tensor.is_contiguous():
        return None
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return _CHANNELS_LAST
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))
    return order if tensor.permute(order).is_contiguous() else None


def _result_order(tensors: Tensors, rank: int) -> Order:
    """As with PyTorch's own ops, images come back channels-last if they came so."""
    return _CHANNELS_LAST if rank == 4 and tensors and _memory_order(tensors[0]) == _CHANNELS_LAST else None


def _as_stored(tensor: torch.Tensor, order: Order) -> Any:
    plain = tensor.detach().resolve_neg()
    return (plain if order is None else plain.permute(order)).numpy()


def _permuted(result: Any, order: Order) -> Any:
    """A result with its axes in `order`: the same stage with its loops exchanged, where that can be."""
    if not isinstance(result, Tensor) or order is None or result.ndim != len(order):
        return result
    stage = array_of(result)
    if not isinstance(stage, Compute):
        return definition_of(ops.transpose).function(result, axes=order)
    return compute_stage(tuple(stage.axes[axis] for axis in order), Scalar(stage.body))


class _InMemoryOrder(Definition):
    """An op on tensors whose axes are permuted, so that each is a dense array and none is copied."""

    def __init__(self, inner: Definition, orders: Sequence[Order], result_order: Order) -> None:
        super().__init__(inner.function, inner.name)
        self._inner, self._orders, self._result_order = inner, orders, result_order

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._inner.bind(args, keywords)

    def apply(self, tensors: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
        logical = dict(tensors)
        passed = [name for name, x in tensors.items() if isinstance(x, Tensor)]
        for name, order in zip(passed, self._orders, strict=False):
            if order is not None:
                with recording().inside(name):
                    logical[name] = ops.transpose(tensors[name], axes=[order.index(d) for d in range(len(order))])
        result = self._inner.apply(logical, attributes)
        results = result if isinstance(result, tuple | list) else (result,)
        return tuple(_permuted(each, self._result_order) for each in results)


def _symbol(size: Any) -> int | str:
    return size if isinstance(size, int) else f"[{size}]"


def _specs(tensors: Tensors, describe: Callable[[Any], int | str]) -> list[tw.Spec | None]:
    return [None if x is None else tw.spec([describe(size) for size in x.shape], x.dtype) for x in tensors]


def _size(index: Index, values: Mapping[str, Any]) -> Any:
    """A size, in PyTorch's own symbolic integers."""
    total: Any = index.offset
    for atom, k in index.terms:
        parts = [_size(part, values) for part in atom.parts]
        match atom:
            case Var(name):
                total += k * values[name]
            case Div() | Mod():
                total += k * (
                    0 if parts[1] == 0 else parts[0] // parts[1] if isinstance(atom, Div) else parts[0] % parts[1]
                )
            case Min() | Max():
                extreme: Any = torch.sym_min if isinstance(atom, Min) else torch.sym_max
                total += k * extreme(*parts)
            case Choice():
                total += k * (parts[1] if parts[0] >= 0 else parts[2])
            case _:
                total += k * math.prod(parts)
    return total


class _Result(NamedTuple):
    shape: tuple[Any, ...]
    dtype: torch.dtype


class _Bridge:
    """Works on flat lists of tensors, with None for those left out."""

    def __init__(
        self, op: Op, attributes: Mapping[str, Any], settings: Mapping[str, Any], schedule: ScheduleArgument = None
    ) -> None:
        self.definition = definition_of(op)
        self._op, self._attributes, self._settings, self._schedule = op, attributes, settings, schedule
        self._kernels: dict[Any, tuple[Kernel, list[_Result]]] = {}
        self._gradients: dict[Any, Any] = {}

    def _check_storage(self, tensors: Tensors) -> None:
        for tensor in tensors:
            if tensor is not None and (tensor.layout != torch.strided or tensor.is_nested):
                raise Error(f"{self.definition.name} takes dense tensors, not sparse or nested ones: use .to_dense()")
            if tensor is not None and tensor.device.type not in ("cpu", "meta"):
                raise Error(
                    f"{self.definition.name} takes CPU tensors, but got one on {tensor.device}: move it with .cpu(). "
                    "To compute on a GPU, give tw.to_torch target='opencl', which copies CPU tensors there and back"
                )

    def _results(self, tensors: Tensors) -> list[_Result]:
        symbols = {str(_symbol(n)): n for x in tensors if x is not None for n in x.shape if not isinstance(n, int)}
        try:
            outputs = program_of(self._op, *_specs(tensors, _symbol), **self._attributes).outputs
        except Error:  # the op may need fixed sizes, and then PyTorch compiles once for each
            outputs = program_of(self._op, *_specs(tensors, int), **self._attributes).outputs
        unknown = {var.name for y in outputs for extent in y.shape for var in extent.variables} - symbols.keys()
        for name in unknown:
            raise Error(f"{self.definition.name}: PyTorch cannot pass the size {name}, so give a number in its place")
        return [_Result(tuple(_size(n, symbols) for n in y.shape), getattr(torch, y.dtype.name)) for y in outputs]

    def _allocate(self, tensors: Tensors, results: list[_Result]) -> list[torch.Tensor]:
        device = next((x.device for x in tensors if x is not None), "cpu")
        formats = [torch.channels_last if _result_order(tensors, len(y.shape)) else None for y in results]
        return [
            torch.empty(y.shape, dtype=y.dtype, device=device, memory_format=form or torch.contiguous_format)
            for y, form in zip(results, formats, strict=True)
        ]

    def describe(self, tensors: Tensors) -> list[torch.Tensor]:
        self._check_storage(tensors)
        return self._allocate(tensors, self._results(tensors))

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        self._check_storage(tensors)
        orders = [_memory_order(x) for x in tensors]
        key = tuple(None if x is None else (x.shape, x.dtype, order) for x, order in zip(tensors, orders, strict=True))
        known = self._kernels.get(key)
        results = known[1] if known else self._results(tensors)
        arrays = [None if x is None else _as_stored(x, order) for x, order in zip(tensors, orders, strict=True)]
        if not known:
            given = [order for x, order in zip(tensors, orders, strict=True) if x is not None]
            op = Op(_InMemoryOrder(self.definition, given, _result_order(tensors, 4)))
            kernel = tw.compile(op, *arrays, schedule=self._schedule, **self._settings, **self._attributes)
            known = kernel, results
            # Replaced, not changed, as other threads may be reading it.
            self._kernels = dict([(key, known), *self._kernels.items()][:_KEPT_KERNELS])
        outputs = self._allocate(tensors, results)
        out = tuple(_as_stored(y, _result_order(tensors, y.ndim)) for y in outputs)
        known[0](*[array for array in arrays if array is not None], out=out)
        return outputs

    def backward(self, tensors: Tensors, needed: Sequence[bool], gradients: Tensors) -> list[torch.Tensor | None]:
        bound = self.definition.bind(_specs(tensors, _symbol), self._attributes)[0]
        names = iter(name for name, x in bound.items() if x is not None)
        named = [None if x is None else next(names) for x in tensors]
        wrt = tuple(name for name, wanted in zip(named, needed, strict=False) if name and wanted)
        key = wrt, len(tensors) + len(gradients)
        if key not in self._gradients:
            bridge = _Bridge(tw.grad(self._op, wrt=wrt), self._attributes, self._settings)
            self._gradients[key] = _define(bridge, ", ".join(f"Tensor? t{d}" for d in range(key[1])))
        found = self._gradients[key](*tensors, *gradients)
        by_name = dict(zip(wrt, found if isinstance(found, tuple) else (found,), strict=True))
        return [by_name.get(name or "") for name in named]


class TorchOp(CustomOpDef):
    """The registered op returns a list, since how many results there are is known only once it has seen tensors."""

    listed_from: int | None = None  # where a variadic parameter starts

    def __call__(self, *tensors: Any, **named: Any) -> Any:
        cut = self.listed_from
        results = self._opoverload(*(tensors if cut is None else (*tensors[:cut], list(tensors[cut:]))), **named)
        return results[0] if len(results) == 1 else tuple(results)

    def __deepcopy__(self, memo: Any) -> TorchOp:
        return self


def _flat(args: Sequence[Any]) -> list[Any]:
    return [each for arg in args for each in (arg if isinstance(arg, list | tuple) else (arg,))]


def _define(bridge: _Bridge, parameters: str) -> TorchOp:
    # PyTorch caches compiled graphs on disk by the names of their ops, so a name must never mean two things.
    name = re.sub(r"\W", "_", f"op_{bridge.definition.name}_{uuid.uuid4().hex[:12]}", flags=re.ASCII)

    def run(*args: Any) -> list[torch.Tensor]:
        return bridge.run(_flat(args))

    def remember(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.save_for_backward(*_flat(inputs))
        ctx.floats = [y.is_floating_point() for y in output]

    def backward(ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad
        of_floats = [dy for dy, is_float in zip(gradients, ctx.floats, strict=True) if is_float]
        found = iter(bridge.backward(ctx.saved_tensors, _flat(wanted), of_floats))
        return tuple([next(found) for _ in each] if isinstance(each, list | tuple) else next(found) for each in wanted)

    defined = TorchOp("tilewright", name, f"({parameters}) -> Tensor[]", run)
    defined.register_kernel(None)(run)
    defined.register_fake(lambda *args: bridge.describe(_flat(args)))
    defined.register_autograd(backward, setup_context=remember)
    return defined


def register(op: Op, attributes: Mapping[str, Any], settings: Mapping[str, Any], schedule: ScheduleArgument) -> TorchOp:
    bridge = _Bridge(op, attributes, settings, schedule)
    definition = bridge.definition
    tensors = [p for p in definition.signature.parameters.values() if p.kind < inspect.Parameter.KEYWORD_ONLY]
    Definition.bind(definition, [None] * len(tensors), attributes)  # a mistyped attribute is refused now
    for p in tensors:
        if not (p.default is p.empty or p.default is None or isinstance(p.default, tw.Spec)):
            raise Error(
                f"{definition.name}: in PyTorch a tensor can default only to None, which {p.name} does not: "
                "remove its default or, for a number, make it keyword-only"
            )
    variadic = [p.kind is inspect.Parameter.VAR_POSITIONAL for p in tensors]
    parameters = [
        f"Tensor[] {name}" if listed else f"Tensor {name}" if p.default is p.empty else f"Tensor? {name}=None"
        for d, (p, listed) in enumerate(zip(tensors, variadic, strict=True))
        for name in [p.name if p.name.isascii() else f"t{d}"]
    ]
    defined = _define(bridge, ", ".join(parameters))
    defined.listed_from = variadic.index(True) if any(variadic) else None
    return defined
