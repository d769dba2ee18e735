"""Guards against faults of PoCL's compiler. Code for any device may come to run there; other drivers see none of them.

PoCL 3 copies the rest of a kernel for each way out of a block whose barriers may be skipped, and sends all items the
way that the first one takes. So such a block has to end in a barrier, and one after it keeps LLVM from drawing later
code into it.
"""

from __future__ import annotations

from tilewright.codegen import ir

# On LLVM 15 it may restart the counter for the rest of a vectorised loop.
LOOP_GUARD = """#ifdef POCL_DEVICE_ADDRESS_BITS
#define for _Pragma("clang loop vectorize(disable)") for
#endif"""
REJOIN = "TW_REJOIN"
REJOIN_MACRO = f"""#ifdef POCL_DEVICE_ADDRESS_BITS
#define {REJOIN} barrier(CLK_LOCAL_MEM_FENCE)
#else
#define {REJOIN}
#endif"""


def rejoins_at_end(block: ir.Block, owner: ir.For | ir.If) -> bool:
    """Whether `block`, which is a body of `owner`, needs a last barrier."""
    if not (_may_skip(owner) and _has_barrier(block)):
        return False
    return not (_is_barrier(block[-1]) or rejoins_after(block, len(block) - 1))


def rejoins_after(block: ir.Block, position: int) -> bool:
    """Neighbours under one condition rejoin once, so that LLVM merges them: each that is left doubles PoCL's work."""
    statement, following = block[position], block[position + 1 : position + 2]
    if not (_may_skip(statement) and _has_barrier((statement,))):
        return False
    return not (isinstance(statement, ir.If) and _has_barrier(following) and _is_under(following[0], statement))


def _is_under(statement: ir.Statement, branch: ir.If) -> bool:
    return isinstance(statement, ir.If) and statement.cond is branch.cond


def _may_skip(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.For):
        return ir.constant_lanes(statement.start) is None or ir.constant_lanes(statement.stop) is None
    return isinstance(statement, ir.If)


def _has_barrier(block: ir.Block) -> bool:
    return any(map(_is_barrier, ir.statements(block)))


def _is_barrier(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Barrier) and not statement.in_warp
