"""Loads and stores of up to 16 bytes at a time, as wide as the address's alignment and the mask allow."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilewright.codegen.ir import Address
from tilewright.codegen.opencl import nvidia
from tilewright.codegen.opencl.values import Lanes, Writer
from tilewright.dsl.dtypes import FLOAT16
from tilewright.dsl.nodes import Expr
from tilewright.runtime.targets import ACCESS_BYTES, IMAGE_WIDTH


class Access:
    """One load or store of `lanes` elements. `start` is the name of the address's buffer."""

    def __init__(self, writer: Writer, start: str, address: Address, lanes: int, mask: Expr | None) -> None:
        self._writer = writer
        self._start = start
        self._address = address
        self._type = writer.stored_type(address.buffer.dtype)
        self._bases = writer.value(address.base)
        conds = ["true"] if mask is None else writer.value(mask)
        self._conds = conds * (lanes // len(conds))

    def load(self, name: str) -> Lanes:
        if self._address.buffer.memory == "image":
            return [lane for run, _ in self._runs() for lane in self._from_image(run, name)]
        return [lane for run, aligned in self._runs() for lane in self._load_run(run, aligned, name)]

    def store(self, value: Lanes) -> None:
        writer = self._writer
        for run, aligned in self._runs():
            whole = self._write(run, aligned, value)
            conds = dict.fromkeys(self._conds[lane] for lane in run)
            writer.do(whole if list(conds) == ["true"] else f"if ({' & '.join(conds)}) {whole}")
            if len(conds) > 1:
                with writer.braces("else"):
                    for lane in run:
                        writer.do(f"if ({self._conds[lane]}) {self.element(lane)} = {value[lane]};")

    def _place(self, lane: int) -> tuple[str, int]:
        gathers = len(self._bases) > 1
        return self._bases[lane * gathers], self._address.displacement + (0 if gathers else lane)

    def _split_place(self, lane: int) -> tuple[str, int]:
        """A displacement that is added to the pointer costs no instruction, but the base alone may lie outside the
        array. A compiler that knows the array's size takes that for impossible, and may drop the access."""
        base, displacement = self._place(lane)
        if self._address.buffer.swizzle:
            return self._swizzled(base, displacement), 0
        if self._writer.target.nvidia_capability and nvidia.hides_index(self._address):
            return f"({nvidia.hidden(f'{base} + {displacement}', 'int')})", 0
        if displacement and not base.isdecimal() and self._address.buffer.memory in ("private", "local"):
            return f"({base} + {displacement})", 0
        return base, displacement

    def _swizzled(self, base: str, displacement: int) -> str:
        """A piece's number in its row is xor-ed with the number of its line of 128 bytes, which repeats in 8 rows."""
        buffer = self._address.buffer
        size = buffer.dtype.itemsize
        far, near = divmod(displacement, 8 * buffer.swizzle // size)
        at = f"({base} + {near})"
        return (
            f"(({at} ^ ({at} >> 3 & {(buffer.swizzle - ACCESS_BYTES) // size})) + {far * 8 * buffer.swizzle // size})"
        )

    @property
    def corner(self) -> str:
        """A pointer to where the first element would be without a swizzle."""
        return f"{self._start} + ({self._bases[0]} + {self._address.displacement})"

    def pointer(self, lane: int) -> str:
        base, displacement = self._split_place(lane)
        return f"{self._start} + {base}" + (f" + {displacement}" if displacement else "")

    def element(self, lane: int) -> str:
        base, displacement = self._split_place(lane)
        if base.isdecimal():
            return f"{self._start}[{int(base) + displacement}]"
        return f"({self._start} + {base})[{displacement}]" if displacement else f"{self._start}[{base}]"

    def _runs(self) -> Iterator[tuple[range, bool]]:
        """The lanes that move together, and whether they are aligned to their size."""
        buffer = self._address.buffer
        widest = 1 if buffer.memory == "private" or len(self._bases) > 1 else ACCESS_BYTES // buffer.dtype.itemsize
        in_image = buffer.memory == "image"
        widest = min(widest, 4) if in_image else widest
        first = 0
        while first < len(self._conds):
            count = min(widest, 1 << (len(self._conds) - first).bit_length() - 1)
            while count > 1 and "false" in self._conds[first : first + count]:
                count //= 2
            alignment = math.gcd(self._address.multiple, first, count)
            if alignment > 1 or in_image or buffer.swizzle or len(set(self._conds[first : first + count])) > 1:
                count = alignment
            yield range(first, first + count), count == alignment
            first += count

    def _aligned(self, run: range, per_word: int) -> str:
        """Needs the buffer to start on a multiple of 16 bytes, which the runtime and exported hosts check.

        By C's rules a vector may alias its own kind of element, but a plain word may not alias narrower ones.
        """
        kind = f"tw_words{len(run) // per_word}" if per_word else self._kind(run, per_word)
        space = "__local" if self._address.buffer.memory == "local" else "__global"
        return f"*({space} {kind} *)({self.pointer(run.start)})"

    def _as_words(self, run: range, aligned: bool) -> int:
        """How many lanes share a 32-bit word, lowest first, or 0.

        Compilers split vectors of over four lanes, and NVIDIA's has mixed up the lanes of a masked ushort4.
        """
        per_word = 4 // self._address.buffer.dtype.itemsize
        return per_word if aligned and 1 < per_word <= len(run) else 0

    def _load_run(self, run: range, aligned: bool, name: str) -> Lanes:
        per_word, conds = self._as_words(run, aligned), dict.fromkeys(self._conds[lane] for lane in run)
        kind = self._kind(run, per_word)
        if len(run) == 1:
            whole = self.element(run.start)
        else:
            whole = self._aligned(run, per_word) if aligned else f"vload{len(run)}(0, {self.pointer(run.start)})"
        if list(conds) != ["true"]:
            parts = [f"({self._conds[lane]} ? {self.element(lane)} : ({self._type})0)" for lane in run]
            otherwise = self._vector(parts, per_word) if len(conds) > 1 else "0"
            whole = f"{' & '.join(conds)} ? {whole} : ({kind})({otherwise})"
        vector = self._writer.declare(kind, whole, name)
        count = len(run) // (per_word or 1)
        members = [f"{vector}.s{member:x}" for member in range(count)] if count > 1 else [vector]
        if not per_word:
            return members
        shifted = [f"{word} >> {bit}" for word in members for bit in range(0, 32, 32 // per_word)]
        return [self._writer.declare(self._type, f"({self._type})({text})", name) for text in shifted]

    def _kind(self, run: range, per_word: int) -> str:
        count = len(run) // (per_word or 1)
        return ("uint" if per_word else self._type) + str(count) * (count > 1)

    def _vector(self, lanes: Lanes, per_word: int) -> str:
        if per_word:
            narrow = "uchar" if per_word == 4 else "ushort"
            parts = [f"(uint)({narrow}){lane} << {at % per_word * 32 // per_word}" for at, lane in enumerate(lanes)]
            lanes = [" | ".join(parts[first : first + per_word]) for first in range(0, len(parts), per_word)]
        return ", ".join(lanes)

    def _write(self, run: range, aligned: bool, value: Lanes) -> str:
        if len(run) == 1:
            return f"{self.element(run.start)} = {value[run.start]};"
        per_word = self._as_words(run, aligned)
        kind = self._kind(run, per_word)
        vector = f"({kind})({self._vector(value[run.start : run.stop], per_word)})"
        if aligned:
            return f"{self._aligned(run, per_word)} = {vector};"
        return f"vstore{len(run)}({vector}, 0, {self.pointer(run.start)});"

    def _from_image(self, run: range, name: str) -> Lanes:
        """The run lies in one texel. An image may be read anywhere, so masks apply only afterwards."""
        writer = self._writer
        base, displacement = self._place(run.start)
        offset = writer.declare("uint", f"{base} + {displacement}", "offset")
        place = f"(int2)({offset} / 4 % {IMAGE_WIDTH}, {offset} / {4 * IMAGE_WIDTH})"
        texel = writer.declare("float4", f"read_imagef({self._start}, tw_sampler, {place})", name)
        narrow = "tw_narrow" if self._address.buffer.dtype == FLOAT16 else ""
        lanes = []
        for lane, cond in enumerate(self._conds[run.start : run.stop]):
            choices = [
                f"{offset} % 4 == {first} ? {texel}.s{first + lane} : " for first in range(0, 4 - len(run), len(run))
            ]
            value = f"{narrow}({''.join(choices)}{texel}.s{4 - len(run) + lane})"
            lanes.append(writer.declare(self._type, value if cond == "true" else f"{cond} ? {value} : 0", name))
        return lanes
