"""A file that lists workloads to tune together. Its keys are the options of `tilewright tune`."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright.cli.options import message_of
from tilewright.cli.parsing import as_tuples, parse_value, read_tensors
from tilewright.cli.request import Request, find_op
from tilewright.dsl.errors import Error
from tilewright.runtime.files import as_path
from tilewright.schedules.toml_text import LINE_KEY, Table, as_tables, parse_toml, read_text, tokens
from tilewright.tuning.measure import typical_sizes
from tilewright.tuning.task import Workload

VERSION = 1
_KEYS = ("op", "name", "calls", "arg", "const", "set", "size")


def workload_of(request: Request, sizes: dict[str, int], name: str = "", calls: float = 1.0) -> Workload:
    examples = {name: tensor.data for name, tensor in request.inputs.items()}
    program = request.program(made_up_constants=True)
    return Workload(program, typical_sizes(program.sizes, sizes), examples, name, calls)


def _object_lines(text: str) -> Iterator[int]:
    """The line on which each object of JSON starts, in the order in which they end."""
    started: list[int] = []
    for line, token in tokens(text):
        if token[0].startswith("{"):
            started.append(line)
        if token[0].endswith("}"):
            yield started.pop()


def _parse_json(text: str, source: str) -> Table:
    lines = _object_lines(text)

    def placed(items: list[tuple[str, Any]]) -> dict[str, Any]:
        line = next(lines)
        for key, count in Counter(key for key, _ in items).items():
            if count > 1:  # json would keep the last without a word
                raise Error(f"this object has the key {key!r} twice", f"{source}:{line}")
        return {**dict(items), LINE_KEY: line}

    try:
        document = as_tables(json.loads(text, object_pairs_hook=placed), source)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        shown = text.split("\n")[line - 1].strip()[:80]
        raise Error(f"not valid JSON: {getattr(error, 'msg', error)}, in {shown!r}", f"{source}:{line}") from None
    if not isinstance(document, Table):
        raise Error(f'a workload file holds {{"version": {VERSION}, "workload": [...]}}', f"{source}:1")
    return document


def _workload(table: Table, folder: Path) -> Workload:
    def beside(text: str) -> str:
        text = text.strip()
        return str(folder / as_path(text)) if re.search(r"\.(npy|py|onnx)(:|$)", text, re.IGNORECASE) else text

    inputs, constants = (
        read_tensors({name: beside(str(value)) for name, value in table.table(key).items() if value is not None})
        for key in ("arg", "const")
    )
    attributes = {
        name: parse_value(value) if isinstance(value, str) else as_tuples(value)
        for name, value in table.table("set").items()
    }
    calls = table.take("calls", float, 1.0)
    if not 0 < calls < math.inf:
        raise Error(f"calls must be a positive number, not {calls}")
    request = Request(find_op(beside(table.take("op", str))), inputs, constants, attributes)
    return workload_of(request, table.table("size"), table.take("name", str, ""), calls)


def read_workloads(path: Path) -> list[Workload]:
    """Files that it names are looked for beside it."""
    parse = _parse_json if path.suffix.lower() == ".json" else parse_toml
    document = parse(read_text(path, "workload file"), str(path))
    document.require_version(VERSION, "workload file")
    workloads = []
    for number, table in enumerate(
        document.with_keys(("version", "workload"), "a workload file").tables("workload"), 1
    ):
        try:
            workloads.append(_workload(table.with_keys(_KEYS, "a workload"), as_path(path).parent))
        except Error as error:
            elsewhere = error.where and not error.where.startswith(f"{path}:")
            raise Error(
                f"workload {number}: {message_of(error) if elsewhere else error.message}", table.where
            ) from None
    if not workloads:
        raise Error("there is no [[workload]] in this file", document.where)
    return workloads
