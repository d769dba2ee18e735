"""Kernels that this CPU cannot run, exported to C and called under qemu."""

import mmap
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

import tilewright as tw
from tests.c_programs import build, environment_of
from tilewright.export import export
from tilewright.runtime.kernel import artifact_of

FIRST_FAILED_CHECK = 100

MAIN = """#include "emulated.h"
#include "fuzzed.h"
int main(int argc, char **argv) {{
    (void)argc;
    printf("%d", read_arguments(argv) ? fuzzed({dense}) : fuzzed_strided({strided}, NULL));
}}
"""


class Emulated:
    """Called like the kernel. Arrays end at a guard page in one call, and start at one in the next."""

    def __init__(self, kernel, target):
        self.temporary, self.at_end = tempfile.TemporaryDirectory(), False
        self.folder, signature = Path(self.temporary.name), artifact_of(kernel).signature
        self.sizes = [var.name for var in signature.sizes]
        self.in_place = {each.output: each.input for each in artifact_of(kernel).in_place}
        kernel.save(self.folder / "fuzzed.twk")
        export(self.folder / "fuzzed.twk", self.folder, "fuzzed")
        numbers = range(len(signature.inputs) + len(signature.outputs))
        sizes = [f"sizes[{n}]" for n in range(len(self.sizes))]
        dense, strided = ([form.format(n) for n in numbers] for form in ("arrays[{0}]", "arrays[{0}], strides[{0}]"))
        (self.folder / "main.c").write_text(
            MAIN.format(dense=", ".join(dense + sizes), strided=", ".join(strided + sizes))
        )
        self.command = build(self.folder, self.folder / "main.c", target, emulated_cpu="max")

    def __call__(self, *inputs, out, sizes):
        self.at_end = not self.at_end
        given = [*inputs, *(out if isinstance(out, tuple) else [out])]
        words, copies = [len(self.sizes), *[sizes[name] for name in self.sizes], len(given)], []
        for number, array in enumerate(given):
            source = self.in_place.get(number, number)
            first = source if given[source] is array else number
            copy, offset = self._in_file(str(number), array)
            words += [first, number, offset, array.ndim, *[stride // array.itemsize for stride in copy.strides]]
            copies.append(copies[first] if first < number else copy)
        words.append(int(all(copy.flags.c_contiguous for copy in copies)))
        command = [*map(str, self.command + words)]
        done = subprocess.run(command, capture_output=True, cwd=self.folder, env=environment_of(True), timeout=300)
        assert done.returncode == 0, f"the emulated program ended with {done.returncode}: {done.stderr}"
        if int(done.stdout) >= FIRST_FAILED_CHECK:
            raise tw.Error(f"status {int(done.stdout)}")
        assert int(done.stdout) == 0, f"status {int(done.stdout)}"
        for array, copy in zip(given, copies, strict=True):  # inputs too, which shows any that was written
            if array.flags.writeable:
                array[...] = copy

    def _in_file(self, name, array):
        """A copy with the same strides, if C takes those, and the offset of its first element."""
        like = array if array.size and array.strides[-1:] == (array.itemsize,) else np.empty(array.shape, array.dtype)
        low, high = byte_bounds(like) if array.size else (like.ctypes.data,) * 2
        size = max(-(-(high - low) // mmap.PAGESIZE), 1) * mmap.PAGESIZE
        offset = like.ctypes.data - low + (size - (high - low) if self.at_end else 0)
        memory = np.memmap(self.folder / name, np.uint8, "w+", shape=size)
        copy = np.ndarray(array.shape, array.dtype, memory, offset, like.strides)
        copy[...] = array
        return copy, offset
