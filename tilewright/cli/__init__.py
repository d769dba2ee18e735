"""The `tilewright` command. Each command imports what it needs, so that running a kernel never loads the compiler."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated, Any

import typer

import tilewright
from tilewright.cli import kernels, machine, options, tune
from tilewright.dsl.errors import Error

app = typer.Typer(
    help="Compile, tune, run and export kernels. An OP is a library name, FILE.py:NAME, or a .onnx model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = tune.tune, kernels.build, kernels.run, kernels.show, kernels.bench, kernels.profile, kernels.export
for command in *_COMMANDS, machine.targets:
    app.command()(command)
app.add_typer(machine.cache, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tilewright {tilewright.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names may be beyond the locale
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="tilewright")
        except (Error, MemoryError) as error:
            print(f"error: {options.message_of(error)}", file=sys.stderr)
            sys.exit(1)
