"""A sum of products as a matrix product: axes that only one operand moves with are the rows or the columns."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.dsl.analysis import main_read
from tilewright.dsl.expr import Read, can_fail, reads
from tilewright.dsl.nodes import Expr
from tilewright.dsl.tensors import Constant
from tilewright.schedules.gpu.profile import Profile
from tilewright.schedules.patterns import Dim, size_of


@dataclass(frozen=True)
class Side:
    """One operand, and the axes that only it moves with."""

    name: str
    factor: Expr
    read: Read
    dims: list[Dim]
    is_packed: bool  # a constant that can be laid out to suit


def sides_of(profile: Profile) -> tuple[Side, Side] | None:
    """The rows, and then the columns, which have the result's densest axis."""
    reduction, factors = profile.stage.reduction, profile.factors
    if not factors or not profile.reducing or profile.stage.nested_axes or reduction is None:
        return None
    is_empty = any(extent.constant == 0 for _, extent in profile.stage.axes + reduction.axes)
    if is_empty or can_fail(reduction) or reads(reduction.where):
        return None
    own = []
    for factor, other in (factors, factors[::-1]):
        read = main_read(factor)
        if read is None or any(each.array is read.array for each in reads(other)):
            return None
        if any(not var.is_size for var in factor.variables - read.variables):
            return None
        dims = [dim for dim in profile.spatial if dim.var in factor.variables - other.variables]
        own.append((factor, read, dims, _is_packed(profile, factor, read)))
    densest_last = sorted(profile.spatial, key=lambda dim: dim not in profile.phases)
    own.sort(key=lambda side: max(map(densest_last.index, side[2]), default=-1))
    return Side("row", *own[0]), Side("column", *own[1])


def _is_packed(profile: Profile, factor: Expr, read: Read) -> bool:
    used = [dim for dim in profile.spatial if dim.var in read.variables] + profile.reducing
    fixed = all(dim.fixed for dim in used) and not any(var.is_size for var in factor.variables)
    fixed = fixed and read.static is not None
    return isinstance(read.array, Constant) and fixed and size_of(used) <= 4 * read.array.data.size
