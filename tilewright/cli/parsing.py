"""Tensors and attribute values, as people type them."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.dsl.dtypes import as_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.spec import Spec, spec
from tilewright.runtime.files import as_path
from tilewright.runtime.memory import HostArray

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf"), "-inf": float("-inf")}
_KINDS = {"f": "float", "fp": "float", "i": "int", "s": "int", "u": "uint"}
_TIMES = re.compile(r"[x×*]|(?<=\d)X|X(?=\d)")
_EXAMPLE = "Write SHAPE[:DTYPE[:SCALE:ZERO_POINT]], as in 1x3x8x8 or (batch, 3, H, W):uint8, or name a .npy file"


class Tensor(NamedTuple):
    spec: Spec
    data: HostArray | None  # if it was given as a file


def pairs(items: Iterable[str] | None, option: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals and value):
            raise Error(f"{option} takes NAME=VALUE, not {item!r}")
        if name in found:
            raise Error(f"{option} gives {name} twice")
        found[name] = value
    return found


def _items(text: str) -> list[str] | None:
    """The items of a list that is written with commas, spaces or brackets."""
    bracketed = text[:1] + text[-1:] in ("()", "[]")
    inner = text[1:-1].strip() if bracketed else text
    if "," in inner:
        return [item.strip().strip("'\"") for item in inner.removesuffix(",").split(",")]
    return inner.split() if (bracketed or " " in inner) and not _TIMES.search(inner) else None


def parse_shape(text: str) -> tuple[int | str, ...]:
    """A name that holds an x, such as max_len, needs the form with commas."""
    text = text.strip()
    items = _items(text)
    if items is None:
        inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        items = [
            item.strip() for item in (inner.split("X") if re.fullmatch(r"\w(X\w)+", inner) else _TIMES.split(inner))
        ]
        if re.search(r"x_|x$|^x|xx", inner):
            raise Error(f"cannot read the shape {text!r}. If a name holds an x, separate the sizes with commas")
    for item in items:
        if not (item.isidentifier() or re.fullmatch("[0-9]{1,18}", item)):
            raise Error(f"cannot read the shape {text!r}: {item!r} is neither a size nor a name. {_EXAMPLE}")
    return tuple(item if item.isidentifier() else int(item) for item in items)


def _dtype(text: str) -> np.dtype[Any]:
    """Numbers count bits. NumPy would take u8 for eight bytes, and `float` for float64."""
    name = text.strip().lower()
    if short := re.fullmatch(r"(fp|[fisu])(\d+)", name):
        name = _KINDS[short[1]] + short[2]
    if name in ("float", "int", "uint") or len(name) < 3:
        raise Error(f"the dtype {text!r} is ambiguous: give its kind and width, as in float32 or int8")
    return as_dtype(name)


def load_array(path: str) -> HostArray:
    try:
        with as_path(path).open("rb") as file:
            array: HostArray = np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[no-untyped-call, unused-ignore]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # NumPy lets the errors of Python's own parser through
        raise Error(f"{path} is not an array that numpy.save wrote: {error}") from None
    return array


def parse_tensor(text: str) -> Tensor:
    file = re.fullmatch(r"(.+\.npy)((?::[^:]*)*)", text.strip(), re.IGNORECASE)
    first, *rest = (file[1], *file[2].split(":")[1:]) if file else text.split(":")
    if len(rest) > 3:
        raise Error(f"cannot read the tensor {text!r}. {_EXAMPLE}")
    data = load_array(first) if file else None
    dtype = _dtype(rest.pop(0)) if len(rest) % 2 or rest and data is None else None
    if len(rest) == 1:
        raise Error(f"{text!r} has a scale but no zero point. {_EXAMPLE}")
    quantisation: dict[str, Any] = dict(zip(("scale", "zero_point"), rest, strict=False))
    if data is None:
        return Tensor(spec(parse_shape(first), dtype or "float32", **quantisation), None)
    if dtype and dtype != as_dtype(data.dtype):
        raise Error(f"{first} holds {data.dtype}, not {dtype}")
    return Tensor(spec(data.shape, data.dtype, **quantisation), data)


def read_tensors(texts: Mapping[str, str]) -> dict[str, Tensor]:
    tensors = {}
    for name, text in texts.items():
        try:
            tensors[name] = parse_tensor(text)
        except Error as error:
            raise Error(f"{name}: {error.message}") from None
    return tensors


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def parse_value(text: str) -> Any:
    """A Python literal, true, false or none in any letter case, a list such as 2x3 or H,W, or else the text itself."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[\d.]+(\s*[xX×]\s*[\d.]+)+", text):  # before literals, to which 0x1 is a number
        return tuple(map(parse_value, re.split("[xX×]", text)))
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return as_tuples(ast.literal_eval(text))
    items = _items(text)
    return text if items is None or items == [text] else tuple(map(parse_value, items))


def parse_sizes(items: Iterable[str] | None) -> dict[str, Any]:
    return {name: parse_value(value) for name, value in pairs(items, "--size").items()}
