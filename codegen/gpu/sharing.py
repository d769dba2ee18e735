"""The `share` directive, as a rewrite of a finished nest. With one buffer, an iteration becomes:

    copy my part; wait for it; barrier
    compute
    barrier

`ring` has the form with several.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilewright.codegen.gpu import group_products as group
from tilewright.codegen.gpu.points import Point, count_of, point_of
from tilewright.codegen.gpu.ring import MOST_BUFFERS, Ring, Steps
from tilewright.codegen.gpu.tensor_cores import TensorProduct, needs_rounding
from tilewright.codegen.gpu.tiles import Tile, check_local_memory, copy_of, expand_copies, guarded_operand, lay_out
from tilewright.codegen.gpu.together import BARRIER, guard_reuse, keep_together, meets
from tilewright.codegen.nest import (
    Assign,
    AsyncCopy,
    Declare,
    Nest,
    Node,
    Publish,
    Repeat,
    Settle,
    Update,
    When,
    in_loops,
    with_bodies,
)
from tilewright.dsl.errors import ScheduleError, blame
from tilewright.dsl.expr import Array, constant_value, substitute, walk
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Scatter
from tilewright.runtime.capabilities import LINGERING_BUFFERS, WGMMA
from tilewright.runtime.targets import Target
from tilewright.schedules.directives import Share
from tilewright.schedules.plan.loops import Loop
from tilewright.schedules.plan.packing import loop_operands
from tilewright.schedules.plan.plans import Plan


def cooperate(nest: Nest, plan: Plan, target: Target, tf32: bool) -> Nest:
    """`nest` with its shared operands, and every barrier where all items reach it."""
    if plan.chain:  # it has placed its own copies and barriers
        return nest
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
        check_local_memory(nest, target)
    return guard_reuse(expand_copies(nest))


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
        self.at, self.loops, self.can = at, plan.loops, target.can
        self.items = [loop for loop in order if loop.kind == "item"]
        self.ring = Ring(max(share.slots for _, share in shares))
        inner = order[order.index(at) + 1 :]
        self.starts = plan.stage.reduction.init if plan.stage.reduction else ()
        self.product = None
        self.lines: dict[Expr, group.Lines] = {}
        if plan.tensor_cores and plan.tensor_cores.at == at.name:
            with blame(plan.stage.name, plan.tensor_cores.where):
                self.product = TensorProduct(plan, inner, self.items, tf32)
                self.lines = self._lines(self.product, plan.tensor_cores.warps)
            self.product = self.product if target.can.matrix_unit else None
        self.tiles: dict[Expr, Tile] = {}
        self.matrices: dict[Expr, group.Matrix] = {}
        # What is read only after the reduction needs no tile inside it.
        used = set(walk(plan.stage.reduction) if at.reduces and plan.stage.reduction else walk(*plan.stage.expressions))
        for array, share in shares:
            with blame(plan.stage.name, share.where):
                self._check(plan, array, share)
                for operand in [each for each in loop_operands(plan.stage, array, loaded=True) if each in used]:
                    value = guarded_operand(self.product.stored(operand) if self.product else operand)
                    self.tiles[operand] = lay_out(value, share, self.items + inner, plan.loops, self.ring.reading)
                    if self.product and operand in self.lines:
                        self.matrices[operand] = self._matrix(share.tensor, value, self.lines[operand], self.product)
                        self.tiles[operand] = self.matrices[operand].tile
        if self.product and not self.tiles.keys() >= {self.product.left, self.product.right}:
            raise ScheduleError("tensor cores read local memory: share both operands")

    def _lines(self, product: TensorProduct, warps: int) -> dict[Expr, group.Lines]:
        """For each factor, if several warps are to multiply together and can."""
        if warps not in (1, WGMMA.warps):
            raise ScheduleError(f"1 or {WGMMA.warps} warps multiply together, not {warps}")
        if warps == 1:
            return {}
        rows = group.team_rows(WGMMA, self.items, product.held[0], product.left, product.right)
        teams = [loop for loop in self.items[:-3] if loop.var in product.right.variables]
        columns = group.Lines(teams, self.items[-1:], product.held[1], False)
        return {product.left: rows, product.right: columns} if self.can.group_unit else {}

    def _matrix(self, name: str, value: Expr, lines: group.Lines, product: TensorProduct) -> group.Matrix:
        def element(point: Point, term: Index) -> Expr:
            return substitute(value, point | point_of(product.depth, term))

        def laid_out(lines: group.Lines) -> group.Matrix:
            return group.lay_out_matrix(name, element, lines, product.terms, self.ring, self.loops.inside, WGMMA)

        matrix, run = laid_out(lines), 2 * WGMMA.item_columns
        may_trade = not lines.is_rows and count_of(lines.held) % run == 0 and self.ring.buffers > 1
        if may_trade and not matrix.transposed and (traded := laid_out(replace(lines, traded=True))).transposed:
            return traded
        return matrix

    def _trading(self, chain: list[Repeat]) -> tuple[Nest, Nest]:
        """What brings the totals into the unit's order before `chain`, and back after it."""
        if not self.product or not self.matrices or not (columns := self.matrices[self.product.right].lines).traded:
            return (), ()
        rows, total = self.matrices[self.product.left].lines, self.product.total_in(chain[-1].body)
        trade, order = group.trade(total, rows, columns), self.loops.order
        is_whole = [x.var for x in chain] == [x.var for x in order[: order.index(self.at) + 1] if x.reduces]
        is_zero = all(constant_value(start) == 0 for start in self.starts)
        if is_whole and is_zero and not any(loop.accumulate for loop in order):
            return in_loops([*rows.held, *columns.held], (Assign(total.array, total.indices, self.starts[0]),)), trade
        return trade, trade

    def _check(self, plan: Plan, array: Array, share: Share) -> None:
        order = plan.loops.order
        if any(loop.reduces for loop in order[: order.index(self.at)]) and not self.at.reduces:
            raise ScheduleError(f"inside a reduction, share at one of its loops, which {self.at.name!r} is not")
        if not 1 <= share.slots <= MOST_BUFFERS:
            raise ScheduleError(f"a shared tensor has from 1 to {MOST_BUFFERS} buffers, not {share.slots}")
        if share.slots != self.ring.buffers:
            raise ScheduleError(
                f"the operands shared at {self.at.name!r} use the same barriers: set `double` or `buffers` alike on all"
            )
        if share.slots > 1 and not (self.at.reduces and self.at.kind == "serial" and plan.stage.reduction):
            raise ScheduleError(
                f"a second buffer needs a reduction loop that is not unrolled, which {self.at.name!r} is not"
            )
        if isinstance(plan.stage, Scatter) or any(array in each.stage.arrays for each in plan.attached):
            raise ScheduleError(f"cannot share {array.name}: only whole tensors can be shared, and not by a scatter")

    def apply(self, nest: Nest) -> Nest:
        declared = tuple(Declare(tile.array) for tile in self.tiles.values())
        if self.ring.buffers > 1:
            return self._pipeline(nest, declared)
        return _rewrite(nest, self.at.var, lambda x: (replace(x, body=(*declared, *self.ring.single(self._steps(x)))),))

    def _copy(self, operand: Expr, rounded: bool) -> AsyncCopy:
        tile, facts = self.tiles[operand], self.loops.inside
        return copy_of(tile, self.items, facts, self.ring.filling, rounded, self.can.async_copies)

    def _steps(self, loop: Repeat) -> Steps:
        product = self.product
        copies = {x: self._copy(x, bool(product) and needs_rounding(tile.value)) for x, tile in self.tiles.items()}
        if product is None:
            swaps = {operand: tile.element for operand, tile in self.tiles.items()}
            return Steps(tuple(copies.values()), _swap_values(loop.body[1:], swaps))
        if not self.matrices:
            return Steps(tuple(copies.values()), product.multiply(loop.body, self.tiles))
        left, right, total = self.matrices[product.left], self.matrices[product.right], product.total_in(loop.body)
        # What is fetched cannot be rounded on the way, so it goes from local memory through the registers.
        is_loaded = copies[product.left].arrival is not None and bool(self._copy(product.left, False).fetch)
        if is_loaded:
            copies[product.left] = self._copy(product.left, False)
        fragments = group.loaded_fragments(WGMMA, left, self.items[-1]) if is_loaded else left
        products = group.multiply(WGMMA, total, left.lines, fragments, right)
        if is_loaded:  # NVIDIA's assembler can lose track of an operand in registers that is in use across a branch
            return Steps(tuple(copies.values()), (products, Settle(products.totals)), publish=(Publish(),))
        settle = Settle(products.totals, int(self.ring.buffers >= LINGERING_BUFFERS))
        return Steps(tuple(copies.values()), (products,), settle, (Publish(),))

    def _chain(self, node: Node) -> list[Repeat]:
        """The reduction loops from `node` down to ours, if they hold nothing else."""
        if isinstance(node, Repeat) and node.var is self.at.var:
            return [node]
        reducing = {loop.var for loop in self.loops.order if loop.reduces and loop.kind == "serial"}
        if not (isinstance(node, When) or isinstance(node, Repeat) and node.var in reducing) or len(node.body) != 1:
            return []
        inner = self._chain(node.body[0])
        return [node, *inner] if inner and isinstance(node, Repeat) else inner

    def _pipeline(self, nest: Nest, declared: Nest) -> Nest:
        result: list[Node] = []
        for node in nest:
            if chain := self._chain(node):
                before, body, after = self.ring.overlapped(chain, self._steps(chain[-1]))
                loops = _rewrite((node,), self.at.var, partial(_with_body, body))
                first, last = self._trading(chain)
                result += [*declared, *first, *before, *loops, *after, *last]
            else:
                result.append(with_bodies(node, lambda body: self._pipeline(body, declared)))
        return tuple(result)


def _with_body(body: Nest, loop: Repeat) -> Nest:
    return (replace(loop, body=body),)
