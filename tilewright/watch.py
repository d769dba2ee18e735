"""Showing that tracing a function again would give the same program.

Starting from the function, we follow all that its code can reach: closure cells, globals, defaults, attributes, the
contents of containers and arrays, and in turn the functions among those. Each value is of a kind that we can watch,
or is known to depend on its arguments alone. Anything else, such as a file, a random generator or `getattr`, is doubt.
"""

from __future__ import annotations

import builtins
import dataclasses
import dis
import functools
import inspect
import itertools
import math
import operator
import sys
import types
from collections import namedtuple
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.dsl.handles import Tensor, array_of
from tilewright.dsl.spec import Spec
from tilewright.dsl.tensors import Constant
from tilewright.dsl.trace import Definition

# Beyond these, watching could take longer than tracing.
_MOST_VALUES = 2000
_MOST_ARRAY_BYTES = 4 << 20
_ABSENT = object()
_HEAP_TYPE = 1 << 9  # the flag of classes that are made at run time

_UNCHANGING = (type(None), bool, int, float, complex, str, bytes, range, type(...), Spec)
_PURE_NAMES = {
    builtins: "abs all any bool callable complex dict divmod enumerate filter float frozenset int isinstance iter len "
    "list map max min next pow range reversed round set slice sorted str sum tuple zip "
    "AssertionError IndexError KeyError NotImplementedError RuntimeError TypeError ValueError",
    functools: "partial reduce",
    itertools: "accumulate chain combinations count cycle islice pairwise permutations product repeat starmap",
    operator: "abs add and_ eq floordiv ge getitem gt index invert itemgetter le lshift lt matmul mod mul ne neg or_ "
    "pow rshift sub truediv xor",
    np: "arange argsort array asarray broadcast_shapes clip concatenate cumsum dot dtype eye finfo flip full iinfo "
    "issubdtype linspace max mean min ndindex ones outer pad prod promote_types repeat reshape result_type round stack "
    "sum tile transpose where zeros",
}
_PURE = {
    id(value): value
    for value in [
        *(getattr(module, name) for module, names in _PURE_NAMES.items() for name in names.split()),
        *filter(inspect.isbuiltin, vars(math).values()),
        *(value for value in vars(np).values() if isinstance(value, np.ufunc)),
        *(value for value in vars(np).values() if isinstance(value, type) and issubclass(value, np.generic)),
    ]
}
# The language and the library keep no state between traces, and a model is read once.
_OWN_MODULES = tuple(
    f"tilewright.{name}." for name in ("dsl", "ops", "declare", "describe", "gradients", "interop.onnx.model")
)
_OWN_FIELDS = {"_caller", "_network", "_array", "_quantisation"}
_FIELD_KINDS = (types.MemberDescriptorType, type(vars(namedtuple("_", "field"))["field"]))
_ESCAPES = {"base", "ctypes", "dump", "tofile", "gi_frame"}  # attributes that lead beyond the value that is watched


class _Doubt(Exception):
    """The function can reach something that cannot be watched."""


class _Use(NamedTuple):
    """A variable that code uses, and the attributes that it goes on to take: `np.linalg.norm`."""

    is_global: bool
    name: str
    attributes: tuple[str, ...]


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__")


@functools.lru_cache(1024)
def _uses(code: types.CodeType) -> frozenset[_Use]:
    """Of globals and cells, by `code` and the functions that it defines."""
    found: list[tuple[bool, str, list[str]]] = []
    following: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in ("IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME", "MATCH_CLASS"):
            raise _Doubt
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if _is_special(step.argval) or step.argval in _ESCAPES:
                raise _Doubt
            following.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            following = []
            if step.opname.endswith(("_GLOBAL", "_DEREF")):
                found.append((step.opname.endswith("_GLOBAL"), step.argval, following))
    uses = frozenset(_Use(is_global, name, tuple(attributes)) for is_global, name, attributes in found)
    return uses.union(*[_uses(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)])


def _is_own(module_name: str) -> bool:
    return f"{module_name}.".startswith(_OWN_MODULES)


def _may_be_called(kind: type, special_name: str, member: Any) -> bool:
    """An instance is made already, and the methods that `dataclasses` writes look at its fields alone."""
    if dataclasses.is_dataclass(kind) and isinstance(member, types.FunctionType):
        written_for_it = inspect.unwrap(member).__code__.co_qualname.startswith("__create_fn__")
        if written_for_it or member.__globals__.get("__name__") == "dataclasses":
            return False
    return callable(member) and special_name not in ("__init__", "__post_init__")


def _array_state(array: Any) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, array.tobytes()


class Watch:
    """All that some values can reach, as it was when the watch was made."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._readers: list[Callable[[], Any]] = []
        self._readings: list[Any] = []
        self._collections: list[tuple[Collection[Any], tuple[Any, ...]]] = []
        self._pending = list(roots)
        seen: dict[int, Any] = {}
        while self._pending:
            value = self._pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
            if len(seen) + len(self._pending) > _MOST_VALUES:
                raise _Doubt
        arrays = [value for value in seen.values() if type(value) is np.ndarray]
        if sum(array.nbytes for array in arrays) > _MOST_ARRAY_BYTES:
            raise _Doubt
        self._arrays = [(array, _array_state(array)) for array in arrays]

    def sees_no_change(self) -> bool:
        """Values are compared by identity, since 1 == 1.0 and 0.0 == -0.0."""
        if not all(map(operator.is_, map(operator.call, self._readers), self._readings)):
            return False
        for live, before in self._collections:
            now = tuple(live)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return not self._arrays or all(_array_state(array) == before for array, before in self._arrays)

    def _read(self, reader: Callable[..., Any], *arguments: Any) -> Any:
        """Take a reading now, and again at each check."""
        self._readers.append(functools.partial(reader, *arguments))
        self._readings.append(reader(*arguments))
        return self._readings[-1]

    def _members(self, live: Collection[Any]) -> tuple[Any, ...]:
        if len(live) > _MOST_VALUES:
            raise _Doubt
        self._collections.append((live, tuple(live)))
        return self._collections[-1][1]

    def _items(self, live: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        return zip(self._members(live.keys()), self._members(live.values()), strict=False)

    def _own_attributes(self, owner: Any) -> None:
        found = self._items(self._read(vars, owner))
        self._pending += [value for name, value in found if not _is_special(name) and name not in _OWN_FIELDS]

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _UNCHANGING or id(value) in _PURE or isinstance(value, np.dtype | np.number | np.bool_):
            return
        if kind in (tuple, frozenset):
            self._pending += itertools.islice(value, _MOST_VALUES + 1)
        elif kind in (list, set):
            self._pending += self._members(value)
        elif kind is dict:
            self._pending += itertools.chain(*self._items(value))
        elif kind is slice:
            self._pending += value.start, value.stop, value.step
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            self._pending += value.__func__, value.__self__
        elif kind is functools.partial:
            self._pending += value.func, value.args, value.keywords
            self._own_attributes(value)
        elif kind is np.ndarray and not value.dtype.hasobject or kind is type and _is_own(value.__module__):
            return
        elif isinstance(value, Definition):
            defaults = (parameter.default for parameter in value.signature.parameters.values())
            self._pending += value.function, *(each for each in defaults if each is not inspect.Parameter.empty)
        elif kind is Tensor and isinstance(array_of(value), Constant) or is_op(value):
            self._own_attributes(value)
        else:
            self._instance(value)

    def _function(self, function: types.FunctionType) -> None:
        if _is_own(function.__globals__.get("__name__", "")):
            return
        code = self._read(getattr, function, "__code__")
        self._pending += [self._read(getattr, function, name) for name in ("__defaults__", "__kwdefaults__")]
        self._own_attributes(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, attributes in _uses(code):
            if is_global:
                value = self._read(function.__globals__.get, name, _ABSENT)
                if value is _ABSENT:
                    value = self._read(vars(builtins).get, name, _ABSENT)
                self._follow(value, attributes)
            elif name in cells:
                self._follow(self._read(_contents, cells[name]), attributes)

    def _follow(self, value: Any, attributes: tuple[str, ...]) -> None:
        """Of `config.scale` only that attribute matters, whatever else `config` holds."""
        for name in attributes:
            if value is sys.modules["tilewright"]:
                getattr(value, name, None)  # its names are imported on first use
            stored = inspect.getattr_static(value, name, _ABSENT)
            is_plain = not hasattr(type(stored), "__get__") or isinstance(value, types.ModuleType)
            if isinstance(value, type):
                is_plain |= type(stored) in (staticmethod, types.FunctionType)
            else:
                is_plain |= type(stored) in _FIELD_KINDS
            is_intercepted = isinstance(type(value).__getattribute__, types.FunctionType)
            if stored is _ABSENT or not is_plain or is_intercepted:
                break
            value = self._read(getattr, value, name, _ABSENT)
        self._pending.append(value)

    def _instance(self, value: Any) -> None:
        """An object whose class is plain Python. The methods of any other class are doubt in their turn."""
        if value is _ABSENT or isinstance(value, type | types.ModuleType) or type(type(value)) is not type:
            raise _Doubt
        for kind in self._read(type, value).__mro__:
            if kind in (object, types.SimpleNamespace):
                continue
            if not kind.__flags__ & _HEAP_TYPE or _is_own(kind.__module__):
                raise _Doubt
            for name, member in self._items(vars(kind)):
                if type(member) is types.MemberDescriptorType:
                    self._pending.append(self._read(getattr, value, name, None))
                elif type(member) in (property, staticmethod):
                    self._pending += (member.fget, member.fset) if type(member) is property else (member.__func__,)
                elif not _is_special(name) or _may_be_called(kind, name, member):
                    self._pending.append(member)
        if type(value).__dictoffset__:
            self._pending.append(self._read(vars, value))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet, or deleted
        return _ABSENT


def is_op(value: Any) -> bool:
    return type(value).__module__.startswith("tilewright.") and isinstance(
        getattr(value, "_definition", None), Definition
    )


def watch(roots: Iterable[Any]) -> Watch | None:
    """A watch on all that `roots` can reach, or None if there is doubt."""
    try:
        return Watch(roots)
    except Exception:  # besides doubt, whatever a proxy raises on being looked at
        return None
