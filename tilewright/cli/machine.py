"""The commands about this machine: what it can compile for, and what it has stored."""

from __future__ import annotations

import json
import textwrap
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from tilewright.cli import options as shared
from tilewright.dsl.errors import Error, suggest

cache = Typer(help="Show or clear what is stored: compiled kernels, tuned schedules and tuning trials.")


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*[Column(name, overflow="fold") for name in header], box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _targets() -> list[dict[str, Any]]:
    from tilewright.runtime.cpus import why_not_runnable
    from tilewright.runtime.roofline import describe_hardware
    from tilewright.runtime.target_names import list_targets
    from tilewright.runtime.targets import CpuTarget, CudaTarget

    found: list[dict[str, Any]] = []
    for target in list_targets():
        if isinstance(target, CpuTarget):
            name, runs = target.name, not why_not_runnable(target)
            details = f"{target.vector_registers} vector registers of {8 * target.vector_bytes} bits"
            details = f"{describe_hardware(target)}, {details}" if name == "cpu" else details
        elif isinstance(target, CudaTarget):
            name, runs, details = target.name, True, f"{target.device}, {target.compute_units} compute units"
        else:
            from tilewright.runtime.opencl.devices import all_devices, flaw_of

            number = sum(each["name"].startswith("opencl") for each in found)
            flaw = flaw_of(all_devices()[number])
            name, runs = f"opencl:{number}", not flaw
            kind = "GPU" if target.is_gpu else "not a GPU"
            details = f"{target.device}, {kind}, {flaw or f'{target.compute_units} compute units'}"
        found.append({"name": name, "family": target.family, "runs_here": runs, "details": details})
    return found


def targets(as_json: shared.Json = False) -> None:
    """List what --target accepts."""
    found = _targets()
    if as_json:
        print(json.dumps({"version": 1, "targets": found}))
        return
    cores = [each for each in found if each["name"].startswith("aarch64") and ":" in each["name"]]
    cores = [each for each in cores if not each["name"].endswith(":dotprod")]
    rows = [[t["name"], t["family"], "yes" if t["runs_here"] else "no", t["details"]] for t in found if t not in cores]
    _print_table(["Target", "Family", "Runs here", "Details"], rows)
    names = ", ".join(dict.fromkeys(core["name"].partition(":")[2] for core in cores))
    print(
        "\n"
        + textwrap.fill(
            f"An Arm target may name its core, as in aarch64:cortex-a76: {names}.", 100, break_on_hyphens=False
        )
    )
    has_opencl = any(each["name"].startswith("opencl") for each in found)
    print("opencl alone is the best device." if has_opencl else "No OpenCL device was found.")


@cache.callback(invoke_without_command=True)
def _usage(context: Context, as_json: shared.Json = False) -> None:
    from tilewright.runtime import cache as stored

    if context.invoked_subcommand:
        return
    usage, limit = stored.usage(), stored.limit_bytes()
    if as_json:
        sections = {name: each._asdict() for name, each in usage.items()}
        print(json.dumps({"version": 1, "folder": str(stored.cache_dir()), "limit_bytes": limit, "sections": sections}))
        return
    print(f"{stored.cache_dir()}\n")
    _print_table(["Section", "Files", "MB"], [[k, str(v.files), f"{v.bytes / 2**20:.1f}"] for k, v in usage.items()])
    print(f"\nKernels are kept under {limit / 2**20:g} MB. `tilewright cache clear` removes them.")


@cache.command()
def clear(
    sections: Annotated[list[str] | None, Argument(help="kernels (the default), schedules or trials.")] = None,
    everything: Annotated[bool, Option("--all", help="All three, the results of tuning included.")] = False,
) -> None:
    """Remove compiled kernels or, if asked, what tuning has stored."""
    from tilewright.runtime import cache as stored

    chosen = stored.SECTIONS if everything else [name.lower() for name in sections or ["kernels"]]
    for name in set(chosen) - set(stored.SECTIONS):
        raise Error(f"the cache has no section {name!r}. {suggest(name, stored.SECTIONS)}")
    before = stored.usage()
    stored.clear(chosen)
    for name, each in before.items():
        if name in chosen or each.files:
            print(f"{'cleared' if name in chosen else 'kept'} {name}: {each.files} files, {each.bytes / 2**20:.1f} MB")
