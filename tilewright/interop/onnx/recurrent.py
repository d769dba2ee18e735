"""RNN, GRU and LSTM. The products with the input are taken for all steps at once, and the rest is a scan."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.table import translates
from tilewright.ops._activations import elu, leaky_relu, relu, relux, sigmoid, softplus, softsign
from tilewright.ops._layouts import Formula, need_shape

_ACTIVATIONS: dict[str, Any] = {
    "relu": relu, "tanh": tw.tanh, "sigmoid": sigmoid, "softsign": softsign, "softplus": softplus,
    "affine": lambda v, alpha=1.0, beta=0.0: v * alpha + beta,
    "leakyrelu": lambda v, alpha=0.01: leaky_relu(v, alpha),
    "thresholdedrelu": lambda v, alpha=1.0: tw.where(v > alpha, v, 0),
    "scaledtanh": lambda v, alpha=1.0, beta=1.0: tw.tanh(v * beta) * alpha,
    "hardsigmoid": lambda v, alpha=0.2, beta=0.5: relux(v * alpha + beta, 1),
    "elu": lambda v, alpha=1.0: elu(v, alpha),
}  # fmt: skip
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ONLY = {"direction": _BACKWARDS, "layout": (0, 1)}


def _activations(names: Sequence[str], alphas: Any, betas: Any) -> list[Formula]:
    """Each takes the next of `alphas` and of `betas`, if it has a use for one."""
    left = {"alpha": list(alphas or ()), "beta": list(betas or ())}
    functions: list[Formula] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Error(f"the activation {name!r}")
        function = _ACTIVATIONS[name.lower()]
        taken = {key: left[key].pop(0) for key in inspect.signature(function).parameters if left.get(key)}
        functions.append(functools.partial(function, **taken))
    return functions


@dataclass(frozen=True)
class _Pass:
    """One direction of a layer. Its states have the axes (t, b, j): step, sample and feature."""

    direction: int
    backwards: bool
    shape: tuple[Any, Any, Any]
    inputs: Tensor  # the products with the input, and their bias, for all gates side by side
    r: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    functions: Sequence[Formula]
    clip: float | None

    def from_input(self, gate: int, t: Any, b: Any, j: Any) -> Any:
        return self.inputs[t, b, gate * self.shape[2] + j]

    def from_state(self, gate: int, state: Tensor, b: Any, j: Any) -> Any:
        row = gate * self.shape[2] + j
        total = tw.sum(lambda k: state[b, k] * self.r[self.direction, row, k], self.shape[2])
        return total if self.bias is None else total + self.bias[self.direction, self.r.shape[1] + row]

    def total(self, gate: int, state: Tensor, t: Any, b: Any, j: Any) -> Any:
        return self.from_input(gate, t, b, j) + self.from_state(gate, state, b, j)

    def activated(self, which: int, v: Any) -> Any:
        return self.functions[which](v if self.clip is None else tw.clip(v, -self.clip, self.clip))

    def unless_ended(self, t: Any, b: Any, new: Any, old: Any) -> Any:
        return new if self.lengths is None else tw.where(t < self.lengths[b], new, old)


Cell = Callable[[_Pass, list[Tensor]], Sequence[Tensor]]  # from the first states, those after each step


def _layer(
    cell: Cell, gates: int, tensors: Sequence[Any], firsts: Sequence[Any], functions: list[Formula], clip: Any,
    direction: str, hidden_size: Any, layout: int,
) -> list[Any]:  # fmt: skip
    """The outputs of all steps, and the last of each state."""
    x, w, r, bias, lengths = tensors
    if layout:
        x, *firsts = (None if each is None else ops.transpose(each, axes=(1, 0, 2)) for each in (x, *firsts))
    (steps, batch, features), width, count = x.shape, hidden_size or r.shape[-1], len(_BACKWARDS[direction])
    tw.require(steps >= 1, "the sequence is empty")
    need_shape("W", w, (count, gates * width, features))
    need_shape("R", r, (count, gates * width, width))
    need_shape("B", bias, (count, 2 * gates * width))
    need_shape("sequence_lens", lengths, (batch,))
    for first in firsts:
        need_shape("an initial state", first, (count, batch, width))
    if lengths is not None:
        lengths = tw.checked(lengths, (lengths >= 0) & (lengths <= steps), "an entry of sequence_lens is out of range")

    def run(d: int, backwards: bool) -> list[Tensor]:
        def projected(t: Any, b: Any, j: Any) -> Any:
            total = tw.sum(lambda k: x[t, b, k] * w[d, j, k], features)
            return total if bias is None else total + bias[d, j]

        def start(given: Any) -> Tensor:
            return tw.compute((batch, width), lambda b, j: x.dtype.type(0) if given is None else given[d, b, j])

        def shown(state: Tensor, step: Formula, size: Any) -> Tensor:
            """Zero past the end of a sample."""

            def element(t: Any, _: Any, b: Any, j: Any) -> Any:
                value = state[step(t), b, j]
                return value if lengths is None else tw.where(t < lengths[b], value, 0)

            return tw.compute((size, 1, batch, width), element)

        inputs, share = tw.compute((steps, batch, gates * width), projected, name="inputs"), len(functions) // count
        own = _Pass(d, backwards, (steps, batch, width), inputs, r, bias, lengths, functions[d * share :], clip)
        states = cell(own, list(map(start, firsts)))
        lasts = [shown(state, lambda t: 0 if backwards else steps - 1, 1) for state in states]
        return [shown(states[0], lambda t: t, steps), *lasts]

    passes = [run(d, backwards) for d, backwards in enumerate(_BACKWARDS[direction])]
    y, *lasts = (ops.concat(*parts, axis=1) for parts in zip(*passes, strict=True))
    lasts = [ops.reshape(last, shape=last.shape[1:]) for last in lasts]
    if layout:
        return [ops.transpose(y, axes=(2, 0, 1, 3)), *[ops.transpose(last, axes=(1, 0, 2)) for last in lasts]]
    return [y, *lasts]


def _functions(given: Any, defaults: list[str], direction: str, alphas: Any, betas: Any) -> list[Formula]:
    wanted = defaults * len(_BACKWARDS[direction])
    names = (given or wanted)[: len(wanted)]
    tw.require(len(names) == len(wanted), f"it needs {len(wanted)} activations, not {names}")
    return _activations(names, alphas, betas)


@translates("RNN", only=_ONLY, widens=True, results=2)
def _rnn(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, *,
    activation_alpha: Any = None, activation_beta: Any = None, activations: Any = None, clip: Any = None,
    direction: str = "forward", hidden_size: Any = None, layout: int = 0,
) -> Any:  # fmt: skip
    def cell(p: _Pass, firsts: list[Tensor]) -> Any:
        def step(prev: Tensor, t: Any, b: Any, j: Any) -> Any:
            return p.unless_ended(t, b, p.activated(0, p.total(0, prev, t, b, j)), prev[b, j])

        return [tw.scan(p.shape, step, axis=0, init=firsts[0], reverse=p.backwards)]

    functions = _functions(activations, ["Tanh"], direction, activation_alpha, activation_beta)
    return _layer(cell, 1, (x, w, r, bias, lengths), [h], functions, clip, direction, hidden_size, layout)


def _gru_update(p: _Pass, h: Tensor, candidate: Any, t: Any, b: Any, j: Any) -> Any:
    kept = p.activated(0, p.total(0, h, t, b, j))
    return p.unless_ended(t, b, (1 - kept) * p.activated(1, candidate) + kept * h[b, j], h[b, j])


def _gru_reset_last(p: _Pass, firsts: list[Tensor]) -> Any:
    def step(h: Tensor, t: Any, b: Any, j: Any) -> Any:
        reset = p.activated(0, p.total(1, h, t, b, j))
        return _gru_update(p, h, p.from_input(2, t, b, j) + reset * p.from_state(2, h, b, j), t, b, j)

    return [tw.scan(p.shape, step, axis=0, init=firsts[0], reverse=p.backwards)]


def _gru_reset_first(p: _Pass, firsts: list[Tensor]) -> Any:
    """The candidate needs the whole of the reset state, so a step takes two: one that resets, and one that updates."""
    updating = 0 if p.backwards else 1

    def step(prev: Sequence[Tensor], half: Any, b: Any, j: Any) -> Any:
        (h, reset), (t, phase) = prev, divmod(half, 2)
        return (
            tw.where(phase == updating, _gru_update(p, h, p.total(2, reset, t, b, j), t, b, j), h[b, j]),
            tw.where(phase == updating, 0, p.activated(0, p.total(1, h, t, b, j)) * h[b, j]),
        )

    halves, _ = tw.scan((2 * p.shape[0], *p.shape[1:]), step, axis=0, init=(firsts[0], firsts[0]), reverse=p.backwards)
    return [tw.compute(p.shape, lambda t, b, j: halves[2 * t + updating, b, j])]


@translates("GRU", only=_ONLY, widens=True, results=2)
def _gru(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, *,
    activation_alpha: Any = None, activation_beta: Any = None, activations: Any = None, clip: Any = None,
    direction: str = "forward", hidden_size: Any = None, layout: int = 0, linear_before_reset: int = 0,
) -> Any:  # fmt: skip
    functions = _functions(activations, ["Sigmoid", "Tanh"], direction, activation_alpha, activation_beta)
    cell = _gru_reset_last if linear_before_reset else _gru_reset_first
    return _layer(cell, 3, (x, w, r, bias, lengths), [h], functions, clip, direction, hidden_size, layout)


@translates("LSTM", only=_ONLY, widens=True, results=3)
def _lstm(
    x: Tensor, w: Tensor, r: Tensor, bias: Any = None, lengths: Any = None, h: Any = None, c: Any = None,
    peepholes: Any = None, *, activation_alpha: Any = None, activation_beta: Any = None, activations: Any = None,
    clip: Any = None, direction: str = "forward", hidden_size: Any = None, input_forget: int = 0, layout: int = 0,
) -> Any:  # fmt: skip
    need_shape("P", peepholes, (r.shape[0], 3 * r.shape[-1]))

    def cell(p: _Pass, firsts: list[Tensor]) -> Any:
        def step(prev: Sequence[Tensor], t: Any, b: Any, j: Any) -> Any:
            def gate(number: int, seen: Any) -> Any:
                """In ONNX's order: input, output, forget."""
                v = p.total(number, prev[0], t, b, j)
                if peepholes is not None:
                    v = v + peepholes[p.direction, number * p.shape[2] + j] * seen
                return p.activated(0, v)

            old = prev[1][b, j]
            taken = gate(0, old)
            kept = 1 - taken if input_forget else gate(2, old)
            new = kept * old + taken * p.activated(1, p.total(3, prev[0], t, b, j))
            output = gate(1, new) * p.functions[2](new)
            return p.unless_ended(t, b, output, prev[0][b, j]), p.unless_ended(t, b, new, old)

        return tw.scan(p.shape, step, axis=0, init=tuple(firsts), reverse=p.backwards)

    functions = _functions(activations, ["Sigmoid", "Tanh", "Tanh"], direction, activation_alpha, activation_beta)
    return _layer(cell, 4, (x, w, r, bias, lengths), [h, c], functions, clip, direction, hidden_size, layout)
