"""A bridge as a PyTorch custom op, with derivatives in both modes and a rule for vmap."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling
from torch.func import debug_unwrap
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.overrides import has_torch_function

from tilewright.dsl.errors import Error
from tilewright.interop.torch.bridge import Bridge, Parameter, Tensors


def _flat(args: Sequence[Any]) -> list[Any]:
    return [each for arg in args for each in (arg if isinstance(arg, list | tuple) else (arg,))]


def _declared(position: int, parameter: Parameter) -> str:
    name = parameter.name if re.fullmatch(r"[A-Za-z_]\w*", parameter.name, re.ASCII) else f"t{position}"
    if parameter.variadic:
        return f"Tensor[] {name}"
    return f"Tensor? {name}=None" if parameter.optional else f"Tensor {name}"


def _has_tangent(tensors: Tensors) -> bool:
    return any(x is not None and unpack_dual(x).tangent is not None for x in tensors)  # type: ignore[no-untyped-call]


def _in_forward_mode() -> bool:
    """Quicker than asking each tensor for its tangent. The level is not public: without it, calls just take longer."""
    return getattr(forward_ad, "_current_level", 0) >= 0


class _Registration:
    """Two ops of PyTorch's. `whole` has the derivatives, and is what tracers record; `bare` is quicker to call.

    They return a list, since only the tensors tell how many results there are. A gradient knows its `count`, and its
    bare op declares that, without which torch.autograd could not batch it for a Jacobian.
    """

    def __init__(self, bridge: Bridge, count: int | None = None) -> None:
        self.bridge = bridge
        self.customised = False  # whether the user has registered something of their own with `whole`
        self._gradients: dict[Any, _Registration] = {}
        self._listed_from = next((d for d, p in enumerate(bridge.parameters) if p.variadic), None)

        # PyTorch caches compiled graphs on disk by the names of their ops, so a name must never mean two things.
        name = re.sub(r"\W", "_", f"op_{bridge.name}_{uuid.uuid4().hex[:12]}", flags=re.ASCII)
        parameters = ", ".join(_declared(*each) for each in enumerate(bridge.parameters))
        schema = f"({parameters}) -> Tensor[]"
        self.whole = torch.library.custom_op(f"tilewright::{name}", self._run_whole, mutates_args=(), schema=schema)
        self.whole.register_fake(self._describe)
        self.whole.register_autograd(self._backward, setup_context=self._save)
        self.whole.register_vmap(self._vmap)

        def declared(function: Callable[..., list[torch.Tensor]]) -> Callable[..., Any]:
            if count is None:
                return function
            return lambda *args: function(*args)[0] if count == 1 else tuple(function(*args))

        bare = f"tilewright::{name}_bare"
        torch.library.define(bare, schema if count is None else f"({parameters}) -> ({', '.join(['Tensor'] * count)})")
        run = bridge.run if self._listed_from is None else self._run
        torch.library.impl(bare, "CompositeExplicitAutograd", declared(run))
        torch.library.register_fake(bare, declared(self._describe))
        if count is None:
            torch.library.register_vmap(bare, self._vmap)
        self._bare = getattr(torch.ops.tilewright, f"{name}_bare").default

    def _run(self, *args: Any) -> list[torch.Tensor]:
        return self.bridge.run(*_flat(args))

    def _run_whole(self, *args: Any) -> list[torch.Tensor]:
        if _has_tangent(_flat(args)):
            raise Error(f"{self.bridge.name} has no forward-mode derivative inside a traced graph: call it eagerly")
        return self._run(*args)

    def _describe(self, *args: Any) -> list[torch.Tensor]:
        return self.bridge.describe(_flat(args))

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.save_for_backward(*_flat(inputs))
        ctx.floats = [y.is_floating_point() for y in output]

    def _backward(self, ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad
        of_floats = [dy for dy, is_float in zip(gradients, ctx.floats, strict=True) if is_float]
        found = iter(self.pull_back(ctx.saved_tensors, _flat(needed), of_floats))
        return tuple([next(found) for _ in each] if isinstance(each, list | tuple) else next(found) for each in needed)

    def _vmap(self, info: Any, axes: Sequence[Any], *args: Any) -> tuple[list[torch.Tensor], list[int]]:
        results = self.map(info.batch_size, _flat(axes), _flat(args))
        return results, [0] * len(results)

    def _grouped(self, tensors: Tensors) -> Sequence[Any]:
        cut = self._listed_from
        return tensors if cut is None else (*tensors[:cut], list(tensors[cut:]))

    def bare(self, tensors: Tensors) -> Any:
        results = self._bare(*self._grouped(tensors))
        return [results] if isinstance(results, torch.Tensor) else results

    def _differentiable(self, tensors: Tensors, *, transformed: bool) -> Any:
        function: Any = _Transformable if transformed else _Differentiable
        left_out = [None for p in self.bridge.parameters[len(tensors) :] if p.optional]
        try:
            return function.apply(self, *tensors, *left_out)
        except RuntimeError as error:  # PyTorch has no public way to ask which transforms are active
            if "override the setup_context" in str(error) and not transformed:
                return self._differentiable(tensors, transformed=True)
            if "Functionalize rule" not in str(error):
                raise
        return self.whole(*self._grouped(tensors))

    def _traced(self, tensors: Tensors) -> Any:
        if _has_tangent(tensors):
            return self._differentiable(tensors, transformed=True)
        if self.customised or torch.is_grad_enabled() or torch.compiler.is_exporting():
            return self.whole(*self._grouped(tensors))
        return self.bare(tensors)

    def call(self, tensors: Tensors) -> Any:
        """The results, by the quickest way that leaves nothing of PyTorch's uninformed."""
        if is_compiling():
            return self._traced(tensors)
        observed = self.customised or has_torch_function(tensors) or is_tracing()  # type: ignore[no-untyped-call]
        if not (observed or _in_forward_mode()) and (results := self.bridge.repeats.run(tensors, is_grad_enabled())):
            return results  # round PyTorch's dispatcher, which would take as long as the launch
        given = [x for x in tensors if isinstance(x, torch.Tensor)]
        if any(debug_unwrap(x, recurse=False) is not x for x in given):
            return self._differentiable(tensors, transformed=True)
        if _has_tangent(given) or not observed and torch.is_grad_enabled() and any(x.requires_grad for x in given):
            return self._differentiable(tensors, transformed=False)
        return self.whole(*self._grouped(tensors)) if observed else self.bare(tensors)

    def _gradient(self, tensors: Tensors, wanted: tuple[int, ...], results: int) -> _Registration:
        key = wanted, results, *[x is None for x in tensors]
        if key not in self._gradients:
            self._gradients[key] = _Registration(self.bridge.gradient(tensors, wanted, results), len(wanted))
        return self._gradients[key]

    def pull_back(self, tensors: Tensors, needed: Sequence[bool], gradients: Tensors) -> list[torch.Tensor | None]:
        """The gradient of each tensor that needs one, from those of the float results."""
        wanted = tuple(d for d, x in enumerate(tensors) if x is not None and needed[d])
        found = self._gradient(tensors, wanted, len(gradients)).call([*tensors, *gradients])
        by_position = dict(zip(wanted, found, strict=True))
        return [by_position.get(d) for d in range(len(tensors))]

    def push_forward(self, tensors: Tensors, tangents: Tensors, zeros: Tensors) -> list[torch.Tensor | None]:
        """The tangents of the float results, which `zeros` are shaped as.

        The backward pass is linear in the gradients that it takes, so its own backward pass is the forward derivative.
        """
        wanted = tuple(d for d, x in enumerate(tangents) if x is not None)
        backward = self._gradient(tensors, wanted, len(zeros))
        needed = [False] * len(tensors) + [True] * len(zeros)
        return backward.pull_back([*tensors, *zeros], needed, [tangents[d] for d in wanted])[len(tensors) :]

    def map(self, count: int, axes: Sequence[int | None], tensors: Tensors) -> list[torch.Tensor]:
        """One call for each sample, with the results stacked."""

        def samples(take: Callable[[torch.Tensor, int], torch.Tensor]) -> Tensors:
            return [x if x is None or axis is None else take(x, axis) for x, axis in zip(tensors, axes, strict=False)]

        if not count:
            one = samples(lambda x, axis: x.new_empty(x.shape[:axis] + x.shape[axis + 1 :]))
            return [y.new_empty((0, *y.shape)) for y in self.bridge.describe(one)]
        results = [self.call(samples(lambda x, axis: x.select(axis, n))) for n in range(count)]  # noqa: B023
        return [torch.stack(each) for each in zip(*results, strict=True)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Sequence[torch.Tensor]) -> None:
    ctx.op, *tensors = inputs
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)  # a tangent of zeros could meet an infinite slope
    ctx.results = [(y.shape, y.dtype, y.device) for y in output]


class _Differentiable(torch.autograd.Function):
    """The autograd of a custom op drops tangents in silence, and fails under torch.func."""

    @staticmethod
    def forward(ctx: Any, op: _Registration, *tensors: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        results = tuple(op.bridge.repeats.run(tensors) or op.bare(tensors))
        _remember(ctx, (op, *tensors), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        of_floats = [
            torch.zeros(shape, dtype=dtype, device=device) if dy is None else dy
            for dy, (shape, dtype, device) in zip(gradients, ctx.results, strict=True)
            if dtype.is_floating_point
        ]
        return None, *ctx.op.pull_back(ctx.saved_tensors, ctx.needs_input_grad[1:], of_floats)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device)
            for shape, dtype, device in ctx.results
            if dtype.is_floating_point
        ]
        found = iter(ctx.op.push_forward(ctx.saved_tensors, tangents[1:], zeros) if zeros else ())
        return tuple(next(found) if dtype.is_floating_point else None for _, dtype, _ in ctx.results)


class _Transformable(_Differentiable):
    """The same in the form that torch.func needs, which is slower to call."""

    setup_context = staticmethod(_remember)

    @staticmethod
    def forward(op: _Registration, *tensors: torch.Tensor | None) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        return tuple(op.bare(tensors))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], op: _Registration, *tensors: torch.Tensor | None) -> Any:
        return tuple(op.map(info.batch_size, axes[1:], tensors)), 0


class TorchOp:
    """What `tw.to_torch` returns. It stands in for its custom op, so that the functions of torch.library take it."""

    def __init__(self, bridge: Bridge) -> None:
        self._registration = _Registration(bridge)

    def __call__(self, *tensors: Any, **named: Any) -> Any:
        results = self._registration.call(self._in_order(tensors, named) if named else tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def _in_order(self, tensors: Tensors, named: dict[str, Any]) -> Tensors:
        bridge = self._registration.bridge
        rest = [p.name for p in bridge.parameters[len(tensors) :] if not p.variadic]
        for name in named:
            if name not in rest:
                raise Error(f"{bridge.name} has no tensor {name!r} left to pass; attributes go to tw.to_torch")
        return [*tensors, *[named.get(name) for name in rest]]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._registration.whole)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("register_", "set_")):
            self._registration.customised = True
        return getattr(self._registration.whole, name)

    def __repr__(self) -> str:
        return repr(self._registration.whole)

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchOp, (self._registration.bridge,)

    def __copy__(self) -> TorchOp:
        return self

    def __deepcopy__(self, memo: Any) -> TorchOp:
        return self
