"""The kernel that a command names: loaded from a file, or compiled from an op and the options that go with it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tilewright.dsl.errors import Error, suggest

if TYPE_CHECKING:
    from tilewright.cli.parsing import Tensor
    from tilewright.dsl.tensors import Program
    from tilewright.runtime.kernel import Kernel


class Compiled(NamedTuple):
    kernels: list[Kernel]  # one for each target
    program: Program
    inputs: dict[str, Tensor]


class Named(NamedTuple):
    """An op or a kernel file, and the values of --arg, --const, --set, --schedule and --precision."""

    name: str
    args: list[str] | None
    consts: list[str] | None
    sets: list[str] | None
    schedule: Path | None
    precision: str | None

    @property
    def is_kernel_file(self) -> bool:
        if self.name.lower().endswith((".onnx", ".py")) or ".py:" in self.name:
            return False
        return self.name.lower().endswith(".twk") or os.sep in self.name or os.path.isfile(self.name)

    def refuse_compiling(self, **others: object) -> None:
        given = {"const": self.consts, "set": self.sets, "schedule": self.schedule, "precision": self.precision}
        for option in (option for option, value in (given | others).items() if value):
            raise Error(
                f"{self.name} is already compiled, so --{option} does not apply: use it with `tilewright build`"
            )

    def compiled(self, targets: list[str], *, made_up_constants: bool) -> Compiled:
        from tilewright.cli.request import Request
        from tilewright.compiler import as_precision, compile_traced
        from tilewright.runtime.target_names import resolve_target

        resolved = dict.fromkeys(map(resolve_target, targets))
        request = Request.of(self.name, self.args, self.consts, self.sets)
        program = request.program(made_up_constants=made_up_constants)
        kernels = [compile_traced(program, each, self.schedule, as_precision(self.precision)) for each in resolved]
        return Compiled(kernels, program, dict(request.inputs))

    def runnable(
        self, target: str | None, *, made_up_constants: bool
    ) -> tuple[Kernel, dict[str, Tensor | None], Program | None]:
        """A kernel, what --arg gave for each of its inputs, and its definition unless it came from a file."""
        from tilewright.cli.parsing import pairs, read_tensors
        from tilewright.runtime.kernel import artifact_of
        from tilewright.runtime.kernel_file import load

        program: Program | None = None
        if self.is_kernel_file:
            self.refuse_compiling(target=target)
            kernel, given = load(self.name), read_tensors(pairs(self.args, "--arg"))
        else:
            (kernel,), program, given = self.compiled([target or "cpu"], made_up_constants=made_up_constants)
        names = artifact_of(kernel).signature.input_names
        for unknown in given.keys() - names:
            raise Error(f"{kernel.name} has no input {unknown!r}. {suggest(unknown, names)}")
        return kernel, {name: given.get(name) for name in names}, program
