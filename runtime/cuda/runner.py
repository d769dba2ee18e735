"""Calling CUDA code, on arrays that are on a card or on the host."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dsl.errors import Error
from tilewright.dsl.torch_tensors import is_torch_tensor
from tilewright.runtime.arguments import Arguments, is_cuda_array
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.cuda.driver import DEFAULT_STREAM, Card, card_at, card_count, is_capturing
from tilewright.runtime.cuda.launcher import ALIGNMENT, Launcher, Plan, copy_view
from tilewright.runtime.cuda.libraries import Library, current_stream, view_of
from tilewright.runtime.cuda.torch_calls import Repeats, TorchCall
from tilewright.runtime.cuda.views import View, dense_strides
from tilewright.runtime.memory import HostArray, aligned_copy, empty_aligned, is_dense, overlap
from tilewright.runtime.sizes import GivenSizes, Solution
from tilewright.runtime.targets import CudaTarget
from tilewright.runtime.timeline import Timeline

_REMEMBERED_PLANS = 256


def _needs_no_copy(view: View) -> bool:
    return not view.nbytes or view.address % ALIGNMENT == 0 and view.footprint().flags.c_contiguous


def _copy_in(library: Library, source: View | HostArray) -> int:
    """The address of a dense and aligned copy."""
    address = library.scratch(source.nbytes)
    if isinstance(source, View):
        copy_view(library.card, source, address, library.stream, to_view=False)
    else:
        library.card.upload(address, source if is_dense(source) else aligned_copy(source), library.stream)
    return address


def _copy_out(library: Library, address: int, sink: View | HostArray) -> None:
    if isinstance(sink, View):
        copy_view(library.card, sink, address, library.stream, to_view=True)
        return
    dense = sink if is_dense(sink) else empty_aligned(sink.shape, sink.dtype.newbyteorder("="))
    library.card.download(dense, address, library.stream)
    if dense is not sink:
        np.copyto(sink, dense)


def _make_plan(launchers: Any, card: Card, sizes: tuple[int, ...]) -> Plan:
    return Plan(launchers(card), sizes)


def fetch(array: Any) -> HostArray:
    """A copy on the host of any library's array."""
    stream = current_stream(array)
    view = view_of(array, "the array", stream)
    library, host = Library(array, card_at(view.card or 0), stream), empty_aligned(view.shape, view.dtype)
    _copy_out(library, view.address if _needs_no_copy(view) else _copy_in(library, view), host)
    return host


class CudaRunner:
    """Runs on the card that the arrays are on. Host arrays go to the one that the kernel was compiled for."""

    def __init__(self, artifact: Artifact, timeline: Timeline | None = None) -> None:
        self._arguments = Arguments(artifact.signature)
        self._input_count = len(artifact.signature.inputs)
        launchers = functools.cache(functools.partial(Launcher, artifact, timeline=timeline))
        self._plan = functools.lru_cache(_REMEMBERED_PLANS)(functools.partial(_make_plan, launchers))
        self._into_new, self._into_given = Repeats(), Repeats()
        assert isinstance(artifact.code.target, CudaTarget)
        index = artifact.code.target.index
        self._card = card_at(index if index < card_count() else 0)
        launchers(self._card)

    def replay(self, arrays: tuple[Any, ...], out: Any) -> Any:
        if len(arrays) != self._input_count:
            return None
        if out is None:
            results = self._into_new.run(arrays)
            return results and self._arguments.result(results)
        outputs = out if type(out) is tuple else (out,)
        return self._arguments.result(outputs) if self._into_given.write(arrays, outputs) else None

    def torch_call(
        self, described: Sequence[Any], given: GivenSizes, device: Any, layouts: Sequence[tuple[Any, Any, Any]]
    ) -> TorchCall:
        """For dense tensors with the shapes and dtypes of `described`: the inputs, then the outputs or None."""
        solution = self._arguments.check(described, given)
        return TorchCall(self._plan(card_at(device.index), tuple(solution.values.values())), device, layouts)

    def _remember(self, values: Sequence[Any], views: Sequence[Any], solution: Solution) -> None:
        passed = [value for value in values if value is not None]
        if not passed or len(passed) not in (self._input_count, len(values)):
            return
        if all(is_torch_tensor(x) and x.is_cuda and x.is_contiguous() for x in passed):
            outputs = zip(solution.output_shapes, self._arguments.signature.outputs, strict=True)
            layouts = [
                (shape, dense_strides(shape, 1), getattr(sys.modules["torch"], y.dtype.name)) for shape, y in outputs
            ]
            repeats = self._into_new if len(passed) < len(values) else self._into_given
            repeats.remember(passed, self.torch_call(views, (), passed[0].device, layouts))

    def _view(self, position: int, value: Any, stream: int) -> View | HostArray | None:
        if value is None and position >= self._input_count:
            return None
        if is_cuda_array(value):
            return view_of(value, self._arguments.labels[position], stream, written=position >= self._input_count)
        if is_capturing(stream):
            raise Error(f"{self._arguments.labels[position]} is on the host, where a CUDA graph cannot follow it")
        return self._arguments.on_host(position, value)

    def _card_of(self, views: Sequence[Any]) -> Card:
        labelled = zip(self._arguments.labels, views, strict=True)
        cards = {view.card: label for label, view in labelled if isinstance(view, View) and view.card is not None}
        if len(cards) > 1:
            places = " and ".join(f"{label} is on cuda:{card}" for card, label in cards.items())
            raise Error(f"{places}; move them to one card")
        return card_at(*cards) if cards else self._card

    def call(self, arrays: tuple[Any, ...], named: dict[str, Any], out: Any, given: GivenSizes) -> Any:
        arguments = self._arguments
        passed = arguments.outputs(out)
        values = arguments.inputs(arrays, named) + passed
        example = next(filter(is_cuda_array, values), None)
        stream = DEFAULT_STREAM if example is None else current_stream(example)
        views = [self._view(position, value, stream) for position, value in enumerate(values)]
        solution = arguments.check(views, given)
        outputs = views[self._input_count :]
        arguments.refuse_overlap([y.footprint() if isinstance(y, View) else y for y in outputs])
        library = Library(example, self._card_of(views), stream)
        if not library.allocates and is_capturing(stream):
            raise Error("a CUDA graph can be captured only with PyTorch's or CuPy's arrays")

        others = {view.stream for view in views if isinstance(view, View)} - {stream}
        for other in others:
            if other is not None:
                library.card.wait(other)
        results = self._run(library, views, solution, on_host=example is None)
        if others:
            library.card.wait(stream)  # their later work must neither miss our writes nor overtake our reads
        if not given:
            self._remember(values, views, solution)
        return arguments.result([new if old is None else old for old, new in zip(passed, results, strict=True)])

    def _run(self, library: Library, views: Sequence[Any], solution: Solution, *, on_host: bool) -> list[Any]:
        """Returns the outputs that were not passed, in their places."""
        inputs, outputs = views[: self._input_count], views[self._input_count :]
        addresses = [x.address if isinstance(x, View) and _needs_no_copy(x) else _copy_in(library, x) for x in inputs]

        plan = self._plan(library.card, tuple(solution.values.values()))

        def is_read(y: View, position: int) -> bool:
            updated = [x for x, result, _ in plan.in_place if result == position and addresses[x] == y.address]
            others = [x for n, x in enumerate(inputs) if isinstance(x, View) and n not in updated]
            return any(overlap(y.footprint(), x.footprint()) for x in others)

        made: list[Any] = []
        copies = []
        for y, shape, described in zip(outputs, solution.output_shapes, self._arguments.signature.outputs, strict=True):
            new = None
            if y is None and not on_host:
                new, address = library.empty(shape, described.dtype)
            elif isinstance(y, View) and _needs_no_copy(y) and not is_read(y, len(addresses)):
                address = y.address
            else:
                if y is None:
                    y = new = empty_aligned(shape, described.dtype)
                address = library.scratch(y.nbytes)
                copies.append((address, y))
            made.append(new)
            addresses.append(address)
        plan.launch(addresses, library.scratch(plan.scratch_bytes), library.stream)
        for address, y in copies:
            _copy_out(library, address, y)
        return [None if new is None else library.adopt(new) for new in made]
