"""The loop IR that both emitters spell out. Every decision is already made: lanes, masks, index widths, memory.

Values are pure expressions: `Const`, `Call`, `Cast`, `Bitcast` and `Select` of the language, the conditions `TRUE`
and `FALSE`, and the nodes below. Operands have equal lanes, except that a `Select` may have a scalar condition; both of
its branches may be evaluated. Lanes are any positive number. Memory is touched only by statements, and bool is stored
as uint8. After `legalise`, a `Call` is one of:

    add sub mul            integers wrap; floats are IEEE, never contracted by the emitter
    offset_add offset_mul  signed integers that do not overflow, such as addresses
    quot rem               integers, rounding toward zero; the division never traps
    shl shr                the count is below the width; shr follows the sign
    min max                integers
    and or xor not         integers and bool
    lt le eq ne            only ne holds for NaN
    neg div abs sqrt floor ceil rint, and fma (a * b + c, fused where that is fast)
    exp expm1 log log1p tanh erf erfc sin cos atan2 rsqrt pow fmod    only those that the target's own library serves
    mma                    NVIDIA's mma.sync on a warp's fragments: 4 lanes of totals, then those of both operands
    exchange               a float32 of the item whose number in the warp differs in the bits of the second operand
    peak quick_exp2        on NVIDIA's cards: `maximum` with either zero for a tie; 2**x to 2 ulp, without denormals
    dot_u8s8 ...           int32 totals plus the dot product of two words: those of `dsl.dots` that the target has
    widen_s8 widen_u8      the two lowest bytes of an int32 as its two halves, on a CPU
    scale                  a * 2**b, for 16 lanes of float32 on AVX-512

float16 and bfloat16 are only moved, selected and bitcast; float16 is also cast to and from float32. Nothing is cast to
bool.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar, assert_never

from tilewright.dsl.conditions import FALSE, TRUE
from tilewright.dsl.dtypes import DType
from tilewright.dsl.expr import Call, Select, const, constant_value
from tilewright.dsl.index import Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.runtime.artifact import InPlace

_T = TypeVar("_T")
REGISTER_FILE_BYTES = 2048  # of the largest CPU

Memory: TypeAlias = Literal["input", "output", "constant", "image", "scratch", "worker", "local", "private"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat storage. `position` says which, or where, by kind of memory:

    input, output, constant, image   the place in the call's list of buffers; an image is a constant in an image2d_t
    scratch    CPU: a byte offset into shared scratch. OpenCL: the place in the list of buffers
    worker     CPU only: a byte offset into the running worker's scratch (worker 0 outside parallel loops)
    local      OpenCL only: shared by the work-group, of constant size
    private    registers or stack, of constant size, declared by `Allocate`
    """

    name: str
    dtype: DType
    size: Index  # elements
    memory: Memory
    position: Index
    spilled: bool = False  # private, but to be kept out of a GPU's registers
    swizzle: int = 0  # local: the bytes of the rows within which pieces of 16 bytes change places

    @property
    def may_be_registers(self) -> bool:
        """On a CPU. Each access to it must then touch just the elements that it needs."""
        return self.memory == "private" and self.size.offset * self.dtype.itemsize <= REGISTER_FILE_BYTES


@dataclass(eq=False)
class Temp(Expr):
    """A value with a name: a size, a stride, a loop counter or a loaded value. `name` is any text, `serial` unique."""

    name: str
    serial: int
    dtype: DType
    lanes: int


@dataclass(eq=False)
class Vector(Expr):
    """Constant lanes."""

    values: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._derive(self.values[0].dtype, len(self.values))


@dataclass(eq=False)
class Shuffle(Expr):
    """Lanes picked from `sources` laid end to end; -1 picks any value. Sources may differ in lanes, or be scalars.

    This is also broadcast, extraction, slicing and concatenation.
    """

    sources: tuple[Expr, ...]
    picks: tuple[int, ...]

    def __post_init__(self) -> None:
        self._derive(self.sources[0].dtype, len(self.picks))

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.sources

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Shuffle(tuple(operands), self.picks)


@dataclass(frozen=True)
class Address:
    """Element `base + displacement` of `buffer`, and those after it; or one element per lane if `base` is a vector.

    `base` is int32 or int64. The sum is a multiple of `multiple` elements. On a CPU, a vector `base` may count from
    the scalar `origin`, an element that exists if any lane is accessed; gathers then share their lanes' offsets.
    """

    buffer: Buffer
    base: Expr
    displacement: int = 0
    multiple: int = 1
    origin: Expr | None = None


@dataclass(frozen=True)
class Let:
    target: Temp
    value: Expr


@dataclass(frozen=True)
class Load:
    """Lanes where `mask` (scalar or vector) is false touch no memory and read as 0."""

    target: Temp
    address: Address
    mask: Expr | None = None


@dataclass(frozen=True)
class Store:
    """Lanes where `mask` (scalar or vector) is false touch no memory."""

    address: Address
    value: Expr
    mask: Expr | None = None


@dataclass(frozen=True)
class Atomic:
    """Combines `value` into one element by `op`, which is add, maximum or minimum, in one indivisible step."""

    op: str
    address: Address
    value: Expr
    mask: Expr


@dataclass(frozen=True)
class Prefetch:
    """A hint; the address may lie outside the buffer."""

    address: Address


@dataclass(frozen=True)
class Check:
    """If any lane of `failed` is true, the call ends with `code`. Execution may go on until then.

    `value`, of int64 in as many lanes, is reported from one of those that failed.
    """

    failed: Expr
    code: int
    value: Expr | None = None


@dataclass(frozen=True)
class Barrier:
    """The work-group waits here, and sees each other's writes to local memory."""

    in_warp: bool = False


@dataclass(frozen=True)
class Instruction:
    """One of NVIDIA's that run beside the work-items. `codegen.nest` describes them, and these are their parts:

    fetch      places: target, source    values: exists    numbers: count
    arrive     numbers: pending
    publish
    settle     places: totals            numbers: pending
    """

    op: Literal["fetch", "arrive", "publish", "settle"]
    places: tuple[Address, ...] = ()
    values: tuple[Expr, ...] = ()
    numbers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Panel:
    """As in `codegen.nest`, like the next two."""

    corner: Address
    step: int


@dataclass(frozen=True)
class Product:
    totals: tuple[Address, ...]
    left: Panel | Expr
    right: Panel
    adds: bool


@dataclass(frozen=True)
class Multiply:
    products: tuple[Product, ...]


@dataclass(frozen=True)
class Allocate:
    """`buffer`, private or local, exists from here to the end of the enclosing block, with unspecified contents."""

    buffer: Buffer


@dataclass(frozen=True)
class For:
    """`counter` runs from `start` to below `stop`. A parallel loop starts at 0, and has none inside it."""

    counter: Temp
    start: Expr
    stop: Expr
    body: Block
    parallel: bool = False
    interruptible: bool = False  # it ends early once a check has failed


@dataclass(frozen=True)
class If:
    cond: Expr
    then: Block
    otherwise: Block = ()


Statement: TypeAlias = (
    Let | Load | Store | Atomic | Prefetch | Check | Barrier | Instruction | Multiply | Allocate | For | If
)
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Grid:
    """How an OpenCL step is launched, and the values that tell a work-item its place."""

    groups: Index
    group_size: int
    group: Temp
    item: Temp


@dataclass(frozen=True)
class Step:
    """A stage with everything that is computed inside it: a function on the CPU, a kernel in OpenCL.

    Steps that do the same to other arrays have one `body`, and `positions` says where each finds its buffers.
    """

    name: str
    body: Block
    grid: Grid | None = None
    positions: Mapping[tuple[Memory, Index], Index] = field(default_factory=dict)

    def position_of(self, buffer: Buffer) -> Index:
        return self.positions.get((buffer.memory, buffer.position), buffer.position)


@dataclass(frozen=True)
class Module:
    """The steps run in order. Offsets and sizes that are an `Index` use only the variables of `sizes`."""

    name: str
    steps: tuple[Step, ...]
    sizes: tuple[tuple[Var, Temp], ...]  # int64, in the order of the signature
    strides: tuple[Temp, ...]  # int64, in the order of the frame; empty for dense arrays
    shared_scratch: Index  # CPU: bytes
    worker_scratch: Index
    temporaries: tuple[Index, ...]  # OpenCL: bytes of each scratch buffer
    first_constant: int = 0  # its position among the call's buffers
    constant_count: int = 0
    in_place: tuple[InPlace, ...] = ()
    narrow_steps: tuple[Step, ...] = ()  # OpenCL: the same with 32-bit indices, for sizes that keep `reach` small
    reach: tuple[Index, ...] = ()


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, outer ones first."""
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from statements(statement.body)
        elif isinstance(statement, If):
            yield from statements(statement.then + statement.otherwise)


def splat(value: Expr, lanes: int) -> Expr:
    """A scalar in every lane."""
    return value if lanes == value.lanes else Shuffle((value,), (0,) * lanes)


def constant_lanes(value: Expr) -> list[Any] | None:
    """The Python number in each lane, if all are known."""
    if isinstance(value, Shuffle):
        sources = [None if isinstance(source, Shuffle) else constant_lanes(source) for source in value.sources]
        known = [lane for source in sources for lane in source or [None]]
        return None if None in known else [known[max(pick, 0)] for pick in value.picks]
    known = [constant_value(lane) for lane in (value.values if isinstance(value, Vector) else (value,))]
    return None if None in known else known


def apply(op: str, *args: Expr | float) -> Expr:
    """A `Call` in which Python numbers take the dtype and lanes of the other operands."""
    model = next(arg for arg in args if isinstance(arg, Expr))
    return Call(op, tuple([like(model, arg) for arg in args]))


def choose(cond: Expr, then: Expr | float, otherwise: Expr | float) -> Expr:
    """A `Select`, unless `cond` is known. Scalar branches are broadcast, and one may be a Python number."""
    model = next(arg for arg in (then, otherwise) if isinstance(arg, Expr))
    first, second = like(model, then), like(model, otherwise)
    if cond in (TRUE, FALSE):
        return first if cond is TRUE else second
    lanes = max(cond.lanes, first.lanes, second.lanes)
    return Select(cond, splat(first, lanes), splat(second, lanes))


def like(model: Expr, value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else splat(const(value, model.dtype), model.lanes)


def fold(root: Expr, done: dict[Expr, _T], visit: Callable[[Expr, list[_T]], _T]) -> _T:
    """`visit(node, results for its operands)` for each node that is not in `done` yet, which gains the results."""
    pending = [root]
    while pending:
        node = pending[-1]
        if node in done:
            pending.pop()
        elif missing := [operand for operand in node.operands if operand not in done]:
            pending += reversed(missing)
        else:
            done[node] = visit(node, [done[operand] for operand in node.operands])
    return done[root]


@contextmanager
def scope(done: dict[Expr, _T]) -> Iterator[None]:
    """Forget, at the end of a block, the values that were first computed in it."""
    known = len(done)
    yield
    while len(done) > known:
        done.popitem()


def map_values(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """The same statements, with `change` applied to each value that they use."""

    def address(old: Address) -> Address:
        base, origin = change(old.base), old.origin and change(old.origin)
        return old if base is old.base and origin is old.origin else replace(old, base=base, origin=origin)

    def panel(old: Panel) -> Panel:
        return Panel(address(old.corner), old.step)

    def product(old: Product) -> Product:
        left = panel(old.left) if isinstance(old.left, Panel) else change(old.left)
        return Product(tuple(map(address, old.totals)), left, panel(old.right), old.adds)

    def changed(statement: Statement) -> Statement:
        match statement:
            case Load(target, at, mask):
                return Load(target, address(at), mask and change(mask))
            case Store(at, value, mask):
                return Store(address(at), change(value), mask and change(mask))
            case Atomic(op, at, value, mask):
                return Atomic(op, address(at), change(value), change(mask))
            case Let(target, value):
                return Let(target, change(value))
            case Prefetch(at):
                return Prefetch(address(at))
            case Check(failed, code, value):
                return Check(change(failed), code, value and change(value))
            case For(_, start, stop, body):
                return replace(statement, start=change(start), stop=change(stop), body=map_values(body, change))
            case If(cond, then, otherwise):
                return If(change(cond), map_values(then, change), map_values(otherwise, change))
            case Instruction(op, places, values, numbers):
                return Instruction(op, tuple(map(address, places)), tuple(map(change, values)), numbers)
            case Multiply(products):
                return Multiply(tuple(map(product, products)))
            case Barrier() | Allocate():
                return statement
        assert_never(statement)

    return tuple(map(changed, block))


def map_bodies(module: Module, change: Callable[[Block], Block]) -> Module:
    """A body that several steps share is changed once, and stays shared."""
    bodies = {id(step.body): step.body for step in module.steps + module.narrow_steps}
    changed = {key: change(body) for key, body in bodies.items()}
    wide, narrow = (
        tuple(replace(step, body=changed[id(step.body)]) for step in steps)
        for steps in (module.steps, module.narrow_steps)
    )
    return replace(module, steps=wide, narrow_steps=narrow)
