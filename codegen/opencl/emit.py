"""A legal module as OpenCL C 1.2: a kernel for each step, and how to launch it."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import assert_never

from tilewright.codegen import ir
from tilewright.codegen.opencl import nvidia, pocl
from tilewright.codegen.opencl.atomics import FLOAT_UPDATES, atomic_update
from tilewright.codegen.opencl.memory import Access
from tilewright.codegen.opencl.overlapped import HOPPER_GUARD, write_overlapped
from tilewright.codegen.opencl.values import PREAMBLES, Writer, identifier, is_call
from tilewright.codegen.unwritten import arrays_to_clear
from tilewright.dsl.dtypes import BOOL
from tilewright.dsl.index import ONE, Index
from tilewright.dsl.nodes import Expr
from tilewright.runtime.artifact import HOPPER_MARK, Launch, OpenClCode
from tilewright.runtime.targets import OpenClTarget

_NAME_BEFORE_SERIAL = re.compile(r"\b[a-z][a-z0-9_]*(?=_\d+\b)")
# In the keyword's other spelling, so that `__kernel` still occurs once for each different step.
_NARROW_START = "// The same, with 32-bit indices.\nkernel"


def emit_opencl(module: ir.Module, target: OpenClTarget) -> OpenClCode:
    names: dict[str, str] = {}  # by text without names, so that equal steps share a kernel
    kernels, launches = [], []
    images: set[int] = set()
    defined: dict[int, tuple[_Kernel, str]] = {}  # by body
    for number, step in enumerate(module.steps + module.narrow_steps):
        if id(step.body) not in defined:
            kernel = _Kernel(target)
            defined[id(step.body)] = kernel, kernel.define(step, module)
        kernel, text = defined[id(step.body)]
        size = step.grid.group_size if step.grid else 1
        new_name = identifier(f"{module.name} {step.name}", len(names))
        name = names.setdefault(f"{size}{_NAME_BEFORE_SERIAL.sub('', text)}", new_name)
        if name == new_name:
            start = "__kernel" if number < len(module.steps) else _NARROW_START
            kernels.append(f"{start} __attribute__((reqd_work_group_size({size}, 1, 1)))\nvoid {name}{text}")
        buffers = {step.position_of(buffer).offset: buffer for buffer, _ in kernel.arguments.values()}
        launches.append(Launch(name, tuple(buffers), kernel.checks, step.grid.groups if step.grid else ONE, size))
        images.update(place - module.first_constant for place, buffer in buffers.items() if buffer.memory == "image")
    body = "\n\n".join(kernels)
    preamble = [text for word, text in (PREAMBLES | FLOAT_UPDATES).items() if re.search(rf"\b{word}\d*\b", body)]
    preamble += [pocl.LOOP_GUARD] if "for (" in body else []
    preamble += [pocl.REJOIN_MACRO] if pocl.REJOIN in body else []
    preamble += [HOPPER_GUARD] if HOPPER_MARK in body else []
    source = "\n".join(["#pragma OPENCL FP_CONTRACT OFF", *preamble, "", body, ""])
    wide, narrow = tuple(launches[: len(module.steps)]), launches[len(module.steps) :]
    assert all(replace(a, kernel=b.kernel) == b for a, b in zip(wide, narrow, strict=False)), "their arguments differ"
    narrow_names = tuple(launch.kernel for launch in narrow)
    return OpenClCode(target, source, wide, module.temporaries, frozenset(images), narrow_names, module.reach)


class _Kernel(Writer):
    def __init__(self, target: OpenClTarget) -> None:
        super().__init__(target)
        self.arguments: dict[Index, tuple[ir.Buffer, str]] = {}  # by position
        self.checks = False
        self._allocated: dict[ir.Buffer, str] = {}
        self._cleared: set[ir.Buffer] = set()
        self._local_arrays: list[str] = []  # OpenCL allows these only at the top of a kernel

    def define(self, step: ir.Step, module: ir.Module) -> str:
        """The parameters and the body."""
        self._cleared = arrays_to_clear(step.body, is_call)
        self.values.update({temp: [self.fresh(temp.name)] for _, temp in module.sizes})
        if step.grid:
            for temp, source in ((step.grid.group, "get_group_id(0)"), (step.grid.item, "get_local_id(0)")):
                self.values[temp] = [self.declare(self.type_of(temp.dtype), source, temp.name)]
        self._statements(step.body)
        parameters = [self._parameter(buffer, name) for buffer, name in self.arguments.values()]
        parameters += ["__global int *tw_failure"] * self.checks
        parameters += [f"long {self.scalar(temp)}" for _, temp in module.sizes]
        return "\n".join([f"({', '.join(parameters)}) {{", *self._local_arrays, *self.lines, "}"])

    def _parameter(self, buffer: ir.Buffer, name: str) -> str:
        if buffer.memory == "image":
            return f"__read_only image2d_t {name}"
        read_only = buffer.memory in ("input", "constant")
        return f"__global {'const ' * read_only}{self.stored_type(buffer.dtype)} *restrict {name}"

    def _access(self, address: ir.Address, lanes: int, mask: Expr | None) -> Access:
        buffer = address.buffer
        if buffer.memory in ("local", "private"):
            return Access(self, self._allocated[buffer], address, lanes, mask)
        if buffer.position not in self.arguments:
            self.arguments[buffer.position] = buffer, self.fresh(buffer.name)
        return Access(self, self.arguments[buffer.position][1], address, lanes, mask)

    def _statements(self, block: ir.Block, owner: ir.For | ir.If | None = None) -> None:
        for position, statement in enumerate(block):
            self._statement(statement)
            if pocl.rejoins_after(block, position):
                self.do(f"{pocl.REJOIN};")
        if owner and pocl.rejoins_at_end(block, owner):
            self.do(f"{pocl.REJOIN};")

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(target, value):
                self.values[target] = self.value(value)
            case ir.Load(target, address, mask):
                lanes = self._access(address, target.lanes, mask).load(target.name)
                as_bool = target.dtype == BOOL
                self.values[target] = [self.declare("bool", f"{lane} != 0") for lane in lanes] if as_bool else lanes
            case ir.Store(address, value, mask):
                lanes = [f"(uchar){lane}" if value.dtype == BOOL else lane for lane in self.value(value)]
                self._access(address, value.lanes, mask).store(lanes)
            case ir.Atomic(op, address, value, mask):
                pointer = self._access(address, 1, None).pointer(0)
                update = atomic_update(op, value.dtype, pointer, self.scalar(value), self.target.can.wide_atomics)
                self.do(f"if ({self.scalar(mask)}) {update}")
            case ir.For(counter, start, stop, body):
                name, first, last = self.fresh(counter.name), self.scalar(start), self.scalar(stop)
                kind = self.type_of(counter.dtype)
                if self.target.nvidia_capability and nvidia.hides_start(statement):
                    first = nvidia.hidden(first, kind)
                with self.braces(f"for ({kind} {name} = {first}; {name} < {last}; {name}++)"):
                    self.values[counter] = [name]
                    self._statements(body, statement)
                    if statement.interruptible and self.checks:
                        self.do("if (*(volatile __global int *)tw_failure) break;")
            case ir.If(cond, then, otherwise):
                with self.braces(f"if ({self.scalar(cond)})"):
                    self._statements(then, statement)
                if otherwise:
                    with self.braces("else"):
                        self._statements(otherwise, statement)
            case ir.Allocate(buffer):
                self._allocate(buffer)
            case ir.Barrier():
                self.do(nvidia.WARP_BARRIER if statement.in_warp else "barrier(CLK_LOCAL_MEM_FENCE);")
            case ir.Instruction() | ir.Multiply():
                write_overlapped(statement, self, lambda address: self._access(address, 1, None))
            case ir.Check():
                self._check(statement)
            case ir.Prefetch():
                pass  # other work-items hide the wait, and OpenCL's own hint may not point outside a buffer
            case _:
                assert_never(statement)

    def _check(self, check: ir.Check) -> None:
        """Only the work-item that sets the code writes the value."""
        self.checks, lanes = True, self.value(check.failed)
        failed, claim = " | ".join(dict.fromkeys(lanes)), f"atomic_cmpxchg(tw_failure, 0, {check.code})"
        if check.value is None:
            self.do(f"if ({failed}) {claim};")
            return
        with self.braces(f"if (({failed}) && !{claim})"):
            for lane, bits in dict.fromkeys(zip(lanes, self.value(check.value), strict=True)):
                self.do(f"if ({lane}) ((__global long *)tw_failure)[1] = {bits};")

    def _allocate(self, buffer: ir.Buffer) -> None:
        if buffer.memory == "local" and buffer in self._allocated:
            return
        self._allocated[buffer] = name = self.fresh(buffer.name)
        array = f"{self.stored_type(buffer.dtype)} {name}[{max(buffer.size.offset, 1)}]"
        if buffer.memory == "local":
            self._local_arrays.append(f"    __local {array} __attribute__((aligned({8 * buffer.swizzle or 16})));")
        else:
            start = " = {0}" if buffer in self._cleared else ""
            self.do(f"volatile {array}{start};" if buffer.spilled and self.target.is_gpu else f"{array}{start};")
