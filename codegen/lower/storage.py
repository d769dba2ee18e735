"""Where each array lives. Scratch memory is handed out by lifetime, so that stages share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.codegen import ir
from tilewright.dsl.expr import Array
from tilewright.dsl.index import ONE, ZERO, Index, Var, as_index, ceil_div, fresh_var, maximum, product
from tilewright.dsl.simplify import simplify_index
from tilewright.dsl.stages import Graph
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import estimate
from tilewright.runtime.capabilities import Capabilities
from tilewright.schedules.plan.arrays import Image, Local, Packed, Shared, Spilled, Swizzled, dense_strides
from tilewright.schedules.plan.constants import as_texels

_CPU_STACK_BYTES = 16 * 1024  # for one array: small against the stack of any thread that may call a kernel
_CPU_FRAME_BYTES = 64 * 1024  # for all those of a step that are too large to end up in registers
_GPU_PRIVATE_BYTES = 4096


@dataclass(frozen=True)
class Storage:
    buffer: ir.Buffer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    start: Index = ZERO
    dense: bool = True
    covers_loops: bool = False  # no iteration can index outside it, so its reads need no check

    def offset(self, at: Sequence[Index]) -> Index:
        return sum((index * stride for index, stride in zip(at, self.strides, strict=True)), self.start)


@dataclass
class _Slot:
    size: Index = ZERO  # bytes
    position: Var = field(default_factory=lambda: fresh_var("slot"))
    in_use: bool = False


class Memory:
    """Buffers in shared scratch are given a placeholder position, which `finish` resolves."""

    def __init__(self, graph: Graph, can: Capabilities) -> None:
        self.facts, self._work_groups, strided = graph.facts, can.work_groups, not graph.dense
        self.constants: list[Constant] = []
        self.stride_vars: list[Var] = []
        self.worker_bytes = ZERO
        self._arguments = len(graph.inputs) + len(graph.outputs)
        self._storage: dict[Array, Storage] = {}
        self._slots: list[_Slot] = []
        self._copies: dict[Array, Index] = {}  # of each array in shared scratch
        self._held: dict[Array, _Slot] = {}
        self._worker_used, self._frame_used = ZERO, 0
        for position, array in enumerate([*graph.inputs, *graph.outputs]):
            strides = dense_strides(array.shape)
            if strided:
                own = [fresh_var(f"{array.name}_stride{dim}") for dim in range(len(array.shape))]
                self.stride_vars += own
                strides = (*[var.index for var in own[:-1]], ONE)[: len(own)]
            memory: ir.Memory = "input" if position < len(graph.inputs) else "output"
            buffer = ir.Buffer(array.name, array.dtype, product(array.shape), memory, as_index(position))
            self._storage[array] = Storage(buffer, array.shape, strides, dense=not strided)

    def take(self, arrays: Sequence[Array]) -> None:
        """As the buffers of a call, for a stage that is compiled by itself."""
        for position, array in enumerate(arrays):
            self._place(array, "input", as_index(position))

    def __getitem__(self, array: Array) -> Storage:
        if array not in self._storage:
            if isinstance(array, Constant):
                is_image = isinstance(array, Image)
                self._place(array, "image" if is_image else "constant", as_index(self._arguments + len(self.constants)))
                self.constants.append(as_texels(array) if is_image else array)
            else:
                self._share(array)
        return self._storage[array]

    def _place(
        self, array: Array, memory: ir.Memory, position: Index, copies: Index = ONE, copy: Index = ZERO
    ) -> Storage:
        size = as_index(array.data.size) if isinstance(array, Constant) else product(array.shape)
        swizzle = array.row_bytes if isinstance(array, Swizzled) else 0
        buffer = ir.Buffer(
            array.name, array.dtype, size * copies, memory, position, isinstance(array, Spilled), swizzle
        )
        strides = array.strides if isinstance(array, Packed) and array.strides else dense_strides(array.shape)
        covers = isinstance(array, Packed) or isinstance(array, Local) and array.covers_loops
        self._storage[array] = Storage(buffer, array.shape, strides, size * copy, True, covers)
        return self._storage[array]

    def _bytes(self, array: Array, copies: Index = ONE) -> Index:
        return ceil_div(product(array.shape) * copies * array.dtype.itemsize, 64) * 64

    def _share(self, array: Array, copies: Index = ONE, copy: Index = ZERO) -> Storage:
        size = self._bytes(array, copies)
        free = [slot for slot in self._slots if not slot.in_use]
        slot = self._held.get(array) or min(free, key=lambda s: abs(estimate(s.size) - estimate(size)), default=None)
        if slot is None:
            self._slots.append(slot := _Slot())
        slot.size, slot.in_use = simplify_index(maximum(slot.size, size), self.facts), True
        self._held[array] = slot
        self._copies[array] = copies
        return self._place(array, "scratch", slot.position.index, copies, copy)

    def like(self, array: Array, model: Array) -> tuple[ir.Buffer, ir.Buffer] | None:
        """For a step that runs the code of an equal one: the buffer of `model` there, and that of `array` here."""
        known = self._storage.get(model)
        if known is None or known.buffer.memory in ("private", "local", "worker"):
            return None
        is_new = known.buffer.memory == "scratch" and array not in self._storage
        return known.buffer, (self._share(array, self._copies[model]) if is_new else self[array]).buffer

    def declare(self, array: Local, threaded: bool, items: Index, item: Index) -> Storage:
        """Storage for one iteration of a loop. If a GPU's registers cannot hold it, `item` of `items` gets a part."""
        if isinstance(array, Shared):
            return self._storage.get(array) or self._place(array, "local", ZERO)
        size = product(array.shape) * array.dtype.itemsize
        if not size.terms and self._claim_private(size.offset):
            return self._place(array, "private", ZERO)
        if not threaded:
            return self._share(array, items, item)
        if array not in self._storage or self[array].buffer.memory != "worker":  # the versions of a loop share it
            self._place(array, "worker", self._worker_used)
            self._worker_used += self._bytes(array)
            self.worker_bytes = simplify_index(maximum(self.worker_bytes, self._worker_used), self.facts)
        return self._storage[array]

    def _claim_private(self, size: int) -> bool:
        if self._work_groups:
            return size <= _GPU_PRIVATE_BYTES
        on_stack = size if size > ir.REGISTER_FILE_BYTES else 0
        fits = size <= _CPU_STACK_BYTES and self._frame_used + on_stack <= _CPU_FRAME_BYTES
        self._frame_used += on_stack if fits else 0
        return fits

    def end_step(self, still_needed: set[Array]) -> None:
        self._worker_used, self._frame_used = ZERO, 0
        for array in self._held.keys() - still_needed:
            self._held.pop(array).in_use = False

    def finish(self) -> tuple[dict[Index, Index], tuple[Index, ...]]:
        """The real position for each placeholder, and the size of each slot."""
        sizes = tuple(slot.size for slot in self._slots)
        first = self._arguments + len(self.constants)
        positions = {
            slot.position.index: as_index(first + n) if self._work_groups else sum(sizes[:n], ZERO)
            for n, slot in enumerate(self._slots)
        }
        return positions, sizes
