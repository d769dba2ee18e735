"""Directives as plain data. In a file, the first field is the value of the key that names the directive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Tail: TypeAlias = Literal["guard", "shift", "peel", "pad"]


@dataclass(frozen=True)
class Directive:
    where: str | None = field(default=None, compare=False, kw_only=True, repr=False)  # "file:line", for errors


@dataclass(frozen=True)
class Split(Directive):
    """`into` names the outer and inner loop; by default they are `<loop>_outer` and `<loop>_inner`."""

    loop: str
    by: int
    into: tuple[str, ...] = ()
    tail: Tail = "guard"


@dataclass(frozen=True)
class Fuse(Directive):
    """`loops`, outermost first, become one, by default named by joining theirs with "_"."""

    loops: tuple[str, ...]
    into: str = ""


@dataclass(frozen=True)
class Reorder(Directive):
    """`loops` take, in this order from the outside in, the places that they hold between them."""

    loops: tuple[str, ...]


@dataclass(frozen=True)
class Unroll(Directive):
    loop: str


@dataclass(frozen=True)
class Vectorize(Directive):
    loop: str


@dataclass(frozen=True)
class Parallel(Directive):
    loop: str


@dataclass(frozen=True)
class Bind(Directive):
    loop: str
    to: Literal["group", "item"]


@dataclass(frozen=True)
class Inline(Directive):
    """`inline = false` keeps the stage as a whole tensor."""

    enabled: bool = True


@dataclass(frozen=True)
class Innermost(Directive):
    """Store an intermediate with `dimension` last. Its loops start out in that order too."""

    dimension: str


@dataclass(frozen=True)
class ComputeAt(Directive):
    place: str  # "stage.loop"


@dataclass(frozen=True)
class StoreAt(Directive):
    """Keep the stage's rows across the iterations of its `compute_at` loop, each of which then adds only new ones."""

    place: str  # "stage.loop", the loop just around that one; or "stage", if there is none


@dataclass(frozen=True)
class Pack(Directive):
    """Read `tensor` through a copy, made inside the loop `at` or else before the stage.

    With `layout` the copy has one axis per named loop. Without, it keeps the tensor's axes and gains its padding,
    and `last` says which of those axes, counted from 0, lies innermost.
    """

    tensor: str
    at: str = ""
    layout: tuple[str, ...] = ()
    image: bool = False  # OpenCL: keep the copy, which must be of a constant, in an image2d_t
    last: int = -1
    narrow: bool = False  # copy the elements as they are stored, and convert them at each use
    whole: bool = False  # for a stage inside another: copy once, before the outermost, rather than each time


@dataclass(frozen=True)
class Accumulate(Directive):
    """Gather the terms from `loop` inward in fresh accumulators, then add those to the outer ones."""

    loop: str


@dataclass(frozen=True)
class SplitReduction(Directive):
    """Cut the reduction `axis` into `parts`, computed by a new stage `<stage>_partial`. It comes first in its list."""

    axis: str
    parts: int


@dataclass(frozen=True)
class Winograd(Directive):
    """Compute `tile` outputs along each sliding window with fewer products. It comes first in its list.

    The new stages keep tiles in groups of `rows`, and output channels in panels of `panel`, or all in one.
    """

    tile: tuple[int, ...]
    rows: int = 1
    panel: int = 0


@dataclass(frozen=True)
class FuseReductions(Directive):
    """The stage's reductions over the same extents run in one pass, through the loops of the first."""

    enabled: bool = True


@dataclass(frozen=True)
class HoistReductions(Directive):
    """The stage's other long reductions become stages of their own, such as `out_sum1`."""

    enabled: bool = True


@dataclass(frozen=True)
class NarrowWeights(Directive):
    """The stages that unpack a float product's weights from narrow integers move into the product."""

    enabled: bool = True


@dataclass(frozen=True)
class DotProduct(Directive):
    """An integer sum of products takes two or four terms of `axis` at a time, from stages such as `x_words`."""

    axis: str


@dataclass(frozen=True)
class SkipMasked(Directive):
    """The reduction leaves out the terms that a mask of -inf on positions makes neutral."""

    enabled: bool = True


@dataclass(frozen=True)
class FuseChain(Directive):
    """A sum of products takes in the scores that one factor is made from, and the reductions along their rows."""

    enabled: bool = True


@dataclass(frozen=True)
class InlineLookups(Directive):
    """Consumers that look up only a few elements of the stage compute those themselves."""

    enabled: bool = True


@dataclass(frozen=True)
class Partition(Directive):
    loop: str


@dataclass(frozen=True)
class Prefetch(Directive):
    """Inside the loop `at`, ask for the part of `tensor` that `distance` more steps of `ahead` (or `at`) will reach.

    The iterations of `spread`, a loop around `at` that reads the same part each time, each ask for a share of it.
    """

    tensor: str
    at: str
    distance: int = 1
    ahead: str = ""
    spread: str = ""


@dataclass(frozen=True)
class Share(Directive):
    """In each iteration of `at`, the work-group copies what it will read of `tensor` into local memory.

    The copy has an axis per loop, those of `layout` innermost, and `pad` spare elements after each step of the first
    of them. With several `buffers`, the next copies are loaded while this one is used; `double` asks for two.
    """

    tensor: str
    at: str
    layout: tuple[str, ...] = ()
    pad: int = 0
    double: bool = False
    buffers: int = 1

    @property
    def slots(self) -> int:
        return 2 if self.double and self.buffers == 1 else self.buffers


@dataclass(frozen=True)
class ReduceAcross(Directive):
    """Each iteration of the reduction loop `loop` goes to a work-item, and the work-group combines their totals."""

    loop: str


@dataclass(frozen=True)
class Atomic(Directive):
    """A scatter updates each target in one indivisible step, so that all of its loops can be bound."""

    enabled: bool = True


@dataclass(frozen=True)
class TensorCores(Directive):
    """Multiply the two operands that are shared at `at` on NVIDIA's tensor cores. Other devices ignore this.

    With `warps = 4`, each four warps multiply together, if the card can do that.
    """

    at: str
    warps: int = 1


@dataclass(frozen=True)
class TileChain(Directive):
    """In each iteration of `at`, the work-group takes a fused chain through a tile of its keys."""

    at: str
    buffers: int = 1


DIRECTIVES: Mapping[str, type[Directive]] = {
    "split": Split,
    "fuse": Fuse,
    "reorder": Reorder,
    "unroll": Unroll,
    "vectorize": Vectorize,
    "parallel": Parallel,
    "bind": Bind,
    "inline": Inline,
    "innermost": Innermost,
    "compute_at": ComputeAt,
    "store_at": StoreAt,
    "pack": Pack,
    "accumulate": Accumulate,
    "split_reduction": SplitReduction,
    "winograd": Winograd,
    "fuse_reductions": FuseReductions,
    "hoist_reductions": HoistReductions,
    "narrow_weights": NarrowWeights,
    "skip_masked": SkipMasked,
    "fuse_chain": FuseChain,
    "inline_lookups": InlineLookups,
    "dot_product": DotProduct,
    "partition": Partition,
    "prefetch": Prefetch,
    "share": Share,
    "reduce_across": ReduceAcross,
    "atomic": Atomic,
    "tensor_cores": TensorCores,
    "tile_chain": TileChain,
}

StageDirectives: TypeAlias = Mapping[str, tuple[Directive, ...]]
