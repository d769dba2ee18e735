"""What several commands share: options, and how errors read."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tilewright.dsl.errors import Error

OP_HELP = "A library op, FILE.py:NAME, or a .onnx model"

OpOrKernel = Annotated[str, Argument(metavar="KERNEL", help=f"A kernel file. Or, to compile first: {OP_HELP[2:]}.")]
Args = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=TENSOR", help="An input: SHAPE[:DTYPE[:SCALE:ZERO_POINT]] or a .npy file."),
]
Consts = Annotated[list[str] | None, Option("--const", metavar="NAME=TENSOR", help="A tensor to build in.")]
Sets = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="An attribute, such as stride=2.")]
Sizes = Annotated[list[str] | None, Option("--size", metavar="NAME=N", help="The value of a symbolic size.")]
TargetName = Annotated[
    str | None,
    Option("--target", metavar="NAME", help="cpu (the default), opencl, or another of `tilewright targets`."),
]
ScheduleFile = Annotated[Path | None, Option("--schedule", metavar="FILE", help="A schedule file.")]
Precision = Annotated[str | None, Option("--precision", metavar="NAME", help="exact (the default), fast or tf32.")]
Seconds = Annotated[float, Option("--seconds", min=0.001, max=3600, metavar="S", help="How long to keep timing.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def is_in_typer(line: str) -> bool:
    return line.startswith(os.path.dirname(typer.__file__))


def message_of(error: Exception) -> str:
    """An error is placed at the nearest caller outside the package. For a command that is typer, which helps nobody."""
    return error.message if isinstance(error, Error) and is_in_typer(error.where or "") else str(error)
