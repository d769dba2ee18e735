"""The `share` directive, as a rewrite of a finished nest. With one buffer and with two, an iteration becomes:

    copy my part; wait for it; barrier             start copying my part
    compute                                        compute the iteration before, from the other half
    barrier                                        wait for my part; barrier

Computing one iteration late needs no look-ahead, so it works across any nest of guarded reduction loops.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.codegen.gpu.tensor_cores import TensorProduct
from tilewright.codegen.gpu.tiles import Tile, copy_of, copy_through_registers, lay_out
from tilewright.codegen.gpu.together import BARRIER, guard_reuse, keep_together, meets
from tilewright.codegen.nest import (
    Assign,
    AsyncCopy,
    Declare,
    Let,
    Nest,
    Node,
    Repeat,
    Update,
    Wait,
    When,
    nodes,
    with_bodies,
)
from tilewright.dsl.dtypes import INT32, INT64
from tilewright.dsl.errors import ScheduleError, blame
from tilewright.dsl.expr import Array, Read, call, cast, const, walk
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import ZERO, Var, as_index, fresh_var, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Scatter
from tilewright.runtime.targets import Target
from tilewright.schedules.directives import Share
from tilewright.schedules.plan.arrays import Local, Packed, Shared
from tilewright.schedules.plan.loops import Loop
from tilewright.schedules.plan.packing import guarded_reads, loop_operands
from tilewright.schedules.plan.plans import Plan


def cooperate(nest: Nest, plan: Plan, target: Target, tf32: bool) -> Nest:
    """`nest` with its shared operands, and every barrier where all items reach it."""
    by_loop: dict[Loop, list[tuple[Array, Share]]] = {}
    for array, loop, share in plan.shares:
        by_loop.setdefault(loop, []).append((array, share))
    with blame(plan.stage.name, plan.tensor_cores.where if plan.tensor_cores else None):
        if plan.tensor_cores and plan.loops.find(plan.tensor_cores.at) not in by_loop:
            raise ScheduleError(f"tensor cores read local memory: share both operands at {plan.tensor_cores.at!r}")
    for loop in by_loop:
        nest = _rewrite(nest, loop.var, lambda repeat: (replace(repeat, body=(BARRIER, *repeat.body)),))
    if not meets(nest):
        return nest
    with blame(plan.stage.name, plan.shares[-1][2].where if plan.shares else None):
        items = frozenset(loop.var for loop in plan.loops.order if loop.kind == "item")
        nest = keep_together(nest, items, frozenset(_lanes(plan)))
        for loop in sorted(by_loop, key=plan.loops.order.index, reverse=True):
            nest = _Sharing(plan, loop, by_loop[loop], target, tf32).apply(nest)
        arrays = {node.array for node in nodes(nest) if isinstance(node, Declare) and isinstance(node.array, Shared)}
        if varying := next((extent for array in arrays for extent in array.shape if extent.terms), None):
            raise ScheduleError(
                f"local memory needs a fixed size, and a tile has the extent {varying}: "
                "move that loop outside the reduction loops, or split it"
            )
        needed = sum(product(array.shape).offset * array.dtype.itemsize for array in arrays)
        if needed > target.can.local_bytes:
            raise ScheduleError(
                f"it needs {needed} bytes of local memory, and {target.name} has {target.can.local_bytes}: "
                "use smaller tiles"
            )
    return guard_reuse(copy_through_registers(nest))


def _guarded(operand: Expr) -> Expr:
    return operand if isinstance(operand, Read) and isinstance(operand.array, Packed) else guarded_reads(operand)


def _lanes(plan: Plan) -> list[Var]:
    own = [plan.loops.across.var] if plan.loops.across else []
    return own + [var for each in plan.attached for var in _lanes(each)]


def _rewrite(nest: Nest, var: Var, change: Callable[[Repeat], Nest]) -> Nest:
    """Change the loop over `var` that computes the stage; others may only clear or store its accumulators."""
    result: list[Node] = []
    for node in nest:
        if isinstance(node, Repeat) and node.var is var:
            result += change(node)
        else:
            result.append(with_bodies(node, lambda body: _rewrite(body, var, change)))
    return tuple(result)


def _swap_values(nest: Nest, swaps: Mapping[Expr, Expr]) -> Nest:
    result: list[Node] = []
    for node in nest:
        if isinstance(node, Assign):
            node = replace(node, value=swap(node.value, swaps))
        elif isinstance(node, Update):
            node = replace(node, terms=tuple(swap(term, swaps) for term in node.terms))
        result.append(with_bodies(node, lambda body: _swap_values(body, swaps)))
    return tuple(result)


class _Sharing:
    """The operands that are shared at one loop, whose body starts with a barrier that marks the place."""

    def __init__(self, plan: Plan, at: Loop, shares: Sequence[tuple[Array, Share]], target: Target, tf32: bool) -> None:
        order = plan.loops.order
        self.at, self.loops = at, plan.loops
        self.items = [loop for loop in order if loop.kind == "item"]
        self.double = any(share.double for _, share in shares)
        self.half, self.filling = fresh_var("half"), fresh_var("filling")  # which half is read, and which is written
        inner = order[order.index(at) + 1 :]
        self.product = None
        if plan.tensor_cores and plan.tensor_cores.at == at.name:
            with blame(plan.stage.name, plan.tensor_cores.where):
                self.product = TensorProduct(plan, inner, self.items, tf32)
            self.product = self.product if target.can.matrix_unit else None
        self.tiles: dict[Expr, Tile] = {}
        # What is read only after the reduction needs no tile inside it.
        used = set(walk(plan.stage.reduction) if at.reduces and plan.stage.reduction else walk(*plan.stage.expressions))
        for array, share in shares:
            with blame(plan.stage.name, share.where):
                self._check(plan, array, share)
                for operand in [each for each in loop_operands(plan.stage, array) if each in used]:
                    value = _guarded(self.product.stored(operand) if self.product else operand)
                    half = self.half.index if self.double else ZERO
                    self.tiles[operand] = lay_out(value, share, self.items + inner, plan.loops, half)

    def _check(self, plan: Plan, array: Array, share: Share) -> None:
        order = plan.loops.order
        if any(loop.reduces for loop in order[: order.index(self.at)]) and not self.at.reduces:
            raise ScheduleError(f"inside a reduction, share at one of its loops, which {self.at.name!r} is not")
        if share.double != self.double:
            raise ScheduleError(
                f"the operands shared at {self.at.name!r} use the same barriers: set `double` on all or none"
            )
        if self.double and not (self.at.reduces and self.at.kind == "serial" and plan.stage.reduction):
            raise ScheduleError(f"`double` needs a reduction loop that is not unrolled, which {self.at.name!r} is not")
        if isinstance(plan.stage, Scatter) or any(array in each.stage.arrays for each in plan.attached):
            raise ScheduleError(f"cannot share {array.name}: only whole tensors can be shared, and not by a scatter")

    def apply(self, nest: Nest) -> Nest:
        half = self.filling.index if self.double else ZERO
        copies = tuple(
            copy_of(tile, self.items, self.loops, half, bool(self.product and self.product.rounds(tile)))
            for tile in self.tiles.values()
        )
        declared = tuple(Declare(tile.array) for tile in self.tiles.values())
        if self.double:
            return self._pipeline(nest, declared, copies)

        def single(loop: Repeat) -> Nest:
            return (replace(loop, body=(*declared, *copies, Wait(copies), BARRIER, *self._compute(loop))),)

        return _rewrite(nest, self.at.var, single)

    def _compute(self, loop: Repeat) -> Nest:
        if self.product:
            return self.product.multiply(loop.body, self.tiles)
        return _swap_values(loop.body[1:], {operand: tile.element for operand, tile in self.tiles.items()})

    def _chain(self, node: Node) -> list[Repeat]:
        """The reduction loops from `node` down to ours, if they hold nothing else."""
        if isinstance(node, Repeat) and node.var is self.at.var:
            return [node]
        reducing = {loop.var for loop in self.loops.order if loop.reduces and loop.kind == "serial"}
        if not (isinstance(node, When) or isinstance(node, Repeat) and node.var in reducing) or len(node.body) != 1:
            return []
        inner = self._chain(node.body[0])
        return [node, *inner] if inner and isinstance(node, Repeat) else inner

    def _pipeline(self, nest: Nest, declared: Nest, copies: tuple[AsyncCopy, ...]) -> Nest:
        result: list[Node] = []
        for node in nest:
            if chain := self._chain(node):
                result += [*declared, *self._overlap(node, chain, copies)]
            else:
                result.append(with_bodies(node, lambda body: self._pipeline(body, declared, copies)))
        return tuple(result)

    def _overlap(self, outermost: Node, chain: list[Repeat], copies: tuple[AsyncCopy, ...]) -> Nest:
        """Registers remember which iteration was loaded last, and into which half."""
        extents = {loop.var: loop.extent for loop in chain} | {self.half: as_index(2)}
        kept = {
            var: Local(f"last_{var.name}", (), INT64 if extent.terms or extent.offset >= 2**30 else INT32, True)
            for var, extent in extents.items()
        }
        loaded, one = Local("loaded", (), INT32, True), const(1, INT32)

        compute = self._compute(chain[-1])
        for var, array in kept.items():
            compute = (Let(var, extents[var], Read(array, ()), compute),)
        late = When(call("eq", Read(loaded, ()), one), compute)
        step: Nest = (
            *copies,
            late,
            Wait(copies),
            Assign(kept[self.half], (), cast(self.filling.index, INT32)),
            *[Assign(kept[loop.var], (), cast(loop.var.index, kept[loop.var].dtype)) for loop in chain],
            Assign(loaded, (), one),
            BARRIER,
        )
        body = (Let(self.filling, extents[self.half], call("xor", Read(kept[self.half], ()), one), step),)
        state = [*kept.values(), loaded]
        start: Nest = (
            *[Declare(array) for array in state],
            *[Assign(array, (), const(0, array.dtype)) for array in state],
        )
        return (*start, *_rewrite((outermost,), self.at.var, lambda loop: (replace(loop, body=body),)), late)
