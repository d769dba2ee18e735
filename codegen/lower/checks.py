"""Run-time checks, each with the value to name if it fails: the data that its condition compares."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tilewright.codegen import ir
from tilewright.codegen.lower.indices import logic
from tilewright.dsl.conditions import FALSE, TRUE
from tilewright.dsl.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, is_float, is_integer
from tilewright.dsl.expr import Bitcast, Call, Cast, Fail, Select, call, cast, reached, reads, walk
from tilewright.dsl.nodes import Expr

_MOST_PARTS = 128  # room for two comparisons on each axis of a read


class Failure(NamedTuple):
    message: str
    dtype: str  # that the value is reported in, or "" if there is none


class _Suspect(NamedTuple):
    """Part of a condition. One that fails has a part that is `broken`."""

    broken: Expr
    value: Expr | None


def _suspects(root: Expr, guarded: Expr) -> list[_Suspect]:
    """No one value explains a very long condition, so that is a single suspect."""
    pending, found = [(root, True)], []
    for _ in range(_MOST_PARTS):
        cond, holds = pending.pop()
        if isinstance(cond, Call) and cond.op in ("and", "or", "not"):
            pending += [(arg, holds != (cond.op == "not")) for arg in reversed(cond.args)]
        else:
            found.append((cond, holds))
        if not pending:
            return [_suspect(cond, holds, guarded) for cond, holds in found]
    return [_Suspect(call("not", root), None)]


def _suspect(cond: Expr, holds: bool, guarded: Expr) -> _Suspect:
    """Of two values that are compared, the one that `guarded` uses is named."""
    compared = cond.args if isinstance(cond, Call) and cond.op in ("lt", "le", "eq", "ne") else ()
    data = [_unwidened(side) for side in compared if side.dtype != BOOL and reads(side)]
    if len(data) > 1:
        data.sort(key=lambda side: side not in walk(guarded))
    return _Suspect(call("not", cond) if holds else cond, data[0] if data else None)


def _unwidened(value: Expr) -> Expr:
    """An index is compared as int64, in which a large uint64 would look negative."""
    if isinstance(value, Cast) and value.dtype == INT64 and is_integer(value.value.dtype):
        return value.value
    return value


def _reported(dtype: DType) -> DType:
    if is_float(dtype):
        return FLOAT64 if dtype == FLOAT64 else FLOAT32
    return dtype if dtype.itemsize == 8 else INT64


def _bits(value: Expr) -> Expr:
    wide = cast(value, _reported(value.dtype))
    return cast(Bitcast(wide, INT32 if wide.dtype == FLOAT32 else INT64) if is_float(wide.dtype) else wide, INT64)


def checks_of(root: Expr, mask: Expr, evaluate: Callable[[Expr], Expr], codes: dict[Failure, int]) -> list[ir.Check]:
    """`evaluate` gives an expression of the stage in the IR. `codes` gains those that are new."""
    paths, checks = reached(root), []

    def add(failed: Expr, failure: Failure, value: Expr | None = None) -> None:
        if value is not None:
            lanes = max(failed.lanes, value.lanes)
            failed, value = ir.splat(failed, lanes), ir.splat(value, lanes)
        checks.append(ir.Check(failed, codes.setdefault(failure, len(codes) + 1), value))

    users_of: dict[Expr, list[Expr]] = {node: [] for node in paths if isinstance(node, Fail)}
    for user in paths:
        for operand in users_of.keys() & user.operands:
            users_of[operand].append(user)
    for node, users in users_of.items():
        assert isinstance(node, Fail)
        failed = logic("and", mask, evaluate(paths[node]))
        guards = [user for user in users if isinstance(user, Select) and user.otherwise is node]
        is_explained = bool(guards) and guards == users and failed is not FALSE
        for guard in guards if is_explained else ():
            here = failed
            if len(guards) > 1:
                here = logic("and", mask, evaluate(call("and", paths[guard], call("not", guard.cond))))
            suspects = _suspects(guard.cond, guard.then)
            kinds: dict[str, list[tuple[Expr, Expr]]] = {}
            for broken, value in suspects:
                if value is not None:
                    kinds.setdefault(_reported(value.dtype).name, []).append((evaluate(broken), _bits(evaluate(value))))
            has_values = all(value is not None for _, value in suspects)
            is_explained &= has_values
            for kind, found in kinds.items():
                named = found[-1][1]
                for broken, bits in reversed(found[:-1]):
                    named = named if bits is named else ir.choose(broken, bits, named)
                any_broken = functools.reduce(functools.partial(logic, "or"), [broken for broken, _ in found])
                covers_all = has_values and len(kinds) == 1
                add(logic("and", here, TRUE if covers_all else any_broken), Failure(node.message, kind), named)
        if not is_explained:
            add(failed, Failure(node.message, ""))
    return checks
