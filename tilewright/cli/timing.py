"""Arguments to time a kernel on, for `tilewright bench`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from tilewright.cli.parsing import Tensor
from tilewright.dsl.errors import Error
from tilewright.dsl.spec import extents, size_names
from tilewright.dsl.stages import stages_as_written
from tilewright.dsl.tensors import Program
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.memory import HostArray, aligned_copy
from tilewright.tuning.labels import expected_labels
from tilewright.tuning.measure import INTEGER_LIMITS, Stopwatch, place, random_array, typical_sizes, value_of


def stopwatch_for(
    kernel: Kernel, given: Mapping[str, Tensor | None], sizes: Mapping[str, int], program: Program | None
) -> Stopwatch:
    """`given` has every input's name, in order."""
    declared = zip(given.values(), kernel.inputs, strict=True)
    tensors = [tensor or Tensor(described, None) for tensor, described in declared]
    # A concrete shape for one input settles the sizes that others share with it.
    known = {
        name: size
        for tensor, described in zip(tensors, kernel.inputs, strict=True)
        for name, size in zip(described.shape, tensor.spec.shape, strict=False)
        if isinstance(name, str) and isinstance(size, int)
    } | dict(sizes)
    needed = size_names([extents(tensor.spec) for tensor in tensors])
    values = typical_sizes(needed, {var.name: known[var.name] for var in needed if var.name in known})
    labels = expected_labels(program, stages_as_written(program.outputs), {**sizes, **values}) if program else {}
    arrays = [labels.get(name) if data is None else data for name, (_, data) in zip(given, tensors, strict=True)]

    def made_up(position: int, limit: int | None) -> HostArray:
        shape = tuple(value_of(extent, values) for extent in extents(tensors[position].spec))
        return random_array(shape, kernel.inputs[position].dtype, position, limit)

    def attempt(limit: int | None) -> Stopwatch:
        inputs = [place(kernel, made_up(n, limit) if x is None else aligned_copy(x)) for n, x in enumerate(arrays)]
        result = kernel(*inputs, sizes=sizes)
        return Stopwatch(kernel, inputs, result if isinstance(result, tuple) else [result], sizes)

    for limit in INTEGER_LIMITS[:-1]:
        with contextlib.suppress(Error):
            return attempt(limit)
    return attempt(INTEGER_LIMITS[-1])
