"""The commands that make, run and inspect kernels."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tilewright.cli import options as shared
from tilewright.cli.naming import Named
from tilewright.dsl.errors import Error, suggest

if TYPE_CHECKING:
    from tilewright.runtime.artifact import Artifact


def build(
    op: Annotated[str, Argument(metavar="OP", help=f"{shared.OP_HELP}.")],
    args: shared.Args = None,
    consts: shared.Consts = None,
    sets: shared.Sets = None,
    targets: Annotated[
        list[str] | None, Option("--target", metavar="NAME", help="Default: cpu. With several, loading picks the best.")
    ] = None,
    schedule: shared.ScheduleFile = None,
    precision: shared.Precision = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="Or a folder, which gets the op's name + .twk")
    ] = ".",
) -> None:
    """Compile an op into a kernel file."""
    from tilewright.cli.outputs import noting_inputs, output_path
    from tilewright.runtime.files import check_outputs
    from tilewright.runtime.kernel import artifact_of
    from tilewright.runtime.kernel_file import save_variants

    named = Named(op, args, consts, sets, schedule, precision)
    with noting_inputs() as inputs:
        kernels = named.compiled(targets or ["cpu"], made_up_constants=False).kernels
    path = output_path(output, f"{kernels[0].name}.twk")
    check_outputs([path], inputs)
    save_variants(path, kernels)
    print(artifact_of(kernels[0]).signature)
    for kernel in kernels:
        print(f"  {kernel.target}: {artifact_of(kernel).schedule_origin}")
    print(f"wrote {path}")


def run(
    kernel: shared.OpOrKernel,
    args: Annotated[list[str] | None, Option("--arg", metavar="NAME=FILE.npy", help="An input.")] = None,
    outputs: Annotated[
        list[str] | None, Option("--output", "-o", metavar="FILE", help="A .npy for each result, one .npz or a folder.")
    ] = None,
    sizes: shared.Sizes = None,
    consts: shared.Consts = None,
    sets: shared.Sets = None,
    target: shared.TargetName = None,
    schedule: shared.ScheduleFile = None,
    precision: shared.Precision = None,
) -> None:
    """Run a kernel on .npy files. Without --output, the results are printed."""
    from tilewright.cli.array_files import result_paths, save_arrays
    from tilewright.cli.outputs import noting_inputs
    from tilewright.cli.parsing import parse_sizes
    from tilewright.runtime.files import check_outputs
    from tilewright.runtime.kernel import artifact_of

    named = Named(kernel, args, consts, sets, schedule, precision)
    with noting_inputs() as inputs:
        loaded, given, _ = named.runnable(target, made_up_constants=False)
    names = artifact_of(loaded).signature.output_names
    paths = result_paths(names, outputs) if outputs else []
    check_outputs(paths, inputs)
    for name, tensor in given.items():
        if tensor is None or tensor.data is None:
            raise Error(f"{loaded.name} needs the values of {name}: give --arg {name}=FILE.npy")
    result = loaded(*[tensor.data for tensor in given.values() if tensor], sizes=parse_sizes(sizes))
    arrays = dict(zip(names, result if isinstance(result, tuple) else [result], strict=True))
    for name, array in arrays.items():
        print(f"{name}: {array.dtype}{list(array.shape)}" + ("" if outputs else f"\n{array}"))
    if outputs:
        save_arrays(arrays, paths)
        print("\n".join(f"wrote {path}" for path in paths))


def _print_artifact(artifact: Artifact) -> None:
    target, constants = artifact.code.target, artifact.constants
    print(f"\ntarget: {target.name}" + (f" ({target.family})" if target.family != target.name else ""))
    if constants:
        print(f"constants: {len(constants)}, {sum(constant.nbytes for constant in constants):,} bytes")
    print(f"schedule: {artifact.schedule_origin}\n\n{artifact.schedule.rstrip()}")


def show(
    kernel: shared.OpOrKernel,
    source: Annotated[
        str | None, Option(metavar="KIND", help="Print only this: axes, schedule, loops, ir, llvm, asm or opencl.")
    ] = None,
    args: shared.Args = None,
    consts: shared.Consts = None,
    sets: shared.Sets = None,
    target: shared.TargetName = None,
    schedule: shared.ScheduleFile = None,
    precision: shared.Precision = None,
) -> None:
    """Print a kernel's signature, targets and schedules, or its code."""
    from tilewright.runtime.container import FORMAT_VERSION, read_variants
    from tilewright.runtime.kernel import Kernel, artifact_of

    named = Named(kernel, args, consts, sets, schedule, precision)
    if named.is_kernel_file:
        named.refuse_compiling(arg=args)
        variants = {dense.code.target.name: dense for dense, _ in read_variants(kernel)}
        kernels = [Kernel(each) for name, each in variants.items() if name.lower().startswith((target or "").lower())]
        if not kernels:
            raise Error(f"{kernel} holds no code for {target}. {suggest(target, variants)}")
    else:
        kernels = named.compiled([target or "cpu"], made_up_constants=True).kernels
    if source:
        print(kernels[0].source(source.lower()).rstrip())
        return
    print(artifact_of(kernels[0]).signature)
    if attributes := kernels[0].attributes:
        print("attributes:", ", ".join(f"{name}={value!r}" for name, value in attributes.items()))
    if named.is_kernel_file:
        print(f"format version: {FORMAT_VERSION}")
    for each in kernels:
        _print_artifact(artifact_of(each))


def _timing_facts(artifact: Artifact, hardware: str) -> dict[str, object]:
    name, target, origin = artifact.signature.name, artifact.code.target.name, artifact.schedule_origin
    return {"version": 1, "name": name, "target": target, "hardware": hardware, "origin": origin}


def bench(
    kernel: shared.OpOrKernel,
    args: shared.Args = None,
    consts: shared.Consts = None,
    sets: shared.Sets = None,
    sizes: shared.Sizes = None,
    target: shared.TargetName = None,
    schedule: shared.ScheduleFile = None,
    precision: shared.Precision = None,
    seconds: shared.Seconds = 1.0,
    as_json: shared.Json = False,
) -> None:
    """Time a kernel, with its arrays already in place. Inputs that are not files get random values."""
    from tilewright.cli.parsing import parse_sizes
    from tilewright.cli.timing import stopwatch_for
    from tilewright.runtime.kernel import artifact_of
    from tilewright.runtime.profiling import format_seconds
    from tilewright.runtime.roofline import describe_hardware

    named = Named(kernel, args, consts, sets, schedule, precision)
    loaded, given, program = named.runnable(target, made_up_constants=True)
    watch = stopwatch_for(loaded, given, parse_sizes(sizes), program)
    artifact, times = artifact_of(loaded), sorted(watch.samples(seconds))
    median, hardware = statistics.median(times), describe_hardware(artifact.code.target)
    if as_json:
        facts = _timing_facts(artifact, hardware)
        print(json.dumps({**facts, "seconds": median, "fastest": times[0], "samples": len(times)}))
        return
    print(f"{artifact.signature}\n{hardware}; {artifact.schedule_origin}")
    print(f"median {format_seconds(median)}, fastest {format_seconds(times[0])}, {len(times)} samples")


def profile(
    kernel: shared.OpOrKernel,
    args: shared.Args = None,
    consts: shared.Consts = None,
    sets: shared.Sets = None,
    sizes: shared.Sizes = None,
    target: shared.TargetName = None,
    schedule: shared.ScheduleFile = None,
    precision: shared.Precision = None,
    seconds: shared.Seconds = 1.0,
    as_json: shared.Json = False,
    trace: Annotated[
        str | None, Option("--trace", metavar="FILE", help="Write a Chrome trace, which Perfetto opens.")
    ] = None,
) -> None:
    """Time each stage of a kernel, and say where it was written and how near it is to the machine's limits."""
    from tilewright.cli.outputs import noting_inputs, output_path
    from tilewright.cli.parsing import parse_sizes
    from tilewright.cli.timing import stopwatch_for
    from tilewright.runtime.files import check_outputs, write_atomically
    from tilewright.runtime.kernel import artifact_of
    from tilewright.runtime.profiling import chrome_trace
    from tilewright.runtime.roofline import describe_hardware

    named = Named(kernel, args, consts, sets, schedule, precision)
    with noting_inputs() as inputs:
        loaded, given, program = named.runnable(target, made_up_constants=True)
    paths = [] if trace is None else [output_path(trace, f"{loaded.name}.trace.json")]
    check_outputs(paths, inputs)
    rows = stopwatch_for(loaded, given, parse_sizes(sizes), program).profile(seconds)
    artifact = artifact_of(loaded)
    hardware = describe_hardware(artifact.code.target)
    for path in paths:
        write_atomically(path, json.dumps(chrome_trace(rows, f"{loaded.name} on {hardware}")).encode())
    if as_json:
        facts = _timing_facts(artifact, hardware)
        print(json.dumps({**facts, "seconds": rows.seconds, "stages": [vars(row) for row in rows]}))
        return
    print(
        artifact.signature,
        f"{hardware}; {artifact.schedule_origin}",
        rows,
        *[f"wrote {path}" for path in paths],
        sep="\n",
    )


def export(
    kernel: Annotated[Path, Argument(metavar="FILE.twk", help="A kernel file.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write into.")] = Path("."),
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Of the C function. Default: the op's.")] = None,
    target: Annotated[str | None, Option(metavar="NAME", help="Which of the file's targets to export.")] = None,
) -> None:
    """Write a C header, and an object file or OpenCL source, for programs without Python."""
    from tilewright.export import export as export_files

    for path in export_files(kernel, output, name, target=target):
        print(f"wrote {path}")
