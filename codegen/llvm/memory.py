"""Loads and stores, in the form that suits the mask, the lane count and the CPU. Only element alignment is assumed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from tilewright.codegen.ir import Address, constant_lanes, splat
from tilewright.codegen.llvm.gather import load_by_lanes
from tilewright.codegen.llvm.values import I32, POINTER, VOID, Builder, Type, Value, constant, type_of, zero
from tilewright.dsl.conditions import TRUE
from tilewright.dsl.dtypes import BOOL, UINT8
from tilewright.dsl.nodes import Expr

# LLVM compares every pair of stores in a loop, in search of a forwarding that we never need: seconds, for one tile that
# is stored lane by lane. The pass cannot be left out, but it gives up on a loop that has a volatile store.
_STORES_PER_VOLATILE = 48


class Access:
    """One load or store of `lanes` elements. `start` points to the address's buffer."""

    def __init__(self, builder: Builder, start: Value, address: Address, lanes: int, mask: Expr | None) -> None:
        self._builder = builder
        dtype = address.buffer.dtype
        self._size = dtype.itemsize
        self._type = type_of(UINT8 if dtype == BOOL else dtype, lanes)
        self._mask = splat(TRUE, lanes) if mask is None else mask
        self._masks_store_slowly = "avx512f" not in builder.target.features  # tens of cycles on AMD
        self._elements = address.buffer.size.constant
        self._private = address.buffer.may_be_registers
        self._origin = self._advance(start, builder.value(address.origin)) if address.origin else start
        self._offsets, self._displacement = builder.value(address.base), address.displacement
        self.pointer = self._advance(self._advance(self._origin, self._offsets), address.displacement)

    def load(self) -> Value:
        builder, kind = self._builder, self._type
        if self.pointer.type != POINTER:
            return self._gather(builder.value(splat(self._mask, kind.lanes)))
        if known := constant_lanes(self._mask):
            return self._load_lanes(self.pointer, known * (kind.lanes // len(known)))
        mask = builder.value(self._mask)
        if mask.type.lanes == 1:
            return self._load_lanes(builder.select(mask, self.pointer, self._zeros()), [True] * kind.lanes)
        if builder.target.has_masks(self._size):
            return self._masked_load(self.pointer, mask)
        # LLVM will branch on every lane, so most iterations should get by with one test.
        return self._branch(
            builder.reduce("and", mask),
            lambda: self._plain_load(self.pointer, kind),
            lambda: self._masked_load(self.pointer, mask),
        )

    def store(self, value: Value) -> None:
        builder, kind = self._builder, self._type
        if value.type.element == "i1":
            value = builder.convert("zext", value, "i8")
        assert value.type == kind, (value, kind)
        if self.pointer.type != POINTER:
            mask = builder.value(splat(self._mask, kind.lanes))
            name = f"llvm.masked.scatter.{kind.suffix}.{self.pointer.type.suffix}"
            builder.call(VOID, name, value, self.pointer, Value(I32, str(self._size)), mask)
        elif known := constant_lanes(self._mask):
            self._store_lanes(value, known * (kind.lanes // len(known)))
        elif (mask := builder.value(self._mask)).type.lanes == 1:
            self._branch(mask, lambda: self._store_lanes(value, [True] * kind.lanes), lambda: None)
        elif builder.target.has_masks(self._size) and not self._masks_store_slowly:
            self._masked_store(value, mask)
        else:
            every = builder.reduce("and", mask)
            self._branch(every, lambda: self._plain_store(self.pointer, value), lambda: self._masked_store(value, mask))

    def _zeros(self) -> Value:
        name = f"@tw.zeros.{self._type.suffix}"
        self._builder.declarations[f"{name} = private constant {zero(self._type)}"] = None
        return Value(POINTER, name)

    def _gather(self, mask: Value) -> Value:
        builder, kind, offsets = self._builder, self._type, self._offsets
        if builder.target.can.gathers and self._size >= 4:
            name = f"llvm.masked.gather.{kind.suffix}.{self.pointer.type.suffix}"
            return builder.call(kind, name, self.pointer, Value(I32, str(self._size)), mask, zero(kind))
        # LLVM would branch on every lane. Instead, those that are masked read the origin, or zeros if all are.
        moved = Value(offsets.type, f"splat ({offsets.type.element} {self._displacement})")
        offsets = builder.select(mask, builder.make(offsets.type, f"add {offsets}, {moved.name}"), zero(offsets.type))
        origin = builder.select(builder.reduce("or", mask), self._origin, self._zeros())
        return builder.select(mask, load_by_lanes(builder, kind, origin, offsets, self._elements), zero(kind))

    def _advance(self, pointer: Value, elements: Value | int) -> Value:
        """Never `inbounds`: a masked access may start outside its buffer."""
        if isinstance(elements, int):
            elements = Value(Type("i64"), str(elements))
        if elements.name == "0":
            return pointer
        kind = Type("ptr", max(pointer.type.lanes, elements.type.lanes))
        return self._builder.make(kind, f"getelementptr {self._type.element}, {pointer}, {elements}")

    def _pieces(self, active: Sequence[bool], *, storing: bool) -> list[range] | None:
        """Runs of lanes to access without a mask, or None if one masked access is better."""
        target = self._builder.target
        if all(active) and (self._private or len(active).bit_count() == 1):
            return [range(len(active))]
        pieces = []
        for on, run in itertools.groupby(range(len(active)), active.__getitem__):
            lanes = list(run)
            while on and lanes:
                count = 1 << len(lanes).bit_length() - 1
                pieces.append(range(lanes[0], lanes[0] + count))
                lanes = lanes[count:]
        if self._private or not target.has_masks(self._size):  # a masked access would keep a tile out of registers
            return pieces
        partial = [piece for piece in pieces if len(piece) * self._size < target.vector_bytes]
        return pieces if len(partial) <= (4 if storing and self._masks_store_slowly else 1) else None

    def _load_lanes(self, pointer: Value, active: Sequence[bool]) -> Value:
        pieces = self._pieces(active, storing=False)
        if pieces is None:
            return self._masked_load(pointer, constant(active, BOOL))
        element = self._type.element
        parts = [self._plain_load(self._advance(pointer, run.start), Type(element, len(run))) for run in pieces]
        loaded = itertools.count(len(active))
        picks = [next(loaded) if on else lane for lane, on in enumerate(active)]
        return self._builder.shuffle([zero(self._type), *parts], picks)

    def _store_lanes(self, value: Value, active: Sequence[bool]) -> None:
        pieces = self._pieces(active, storing=True)
        if pieces is None:
            self._masked_store(value, constant(active, BOOL))
        for run in pieces or ():
            self._plain_store(self._advance(self.pointer, run.start), self._builder.shuffle([value], run))

    def _plain_load(self, pointer: Value, kind: Type) -> Value:
        return self._builder.make(kind, f"load {kind}, {pointer}, align {self._size}")

    def _plain_store(self, pointer: Value, value: Value) -> None:
        is_marked = not self._private and next(self._builder.stores) % _STORES_PER_VOLATILE == 0
        self._builder.do(f"store {'volatile ' * is_marked}{value}, {pointer}, align {self._size}")

    def _padded(self, value: Value) -> Value:
        """With zeros up to a power of two lanes, the only counts that LLVM has masked instructions for."""
        lanes = value.type.lanes
        return self._builder.shuffle([value, zero(value.type)], range(1 << (lanes - 1).bit_length()))

    def _masked_load(self, pointer: Value, mask: Value) -> Value:
        mask = self._padded(mask)
        kind = mask.type.of(self._type.element)
        name = f"llvm.masked.load.{kind.suffix}.p0"
        loaded = self._builder.call(kind, name, pointer, Value(I32, str(self._size)), mask, zero(kind))
        return self._builder.shuffle([loaded], range(self._type.lanes))

    def _masked_store(self, value: Value, mask: Value) -> None:
        value = self._padded(value)
        name = f"llvm.masked.store.{value.type.suffix}.p0"
        self._builder.call(VOID, name, value, self.pointer, Value(I32, str(self._size)), self._padded(mask))

    def _branch(self, cond: Value, *sides: Callable[[], Value | None]) -> Value:
        builder = self._builder
        then, otherwise, end = builder.fresh("whole"), builder.fresh("partial"), builder.fresh("accessed")
        builder.do(f"br {cond}, label {then}, label {otherwise}")
        results = []
        for label, side in zip((then, otherwise), sides, strict=True):
            builder.start(label)
            if result := side():
                results.append(f"[{result.name}, {label}]")
            builder.do(f"br label {end}")
        builder.start(end)
        return builder.make(self._type, f"phi {self._type} {', '.join(results)}") if results else Value(VOID, "")
