"""The base of every expression: immutable and interned, so that equal means identical and sharing is free."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self
from weakref import ref

from tilewright.dsl.dtypes import DType

if TYPE_CHECKING:
    from tilewright.dsl.index import Var

_LEAST_ROOM = 1024
_NO_VARIABLES: frozenset[Var] = frozenset()
_blank: Callable[[type], Any] = object.__new__
_creating = threading.RLock()
os.register_at_fork(after_in_child=_creating._at_fork_reinit)  # type: ignore[attr-defined]


class _Table(dict[int, tuple[ref[Any], ...]]):
    """The nodes of one class, by the hash of their fields.

    It holds no field, so a dead node's operands and constants go with it. Dead references are swept out when the
    table has doubled, and not by callbacks, in which Python would swallow a Ctrl-C.
    """

    room = _LEAST_ROOM

    def add(self, code: int, node: Node) -> Any:
        """The one node with these fields: `node`, unless another thread was quicker."""
        with _creating:
            bucket: tuple[ref[Any], ...] = (ref(node),)
            for reference in self.get(code, ()):
                if (other := reference()) is not None:
                    if other._key == node._key:
                        return other
                    bucket += (reference,)
            self[code] = bucket
            if len(self) > self.room:
                self._sweep()
        return node

    def _sweep(self) -> None:
        for code, bucket in self.copy().items():
            for reference in bucket:
                if reference() is not None:
                    break
            else:
                del self[code]
        self.room = max(_LEAST_ROOM, 2 * len(self))


class Interned(type):
    """Instances are built from positional fields, and the same fields give the same object."""

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        cls._table = _Table()

    def __call__(cls, *fields: Any) -> Any:
        code = hash(fields)
        for reference in cls._table.get(code, ()):
            node = reference()
            if node is not None and node._key == fields:
                return node
        node = _blank(cls)
        node._key = fields
        node.__init__(*fields)
        return cls._table.add(code, node)


class Node(metaclass=Interned):
    """A copy is the node itself, and a pickle goes through the constructor, so neither can make a twin."""

    _key: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._key

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Expr(Node):
    """A value. Subclasses are dataclasses that are never changed once built."""

    if TYPE_CHECKING:  # a field in some subclasses and derived in others

        @property
        def dtype(self) -> DType: ...

        @property
        def lanes(self) -> int: ...

    variables: frozenset[Var]
    depth: int

    def __post_init__(self) -> None:
        variables, depth = _NO_VARIABLES, 0
        for operand in self.operands:
            if not operand.variables <= variables:  # most nodes share the set of one operand
                variables = variables | operand.variables if variables else operand.variables
            if operand.depth > depth:
                depth = operand.depth
        self.variables, self.depth = variables, depth + 1

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        """The same operation on other operands."""
        return self

    def _derive(self, dtype: DType, lanes: int) -> None:
        """Finish a node whose dtype or lanes follow from its fields."""
        self.dtype, self.lanes = dtype, lanes  # type: ignore[misc]
        Expr.__post_init__(self)
