"""Loads and stores of up to 16 bytes at a time, as wide as the address's alignment and the mask allow."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilewright.codegen.ir import IMAGE_WIDTH, Address
from tilewright.codegen.opencl.values import Lanes, Writer
from tilewright.dsl.dtypes import FLOAT16
from tilewright.dsl.nodes import Expr

_WIDEST_BYTES = 16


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
        writer = self._writer
        if self._address.buffer.memory == "image":
            return [lane for run, _ in self._runs() for lane in self._from_image(run, name)]
        loaded = []
        for run, aligned in self._runs():
            kind = self._type + (str(len(run)) if len(run) > 1 else "")
            whole = self._read(run, aligned)
            conds = dict.fromkeys(self._conds[lane] for lane in run)
            if list(conds) != ["true"]:
                parts = [f"{self._conds[lane]} ? {self._element(lane)} : ({self._type})0" for lane in run]
                whole = f"{' & '.join(conds)} ? {whole} : ({kind})({', '.join(parts) if len(conds) > 1 else 0})"
            vector = writer.declare(kind, whole, name)
            loaded += [f"{vector}.s{lane:x}" for lane in range(len(run))] if len(run) > 1 else [vector]
        return loaded

    def store(self, value: Lanes) -> None:
        writer = self._writer
        for run, aligned in self._runs():
            whole = self._write(run, aligned, value)
            conds = dict.fromkeys(self._conds[lane] for lane in run)
            writer.do(whole if list(conds) == ["true"] else f"if ({' & '.join(conds)}) {whole}")
            if len(conds) > 1:
                with writer.braces("else"):
                    for lane in run:
                        writer.do(f"if ({self._conds[lane]}) {self._element(lane)} = {value[lane]};")

    def _place(self, lane: int) -> tuple[str, int]:
        gathers = len(self._bases) > 1
        return self._bases[lane * gathers], self._address.displacement + (0 if gathers else lane)

    def _pointer(self, lane: int) -> str:
        base, displacement = self._place(lane)
        return f"{self._start} + {base}" + (f" + {displacement}" if displacement else "")

    def _element(self, lane: int) -> str:
        base, displacement = self._place(lane)
        if base.isdecimal():
            return f"{self._start}[{int(base) + displacement}]"
        return f"({self._start} + {base})[{displacement}]" if displacement else f"{self._start}[{base}]"

    def _runs(self) -> Iterator[tuple[range, bool]]:
        """The lanes that move together, and whether they are aligned to their size."""
        buffer = self._address.buffer
        widest = 1 if buffer.memory == "private" or len(self._bases) > 1 else _WIDEST_BYTES // buffer.dtype.itemsize
        in_image = buffer.memory == "image"
        widest = min(widest, 4) if in_image else widest
        first = 0
        while first < len(self._conds):
            count = min(widest, 1 << (len(self._conds) - first).bit_length() - 1)
            while count > 1 and "false" in self._conds[first : first + count]:
                count //= 2
            alignment = math.gcd(self._address.multiple, first, count)
            if alignment > 1 or in_image or len(set(self._conds[first : first + count])) > 1:
                count = alignment
            yield range(first, first + count), count == alignment
            first += count

    def _aligned(self, run: range) -> tuple[str, str]:
        """The run as one object, and its type. Compilers split vectors of over four lanes, so those go as words."""
        buffer = self._address.buffer
        kind = f"{self._type}{len(run)}" if len(run) <= 4 else f"uint{len(run) * buffer.dtype.itemsize // 4}"
        return f"*({'__local' if buffer.memory == 'local' else '__global'} {kind} *)({self._pointer(run.start)})", kind

    def _read(self, run: range, aligned: bool) -> str:
        if len(run) == 1:
            return self._element(run.start)
        if not aligned:
            return f"vload{len(run)}(0, {self._pointer(run.start)})"
        place = self._aligned(run)[0]
        return place if len(run) <= 4 else f"as_{self._type}{len(run)}({place})"

    def _write(self, run: range, aligned: bool, value: Lanes) -> str:
        if len(run) == 1:
            return f"{self._element(run.start)} = {value[run.start]};"
        vector = f"({self._type}{len(run)})({', '.join(value[run.start : run.stop])})"
        if not aligned:
            return f"vstore{len(run)}({vector}, 0, {self._pointer(run.start)});"
        place, kind = self._aligned(run)
        return f"{place} = {vector if len(run) <= 4 else f'as_{kind}({vector})'};"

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
