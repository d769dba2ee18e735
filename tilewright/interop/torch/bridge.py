"""An op or a kernel on PyTorch's tensors: the shapes and strides of its results, and the kernels that compute them."""

from __future__ import annotations

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

import tilewright as tw
from tilewright.declare import Op, definition_of, program_of
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.index import Choice, Div, Index, Max, Min, Mod, Var
from tilewright.dsl.recording import recording
from tilewright.dsl.spec import extents
from tilewright.dsl.trace import Definition
from tilewright.interop.torch.calls import Call, Result, plan_call
from tilewright.interop.torch.layouts import CHANNELS_LAST, Order, from_stored, in_order, memory_order, to_stored
from tilewright.runtime.cuda.torch_calls import Repeats, TorchCall
from tilewright.runtime.kernel import Kernel, artifact_of
from tilewright.runtime.sizes import solve_sizes
from tilewright.schedules.lookup import ScheduleArgument

Tensors: TypeAlias = Sequence[torch.Tensor | None]
_KEPT_KERNELS = 256


class Parameter(NamedTuple):
    name: str
    optional: bool = False
    variadic: bool = False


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


class Bridge(ABC):
    """Works on flat lists of tensors, with None for those left out."""

    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        self.name, self.parameters = name, parameters
        self._calls: dict[Any, Call] = {}
        self.repeats = Repeats()  # of the calls that are one launch on the tensors as they are

    @abstractmethod
    def _results(self, tensors: Tensors) -> list[Result]:
        """Sizes may be symbolic."""

    @abstractmethod
    def _plan(self, tensors: Tensors, device: torch.device) -> Call:
        """The call takes the tensors that are not None."""

    @abstractmethod
    def gradient(self, tensors: Tensors, wanted: Sequence[int], results: int) -> Bridge:
        """Takes `tensors` and the gradients of their float `results`; gives those of the tensors at `wanted`."""

    def _device(self, tensors: Tensors) -> torch.device:
        given = [x for x in tensors if x is not None]
        if any(x.layout != torch.strided or x.is_nested for x in given):
            raise Error(f"{self.name} takes dense tensors, not sparse or nested ones: use .to_dense()")
        # As in PyTorch's own ops, a single number on the CPU goes with tensors anywhere.
        device, *others = dict.fromkeys(x.device for x in given if x.ndim or not x.is_cpu) or [torch.device("cpu")]
        if others:
            raise Error(f"{self.name} got tensors on {device} and on {others[0]}: move them to one device with .to()")
        if device.type not in ("cpu", "cuda", "meta"):
            raise Error(f"{self.name} takes CPU and CUDA tensors, but got one on {device}: move it with .cpu()")
        return device

    def describe(self, tensors: Tensors) -> list[torch.Tensor]:
        """Results without their values."""
        device = self._device(tensors)
        return [
            torch.empty(
                y.shape,
                dtype=y.dtype,
                device=device,
                memory_format=torch.channels_last if y.order else torch.contiguous_format,
            )
            for y in self._results(tensors)
        ]

    def run(self, *tensors: torch.Tensor | None) -> list[torch.Tensor]:
        try:
            key = tuple([x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors])
        except RuntimeError:  # some kinds of tensor have no strides
            self._device(tensors)
            raise
        call = self._calls.get(key)
        if call is None:
            call = self._plan(tensors, self._device(tensors))
            # Replaced, not changed, as other threads may be reading it.
            self._calls = dict([(key, call), *self._calls.items()][:_KEPT_KERNELS])
            if isinstance(call, TorchCall):
                self.repeats.remember(tensors, call)
        return call([x for x in tensors if x is not None])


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
                    logical[name] = from_stored(tensors[name], order)
        result = self._inner.apply(logical, attributes)
        results = result if isinstance(result, tuple | list) else (result,)
        return tuple(to_stored(each, self._result_order) for each in results)


def _image_order(tensors: Tensors) -> Order:
    """As with PyTorch's own ops, images come back channels-last if they came so."""
    first = tensors[0] if tensors else None
    return CHANNELS_LAST if first is not None and memory_order(first) == CHANNELS_LAST else None


def _parameters(definition: Definition, attributes: Mapping[str, Any]) -> list[Parameter]:
    tensors = [p for p in definition.signature.parameters.values() if p.kind < inspect.Parameter.KEYWORD_ONLY]
    Definition.bind(definition, [None] * len(tensors), attributes)  # a mistyped attribute is refused now
    for p in tensors:
        if not (p.default is p.empty or p.default is None or isinstance(p.default, tw.Spec)):
            raise Error(
                f"{definition.name}: in PyTorch a tensor can default only to None, which {p.name} does not: "
                "remove its default or, for a number, make it keyword-only"
            )
    return [Parameter(p.name, p.default is not p.empty, p.kind is p.VAR_POSITIONAL) for p in tensors]


class OpBridge(Bridge):
    def __init__(
        self,
        op: Op,
        attributes: Mapping[str, Any],
        target: str,
        settings: Mapping[str, Any],
        schedule: ScheduleArgument = None,
        parameters: Sequence[Parameter] | None = None,
    ) -> None:
        self._definition = definition_of(op)
        super().__init__(self._definition.name, parameters or _parameters(self._definition, attributes))
        self._op, self._attributes, self._target, self._settings = op, attributes, target, settings
        self._schedule = schedule
        self._kernel = functools.lru_cache(_KEPT_KERNELS)(self._compile)  # views of many strides share a kernel

    def __reduce__(self) -> tuple[Any, ...]:
        return OpBridge, (self._op, self._attributes, self._target, self._settings, self._schedule, self.parameters)

    def _results(self, tensors: Tensors) -> list[Result]:
        symbols = {str(_symbol(n)): n for x in tensors if x is not None for n in x.shape if not isinstance(n, int)}
        try:
            outputs = program_of(self._op, *_specs(tensors, _symbol), **self._attributes).outputs
        except Error:  # the op may need fixed sizes, and then PyTorch compiles once for each
            outputs = program_of(self._op, *_specs(tensors, int), **self._attributes).outputs
        unknown = {var.name for y in outputs for extent in y.shape for var in extent.variables} - symbols.keys()
        for name in unknown:
            raise Error(f"{self.name}: PyTorch cannot pass the size {name}, so give a number in its place")
        return [
            Result(
                tuple(_size(n, symbols) for n in y.shape),
                getattr(torch, y.dtype.name),
                _image_order(tensors) if len(y.shape) == len(CHANNELS_LAST) else None,
            )
            for y in outputs
        ]

    def _compile(
        self, specs: tuple[tw.Spec | None, ...], orders: tuple[Order, ...], result_order: Order, target: str
    ) -> Kernel:
        op = Op(_InMemoryOrder(self._definition, orders, result_order))
        return tw.compile(op, *specs, target=target, schedule=self._schedule, **self._settings, **self._attributes)

    def _plan(self, tensors: Tensors, device: torch.device) -> Call:
        results = self._results(tensors)
        given = [x for x in tensors if x is not None]
        orders = tuple(map(memory_order, given))
        specs = tuple(x if x is None else tw.spec(in_order(x.shape, memory_order(x)), x.dtype) for x in tensors)
        target = self._target if device.type == "cpu" else str(device)
        return plan_call(self._kernel(specs, orders, _image_order(tensors), target), device, given, orders, results)

    def gradient(self, tensors: Tensors, wanted: Sequence[int], results: int) -> Bridge:
        bound = self._definition.bind(_specs(tensors, _symbol), self._attributes)[0]
        names = iter(name for name, x in bound.items() if x is not None)
        named = ["" if x is None else next(names) for x in tensors]
        op = tw.grad(self._op, wrt=[named[position] for position in wanted])
        parameters = [Parameter(f"t{d}", optional=True) for d in range(len(tensors) + results)]
        return OpBridge(op, self._attributes, self._target, self._settings, None, parameters)


class KernelBridge(Bridge):
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._signature = kernel, artifact_of(kernel).signature
        super().__init__(kernel.name, [Parameter(name) for name in self._signature.input_names])

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelBridge, (self._kernel,)

    def _results(self, tensors: Tensors) -> list[Result]:
        signature = self._signature
        given = [x for x in tensors if x is not None]
        sizes = {
            var.name: size
            for x, described in zip(given, signature.inputs, strict=True)
            for size, extent in zip(x.shape, extents(described), strict=False)
            for var in extent.variables
            if extent == var.index
        }
        if len(sizes) < len(signature.sizes) or all(isinstance(size, int) for x in given for size in x.shape):
            shapes = [tuple(map(int, x.shape)) for x in given]
            try:
                solution = solve_sizes(signature, [*shapes, *[None for _ in signature.outputs]], ())
            except Error as error:
                raise Error(f"{self.name}: {error.message}") from None
            sizes = {var.name: value for var, value in solution.values.items()}
        return [
            Result(tuple(_size(n, sizes) for n in extents(y)), getattr(torch, y.dtype.name)) for y in signature.outputs
        ]

    def _plan(self, tensors: Tensors, device: torch.device) -> Call:
        given = [x for x in tensors if x is not None]
        return plan_call(self._kernel, device, given, [None] * len(given), self._results(tensors))

    def gradient(self, tensors: Tensors, wanted: Sequence[int], results: int) -> Bridge:
        raise Error(f"{self.name} is a compiled kernel, which has no derivatives: give tw.to_torch the op instead")
