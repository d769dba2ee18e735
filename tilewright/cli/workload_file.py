"""A file that lists workloads to tune together. Its keys are the options of `tilewright tune`."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path

from tilewright.cli.options import message_of
from tilewright.cli.parsing import as_tuples, parse_value, read_tensors
from tilewright.cli.request import Request, find_op
from tilewright.dsl.errors import Error
from tilewright.schedules.toml_text import Table, as_tables, parse_toml, read_text
from tilewright.tuning.measure import typical_sizes
from tilewright.tuning.task import Workload

VERSION = 1
_KEYS = ("op", "name", "calls", "arg", "const", "set", "size")


def workload_of(request: Request, sizes: dict[str, int], name: str = "", calls: float = 1.0) -> Workload:
    examples = {name: tensor.data for name, tensor in request.inputs.items()}
    program = request.program(made_up_constants=True)
    return Workload(program, typical_sizes(program.sizes, sizes), examples, name, calls)


def _document(path: Path) -> Table:
    text = read_text(path, "workload file")
    if path.suffix.lower() != ".json":
        return parse_toml(text, str(path))
    try:
        document = as_tables(json.loads(text), str(path))
    except (ValueError, RecursionError) as error:
        raise Error(
            f"not valid JSON: {getattr(error, 'msg', error)}", f"{path}:{getattr(error, 'lineno', 1)}"
        ) from None
    if not isinstance(document, Table):
        raise Error(f'a workload file holds {{"version": {VERSION}, "workload": [...]}}', f"{path}:1")
    return document


def _workload(table: Table, folder: Path) -> Workload:
    def beside(text: str) -> str:
        return str(folder / text) if re.search(r"\.(npy|py|onnx)(:|$)", text, re.IGNORECASE) else text

    inputs, constants = (
        read_tensors({name: beside(str(value)) for name, value in table.table(key).items()}) for key in ("arg", "const")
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
    document = _document(path)
    document.require_version(VERSION, "workload file")
    workloads = []
    for number, table in enumerate(
        document.with_keys(("version", "workload"), "a workload file").tables("workload"), 1
    ):
        try:
            workloads.append(_workload(table.with_keys(_KEYS, "a workload"), path.parent))
        except Error as error:
            elsewhere = error.where and not error.where.startswith(f"{path}:")
            raise Error(
                f"workload {number}: {message_of(error) if elsewhere else error.message}", table.where
            ) from None
    if not workloads:
        raise Error("there is no [[workload]] in this file", str(path))
    return workloads
