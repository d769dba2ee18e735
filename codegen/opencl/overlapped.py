"""NVIDIA's asynchronous copies and Hopper's `wgmma`, as inline PTX."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tilewright.codegen import ir
from tilewright.codegen.opencl.memory import Access
from tilewright.codegen.opencl.nvidia import matrix_type
from tilewright.codegen.opencl.values import Lanes, Writer
from tilewright.dsl.dtypes import FLOAT32, DType
from tilewright.dsl.nodes import Expr
from tilewright.runtime.artifact import HOPPER_MACRO, HOPPER_MARK
from tilewright.runtime.capabilities import WGMMA

HOPPER_GUARD = f"""#ifndef {HOPPER_MACRO}
#error "built as it is, this would skip its products, which are in comments: let Tilewright or its export build it"
#endif"""
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}

Locate = Callable[[ir.Address], Access]


def write_overlapped(statement: ir.Instruction | ir.Multiply, writer: Writer, locate: Locate) -> None:
    match statement:
        case ir.Multiply(products):
            _multiply(products, writer, locate)
        case ir.Instruction("fetch", (target, source), (exists,), (count,)):
            size = count * target.buffer.dtype.itemsize
            inputs = f'"r"((uint)(ulong)({locate(target).pointer(0)})), "l"({locate(source).pointer(0)})'
            inputs += f', "r"({writer.scalar(exists)} ? {size} : 0)'
            cache = "cg" if size == 16 else "ca"  # only 16 bytes can bypass L1
            writer.do(f'asm volatile("cp.async.{cache}.shared.global [%0], [%1], {size}, %2;" :: {inputs} : "memory");')
        case ir.Instruction("arrive", _, _, (pending,)):
            writer.do(f'asm volatile("cp.async.commit_group; cp.async.wait_group {pending};" ::: "memory");')
        case ir.Instruction("publish"):
            writer.do('asm volatile("fence.proxy.async.shared::cta;" ::: "memory");')
        case ir.Instruction("settle", totals, _, (pending,)):
            names = [locate(total).element(0) for total in totals]
            _write_hidden(writer, [f"wgmma.wait_group.sync.aligned {pending}"], names, [])
        case _:
            raise AssertionError(statement)


def _write_hidden(writer: Writer, instructions: Iterable[str], totals: Iterable[str], inputs: Iterable[str]) -> None:
    writer.do("asm volatile(")
    for instruction in instructions:
        writer.do(f'    "\\n{HOPPER_MARK} {instruction};"')
    outputs = ", ".join(f'"+f"({total})' for total in totals)
    writer.do(f'    "\\n" : {outputs} : {", ".join(inputs)} : "memory");')


def _descriptor(panel: ir.Panel, writer: Writer, locate: Locate) -> str:
    """In units of 16 bytes: the address, the step between blocks of columns, that between eight rows; and the mode."""
    buffer = panel.corner.buffer
    leading = panel.step * buffer.dtype.itemsize // 16 or 1
    low = f"((uint)(ulong)({locate(panel.corner).corner}) >> 4) + {leading << 16}U"
    high = 8 * buffer.swizzle // 16 | _SWIZZLE_MODES[buffer.swizzle] << 30
    return writer.declare("ulong", f"(ulong)({low}) | {high << 32}UL", "descriptor")


def _words(fragment: Expr, dtype: DType, writer: Writer) -> Lanes:
    """The four that hold it in `dtype`."""
    values, each, words = writer.value(fragment), fragment.lanes // 4, []
    if fragment.dtype != FLOAT32:
        return list(map("as_uint((ushort2)({}, {}))".format, values[::2], values[1::2]))
    conversion = "tf32.f32 %0, %1" if dtype == FLOAT32 else f"{matrix_type(dtype)}x2.f32 %0, %2, %1"
    for first in range(0, len(values), each):
        words.append(writer.declare("uint", "0", "fragment"))
        inputs = ", ".join(f'"f"({value})' for value in values[first : first + each])
        writer.do(f'asm("cvt.rn.{conversion};" : "=r"({words[-1]}) : {inputs});')
    return words


def _multiply(products: tuple[ir.Product, ...], writer: Writer, locate: Locate) -> None:
    """One statement, so that the compiler can move nothing in between, which would make each wait for the last."""
    totals = list(dict.fromkeys(total for product in products for total in product.totals))
    inputs: list[str] = []

    def operand(constraint: str, name: str) -> str:
        inputs.append(f'"{constraint}"({name})')
        return f"%{len(totals) + len(inputs) - 1}"

    instructions = []
    for product in products:
        left, right, dtype = product.left, product.right, product.right.corner.buffer.dtype
        if isinstance(left, ir.Panel):
            first, panels = operand("l", _descriptor(left, writer, locate)), [left, right]
        else:
            words = [operand("r", word) for word in _words(left, dtype, writer)]
            first, panels = f"{{{', '.join(words)}}}", [right]
        kind, columns = matrix_type(dtype), len(product.totals) // 2 * WGMMA.item_columns
        shape = f"m{WGMMA.rows}n{columns}k{WGMMA.depth_bytes // dtype.itemsize}.f32.{kind}.{kind}"
        registers = ", ".join(f"%{totals.index(total)}" for total in product.totals)
        flags = [int(product.adds), 1, 1, *[int(panel.step > 0) for panel in panels if dtype != FLOAT32]]
        operands = [f"{{{registers}}}", first, operand("l", _descriptor(right, writer, locate)), *map(str, flags)]
        instructions.append(f"wgmma.mma_async.sync.aligned.{shape} {', '.join(operands)}")
    batch = ["wgmma.fence.sync.aligned", *instructions, "wgmma.commit_group.sync.aligned"]
    _write_hidden(writer, batch, [locate(total).element(0) for total in totals], inputs)
