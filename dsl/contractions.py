"""NumPy's einsum and matrix product, as a series of sums of products with at most two factors each."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.dsl.conditions import is_zero
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import Axis
from tilewright.dsl.index import ONE, ZERO, Index
from tilewright.dsl.recording import add_requirement
from tilewright.dsl.views import Source, new_axis
from tilewright.dsl.work import estimate

Labels: TypeAlias = Sequence[str]
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(?:(\.\.\.)([a-zA-Z]*))?")


class Step(NamedTuple):
    """The element at `axes` is the sum, `over` those axes, of the product of `factors`.

    A factor is the number of a tensor and a position in it. The operands come first, then the result of each step.
    """

    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    factors: tuple[tuple[int, tuple[Index, ...]], ...]


def common_extent(first: Index, second: Index, message: str, stretch: bool = True) -> Index:
    """Require two extents to be equal, or with `stretch` to broadcast."""
    if stretch and ONE in (first, second):
        return second if first is ONE else first
    add_requirement(is_zero(first - second), message)
    return second if first.terms and not second.terms else first


def _batch(rank: int) -> list[str]:
    """Labels for axes that broadcast, and so are counted from the end."""
    return [f"b{d}" for d in reversed(range(rank))]


def matrix_product(left: Source, right: Source) -> list[Step]:
    message = f"cannot multiply {left.text} by {right.text}"
    if not left.shape or not right.shape:
        raise Error(f"{message}: @ needs at least one axis on each side; use *")
    rows, columns = ["i"] if len(left.shape) > 1 else [], ["j"] if len(right.shape) > 1 else []
    common_extent(left.shape[-1], right.shape[-1 - len(columns)], f"{message}: the inner sizes differ", stretch=False)
    ranks = [len(source.shape[:-2]) for source in (left, right)]
    labels = [*_batch(ranks[0]), *rows, "k"], [*_batch(ranks[1]), "k", *columns]
    extents = _extents([left, right], labels, f"{message}: the batch sizes differ")
    return [_step([left, right], dict(enumerate(labels)), [*_batch(max(ranks)), *rows, *columns], extents)]


def einstein_sum(subscripts: Any, operands: Sequence[Source]) -> list[Step]:
    labels, result = _parse(subscripts, operands)
    texts = " and ".join(source.text for source in operands)
    extents = _extents(operands, labels, f"the sizes of {texts} do not fit {subscripts!r}")
    sources, waiting, steps = list(operands), dict(enumerate(labels)), []

    def kept(numbers: Sequence[int]) -> list[str]:
        """The labels of these tensors that something else still needs."""
        if len(numbers) == len(waiting):
            return list(result)
        needed = set(result).union(*[own for number, own in waiting.items() if number not in numbers])
        return [label for label in dict.fromkeys(itertools.chain(*[waiting[n] for n in numbers])) if label in needed]

    def cost(pair: Sequence[int]) -> tuple[int, int]:
        """The number of products, and then the size of the result."""
        every = {*waiting[pair[0]], *waiting[pair[1]]}
        products, size = (math.prod(estimate(extents[label]) for label in each) for each in (every, kept(pair)))
        return products, size

    def contract(*numbers: int) -> None:
        own = kept(numbers)
        steps.append(_step(sources, {number: waiting.pop(number) for number in numbers}, own, extents))
        waiting[len(sources)] = own
        sources.append(Source(tuple(extents[label] for label in own), own, ""))

    for number in range(len(operands)):
        if len(operands) == 1 or set(kept([number])) != set(waiting[number]):  # what it alone has is summed first
            contract(number)
    while len(waiting) > 1:
        pairs = list(itertools.combinations(waiting, 2))
        linked = [(a, b) for a, b in pairs if not set(waiting[a]).isdisjoint(waiting[b])]
        contract(*min(linked or pairs, key=cost))
    return steps


def _parse(subscripts: Any, operands: Sequence[Source]) -> tuple[list[Labels], Labels]:
    """The labels of each operand's axes, and of the result's."""
    if not isinstance(subscripts, str):
        raise Error(f"tw.einsum takes its subscripts first, as in 'ij,jk->ik', not {subscripts!r}")
    inputs, arrow, output = "".join(subscripts.split()).partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise Error(f"{subscripts!r} names {len(terms)} operand(s), but tw.einsum got {len(operands)}")
    labels: list[Labels] = []
    rank = 0
    for term, source in zip(terms, operands, strict=True):
        before, dots, after = _term(term, subscripts)
        spare = len(source.shape) - len(before + after)
        if spare < 0 or spare and not dots:
            raise Error(f"{term!r} in {subscripts!r} does not fit the {len(source.shape)} axes of {source.text}")
        labels.append([*before, *_batch(spare), *after])
        rank = max(rank, spare)
    counts = Counter(filter(str.isalpha, inputs))
    if not arrow:
        return labels, [*_batch(rank), *sorted(label for label in counts if counts[label] == 1)]
    before, dots, after = _term(output, subscripts)
    for label, count in Counter(before + after).items():
        if count > 1 or label not in counts:
            raise Error(f"the result of {subscripts!r} has {label!r} {'twice' if count > 1 else 'but no operand does'}")
    if rank and not dots:
        raise Error(f"the result of {subscripts!r} needs ... too, for the axes that it stands for")
    return labels, [*before, *_batch(rank), *after]


def _term(text: str, subscripts: str) -> tuple[str, ...]:
    match = _SUBSCRIPTS.fullmatch(text)
    if not match:
        raise Error(f"cannot read {text!r} in {subscripts!r}: subscripts are letters, with at most one ...")
    return match.groups("")


def _extents(operands: Sequence[Source], labels: Sequence[Labels], message: str) -> dict[str, Index]:
    """Operands broadcast against each other, but the axes of a diagonal must be equal."""
    found: dict[str, Index] = {}
    for source, names in zip(operands, labels, strict=True):
        own: dict[str, Index] = {}
        for label, extent in zip(names, source.shape, strict=True):
            own[label] = common_extent(own.get(label, extent), extent, message, stretch=False)
        found |= {label: common_extent(found.get(label, ONE), extent, message) for label, extent in own.items()}
    return found


def _step(
    sources: Sequence[Source], factors: Mapping[int, Labels], result: Labels, extents: Mapping[str, Index]
) -> Step:
    axes = {label: new_axis(label, extents[label]) for label in dict.fromkeys(itertools.chain(*factors.values()))}

    def position(number: int) -> tuple[Index, ...]:
        pairs = zip(factors[number], sources[number].shape, strict=True)
        return tuple(ZERO if extent is ONE else axes[label].var.index for label, extent in pairs)

    over = tuple(axis for label, axis in axes.items() if label not in result)
    return Step(tuple(axes[label] for label in result), over, tuple((number, position(number)) for number in factors))
