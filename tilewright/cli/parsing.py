"""Tensors and attribute values, as people type them."""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.cli.array_files import load_array
from tilewright.dsl.dtypes import as_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.spec import Spec, spec
from tilewright.runtime.memory import HostArray

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf"), "-inf": float("-inf")}
_KINDS = {"f": "float", "fp": "float", "i": "int", "s": "int", "u": "uint"}
_TIMES = re.compile(r"[x×*]|(?<=\d)X|X(?=\d)")
_PRODUCT = re.compile(r"[\d.]+(\s*[xX×]\s*[\d.]+)+|(\d+|[A-WYZ])([x×](\d+|[A-WYZ]))+")
_DEEPEST = 16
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
        if item.lower() in _WORDS:  # as a name, the Nones of (None, None, 3) would have to be equal
            raise Error(f"{item} is not a size: name one that varies, as in Nx3, and leave out a tensor that is absent")
        if re.fullmatch(r"(float|u?int|fp?)(8|16|32|64)", item):
            raise Error(f"cannot read the shape {text!r}: a dtype follows it after a colon. {_EXAMPLE}")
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
    if max(itertools.accumulate((char in "([") - (char in ")]") for char in text), default=0) > _DEEPEST:
        raise Error(f"the value {text[:40]}... has lists nested over {_DEEPEST} deep")
    if _PRODUCT.fullmatch(text):  # before literals, to which 0x1 is a number
        return tuple(map(parse_value, re.split("[xX×]", text)))
    if re.fullmatch("0[0-9]{1,18}", text):  # which Python refuses, lest it be taken for octal
        return int(text)
    with contextlib.suppress(ArithmeticError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return as_tuples(ast.literal_eval(text))
    items = _items(text)
    return text if items is None or items == [text] else tuple(map(parse_value, items))


def parse_sizes(items: Iterable[str] | None) -> dict[str, Any]:
    return {name: parse_value(value) for name, value in pairs(items, "--size").items()}
