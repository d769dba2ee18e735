"""Turning a kernel file into what a C or C++ build needs, with no trace of Python in it."""

from __future__ import annotations

import os
from pathlib import Path

from tilewright.dsl.errors import Error, suggest
from tilewright.export.cpu_object import cpu_object
from tilewright.export.header import header
from tilewright.export.interface import Interface
from tilewright.export.opencl_host import opencl_host
from tilewright.runtime.artifact import CpuCode, Variant
from tilewright.runtime.container import read_variants
from tilewright.runtime.cpus import why_not_runnable
from tilewright.runtime.files import as_path, check_outputs, identity_of, write_atomically
from tilewright.runtime.kernel_file import preference

__all__ = ["export"]


def _choose(variants: list[Variant], target: str | None) -> Variant:
    if target is None:
        runnable = [
            v for v in variants if isinstance(v.dense.code, CpuCode) and not why_not_runnable(v.dense.code.target)
        ]
        return max(runnable, key=preference, default=variants[0])
    names = [variant.dense.code.target.name for variant in variants]
    wanted = target.strip().lower()
    exact = [variant for variant, name in zip(variants, names, strict=True) if name.lower() == wanted]
    partial = [variant for variant, name in zip(variants, names, strict=True) if name.lower().startswith(f"{wanted}:")]
    if not exact and not partial:
        raise Error(f"the kernel file has no code for {target!r}. {suggest(target, names)}")
    return (exact or partial)[0]


def export(
    kernel_file_path: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    name: str | None = None,
    *,
    target: str | None = None,
) -> list[Path]:
    """Write NAME.h and NAME.o or, for an OpenCL kernel, NAME.h, NAME.c and NAME.cl. Returns their paths.

    `name` is also the C function's, and by default the op's. From a file of several targets, `target` picks one;
    by default the best CPU code that runs on this machine, or else the first.
    """
    variant = _choose(read_variants(kernel_file_path), target)
    interface = Interface(variant, name)
    files: dict[str, bytes | str] = {"h": header(interface)}
    if isinstance(variant.dense.code, CpuCode):
        files["o"] = cpu_object(interface, variant)
    else:
        files |= {"c": opencl_host(interface), "cl": variant.dense.code.source}
    paths = [as_path(output_dir) / f"{interface.name}.{suffix}" for suffix in files]
    check_outputs(paths, [identity_of(as_path(kernel_file_path))])
    for path, content in zip(paths, files.values(), strict=True):
        write_atomically(path, content)
    return paths
