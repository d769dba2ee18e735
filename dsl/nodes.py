"""The base of every expression: immutable and interned, so that equal means identical and sharing is free."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from tilewright.dsl.dtypes import DType

if TYPE_CHECKING:
    from tilewright.dsl.index import Var

_LIVE: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_REFERENCES = _LIVE.data  # type: ignore[attr-defined]  # a plain dict look-up, on the compiler's hottest path
_CREATING = threading.RLock()


class Interned(type):
    """Instances are built from positional fields, and the same fields give the same object."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        known = _REFERENCES.get(key)
        node = known and known()
        if node is None:
            with _CREATING:
                node = _LIVE.setdefault(key, super().__call__(*fields))
        return node


class Expr(metaclass=Interned):
    """A value. Subclasses are dataclasses that are never changed once built."""

    if TYPE_CHECKING:  # a field in some subclasses and derived in others

        @property
        def dtype(self) -> DType: ...

        @property
        def lanes(self) -> int: ...

    variables: frozenset[Var]
    depth: int

    def __post_init__(self) -> None:
        operands = self.operands
        self.variables = frozenset().union(*[operand.variables for operand in operands])
        self.depth = 1 + max([operand.depth for operand in operands], default=0)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        """The same operation on other operands."""
        return self

    def _derive(self, dtype: DType, lanes: int) -> None:
        """Finish a node whose dtype or lanes follow from its fields."""
        self.__dict__.update(dtype=dtype, lanes=lanes)
        Expr.__post_init__(self)
