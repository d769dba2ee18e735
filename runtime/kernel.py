"""A compiled kernel, as users hold it."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from tilewright.dsl.errors import Error, suggest, user_line
from tilewright.dsl.spec import Spec
from tilewright.runtime.artifact import Artifact, CpuCode, CudaCode, Variant
from tilewright.runtime.container import pack, pieces_of, unpack
from tilewright.runtime.files import write_atomically
from tilewright.runtime.lines import with_lines
from tilewright.runtime.sizes import GivenSizes, given_sizes
from tilewright.runtime.timeline import Timeline

if TYPE_CHECKING:
    from tilewright.runtime.profiling import Profile

__all__ = ["Kernel"]
_PROFILE_SECONDS = 0.2


class _Runner(Protocol):
    @property
    def replay(self) -> Callable[[tuple[Any, ...], Any], Any]:
        """Repeats a call whose like has been checked before, or returns None."""

    def call(self, arrays: tuple[Any, ...], named: dict[str, Any], out: Any, given: GivenSizes) -> Any: ...


def _compile_strided(build: Callable[[], Artifact] | None) -> Artifact | None:
    try:
        return build() if build else None
    except Error:  # say, a schedule that only dense arrays allow: views are then copied
        return None


class Kernel:
    """Made by `tw.compile`, `tw.tune` and `tw.load`. Any number of threads may call it at once."""

    def __init__(
        self,
        artifact: Artifact,
        *,
        strided: Callable[[], Artifact] | None = None,
        source: Callable[[str], str] | None = None,
    ) -> None:
        self._artifact = artifact
        self._strided = functools.cache(functools.partial(_compile_strided, strided))
        self._source = source
        self._runner: _Runner | None = None
        self._replay: Callable[[tuple[Any, ...], Any], Any] = lambda arrays, out: None

    def __call__(self, /, *arrays: Any, out: Any = None, sizes: Mapping[str, int] | None = None, **named: Any) -> Any:
        """Run on the inputs, given in order or by name, and return the output or a tuple of them.

        `out` is where to write. `sizes` gives the symbolic sizes that neither the inputs nor `out` determine.
        """
        try:
            if sizes is None and not named:
                result = self._replay(arrays, out)
                if result is not None:
                    return result
            return (self._runner or prepare(self)).call(
                arrays, named, out, given_sizes(self._artifact.signature, sizes)
            )
        except Error as error:
            raise Error(f"{self.name}: {error.message}", error.where or user_line()) from None

    def profile(
        self, /, *arrays: Any, out: Any = None, sizes: Mapping[str, int] | None = None, **named: Any
    ) -> Profile:
        """Make this call many times, and return a row for each stage. Printed, they are a table."""
        from tilewright.runtime.profiling import summarise

        return summarise(time_steps(self, arrays, named, out, sizes, _PROFILE_SECONDS))

    @property
    def name(self) -> str:
        return self._artifact.signature.name

    @property
    def target(self) -> str:
        return self._artifact.code.target.name

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self._artifact.signature.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self._artifact.signature.outputs

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(self._artifact.signature.attributes)

    def source(self, kind: str = "loops") -> str:
        """The kernel as text: "axes", "schedule", "bounds", "loops", "ir"; then "llvm", "asm" or "opencl", "ptx"."""
        code = self._artifact.code
        kept = {"schedule": self._artifact.schedule, **self._artifact.sources}
        if kind == "axes" and kind in kept:
            return with_lines(kept[kind], self._artifact.lines)
        if isinstance(code, CudaCode):
            kept["ptx"] = code.ptx
        if not isinstance(code, CpuCode):
            kept["opencl"] = code.source
        elif kind in ("llvm", "asm"):
            from tilewright.runtime.llvm import as_text, compile_ir

            return as_text(code.llvm_ir) if kind == "llvm" else compile_ir(code.llvm_ir, code.target, assembly=True)
        if isinstance(kind, str) and kind in kept:
            return kept[kind]
        if kind == "ir" and self._source:
            return self._source(kind)
        kinds = [*kept, *["ir"] * bool(self._source), *["llvm", "asm"] * isinstance(code, CpuCode)]
        raise Error(f"this kernel for {self.target} has no source {kind!r}. {suggest(kind, kinds)}", user_line())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a kernel file, for `tw.load` and `tilewright export`."""
        write_atomically(path, pieces_of([variant_of(self)]))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies hold the bytes of a kernel file, since loaded code cannot move."""
        return from_bytes, (pack([variant_of(self)]),)

    def __repr__(self) -> str:
        return f"<kernel {self._artifact.signature} for {self.target}>"


def kernel_of(variant: Variant) -> Kernel:
    dense, strided = variant
    return Kernel(dense, strided=(lambda: strided) if strided else None)


def from_bytes(content: bytes) -> Kernel:
    return kernel_of(unpack(io.BytesIO(content), "the pickled kernel")[0])


def artifact_of(kernel: Kernel) -> Artifact:
    return kernel._artifact


def _with_bitcode(artifact: Artifact) -> Artifact:
    from tilewright.runtime.llvm import as_bitcode

    assert isinstance(artifact.code, CpuCode)
    return replace(artifact, code=replace(artifact.code, llvm_ir=as_bitcode(artifact.code.llvm_ir)))


def variant_of(kernel: Kernel) -> Variant:
    """What a file holds of `kernel`. The code for views is compiled now, if no call has yet needed it."""
    artifact = kernel._artifact
    if not isinstance(artifact.code, CpuCode):
        return Variant(artifact, None)
    from tilewright.runtime.support import support_code

    support_code()  # so that the process that loads the file finds it cached
    strided = kernel._strided()
    return Variant(_with_bitcode(artifact), strided and _with_bitcode(strided))


def _new_runner(kernel: Kernel, timeline: Timeline | None) -> _Runner:
    if isinstance(kernel._artifact.code, CpuCode):
        from tilewright.runtime.cpu import CpuRunner

        return CpuRunner(kernel._artifact, kernel._strided, timeline)
    if isinstance(kernel._artifact.code, CudaCode):
        from tilewright.runtime.cuda.runner import CudaRunner

        return CudaRunner(kernel._artifact, timeline)
    from tilewright.runtime.opencl.runner import OpenClRunner

    return OpenClRunner(kernel._artifact, timeline)


def time_steps(
    kernel: Kernel, arrays: tuple[Any, ...], named: dict[str, Any], out: Any, sizes: Any, seconds: float
) -> Timeline:
    """The calls go through a runner of their own, so that the kernel's usual one never has to ask about timing."""
    try:
        if kernel._artifact.steps is None:
            raise Error("its file was saved by a release without the profiler; build it again to profile it")
        timeline, given = Timeline(), given_sizes(kernel._artifact.signature, sizes)
        runner = _new_runner(kernel, timeline)
        results = runner.call(arrays, named, out, given)
        timeline.sample(lambda: runner.call(arrays, named, results, given), seconds)
    except Error as error:
        raise Error(f"{kernel.name}: {error.message}", error.where or user_line()) from None
    return timeline


def prepare(kernel: Kernel) -> _Runner:
    """Load the code now instead of at the first call. Raises Error if it cannot run on this machine."""
    if kernel._runner is None:
        runner = _new_runner(kernel, None)
        kernel._runner, kernel._replay = runner, runner.replay
    return kernel._runner
