"""Finding a call's symbolic sizes from its shapes, and checking the shapes against them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.dsl.conditions import holds
from tilewright.dsl.errors import Error, suggest
from tilewright.dsl.index import Index, Var, as_index, evaluate_index, substitute_index
from tilewright.dsl.limits import MAX_EXTENT
from tilewright.dsl.spec import extents
from tilewright.runtime.artifact import Signature

Shape: TypeAlias = tuple[int, ...]
GivenSizes: TypeAlias = tuple[tuple[str, int], ...]


class Solution(NamedTuple):
    values: Mapping[Var, int]  # in the order of Signature.sizes
    output_shapes: tuple[Shape, ...]


class _Tensor(NamedTuple):
    name: str
    expected: tuple[Index, ...]
    shape: Shape


def output_label(signature: Signature, position: int) -> str:
    return f"out[{position}]" if signature.returns_tuple else "out"


def given_sizes(signature: Signature, sizes: Any) -> GivenSizes:
    """The `sizes=` of a call, checked and hashable."""
    if sizes is None:
        return ()
    if not isinstance(sizes, Mapping):
        raise Error(f'sizes must map names to numbers, as in sizes={{"H": 7}}, not {sizes!r}')
    names = [var.name for var in signature.sizes]
    given = []
    for name, value in sizes.items():
        if name not in names:
            raise Error(f"there is no size {name!r}. {suggest(name, names)}")
        try:
            given.append((name, operator.index(value)))
        except TypeError:
            raise Error(f"size {name} must be a whole number, not {value!r}") from None
        if not 0 <= given[-1][1] <= MAX_EXTENT:
            raise Error(f"size {name} must lie between 0 and 2**48, not {value}")
    return tuple(given)


def _spell(shape: Sequence[object]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


class _Solver:
    def __init__(self) -> None:
        self.values: dict[Var, int] = {}
        self.origins: dict[Var, str] = {}

    def explain(self, variables: frozenset[Var]) -> str:
        return ", ".join(
            f"{var} = {value} from {self.origins[var]}" for var, value in self.values.items() if var in variables
        )

    def mismatch(self, tensor: _Tensor, variables: frozenset[Var] = frozenset()) -> Error:
        because = f", with {known}" if (known := self.explain(variables)) else ""
        remedy = "" if variables else ". Compile for that shape, or name the sizes that vary"
        return Error(f"{tensor.name} has shape {tensor.shape}, but must be {_spell(tensor.expected)}{because}{remedy}")

    def learn(self, tensor: _Tensor) -> bool:
        """Solve each extent that is linear in its one unknown size. Returns whether there was any."""
        before = len(self.values)
        for extent, actual in zip(tensor.expected, tensor.shape, strict=True):
            if extent.variables <= self.values.keys():
                continue
            known = {var: as_index(self.values[var]) for var in extent.variables if var in self.values}
            rest = substitute_index(extent, known)
            if len(rest.terms) == 1 and isinstance(unknown := rest.terms[0][0], Var):
                value, left_over = divmod(actual - rest.offset, rest.terms[0][1])
                if left_over or not 0 <= value <= MAX_EXTENT:
                    raise self.mismatch(tensor, extent.variables)
                self.values[unknown], self.origins[unknown] = value, tensor.name
        return len(self.values) > before

    def check(self, tensor: _Tensor) -> None:
        for extent, actual in zip(tensor.expected, tensor.shape, strict=True):
            if extent.variables <= self.values.keys() and evaluate_index(extent, self.values) != actual:
                raise self.mismatch(tensor, extent.variables)


def solve_sizes(signature: Signature, shapes: Sequence[Shape | None], given: GivenSizes) -> Solution:
    """`shapes` are those of the inputs, then of the outputs, with None for an output that was not passed."""
    labels = [*signature.input_names, *(output_label(signature, n) for n in range(len(signature.outputs)))]
    tensors = [
        _Tensor(label, extents(described), shape)
        for label, described, shape in zip(labels, signature.inputs + signature.outputs, shapes, strict=True)
        if shape is not None
    ]
    solver = _Solver()
    for var in signature.sizes:
        if var.name in dict(given):
            solver.values[var], solver.origins[var] = dict(given)[var.name], "sizes="
    for tensor in tensors:
        if len(tensor.shape) != len(tensor.expected):
            raise solver.mismatch(tensor)
    while any(map(solver.learn, tensors)):  # starts again after each find, so inputs speak before outputs
        pass
    input_count = len(signature.inputs)
    for tensor in tensors[:input_count]:
        solver.check(tensor)
    if missing := [var.name for var in signature.sizes if var not in solver.values]:
        example = ", ".join(f"{name!r}: ..." for name in missing)
        raise Error(f"the arguments do not determine {' and '.join(missing)}; pass sizes={{{example}}}")
    for cond, message in signature.requirements:
        if not holds(cond, solver.values):
            raise Error(f"{message} ({cond} does not hold for {solver.explain(cond.variables)})")
    for tensor in tensors[input_count:]:
        solver.check(tensor)
    results = tuple(tuple(evaluate_index(e, solver.values) for e in extents(out)) for out in signature.outputs)
    for label, shape in zip(labels[input_count:], results, strict=True):
        if not all(0 <= extent <= MAX_EXTENT for extent in shape):
            raise Error(f"{label} would have shape {shape}, with {solver.explain(frozenset(signature.sizes))}")
    return Solution({var: solver.values[var] for var in signature.sizes}, results)
