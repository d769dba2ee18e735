"""Building and running C programs that use exported kernels, natively or under qemu."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import need

SOURCES = Path(__file__).parent / "c"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
NATIVE, FOREIGN = ("x86-64-v2", "aarch64") if platform.machine() == "x86_64" else ("aarch64", "x86-64-v2")


def tool(name):
    need(sys.platform == "linux" and shutil.which(name), f"{name} is not installed")
    return name


def execute(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, source, target, emulated_cpu=None):
    """Link `source` with everything exported to `folder`, and return the command that runs it."""
    compiler, libraries, emulator = ["cc"], ["-lm", "-pthread"], []
    architecture = "aarch64" if target.startswith("aarch64") else "x86_64"
    if target == "opencl":
        need(Path("/usr/include/CL/cl.h").exists(), "the OpenCL headers are not installed (ocl-icd-opencl-dev)")
        libraries = ["-lOpenCL"]
    elif target != "cpu" and (architecture != platform.machine() or emulated_cpu):
        if architecture != platform.machine():
            compiler = [f"{architecture}-linux-gnu-gcc"]
        libraries.append("-static")
        emulator = [tool(f"qemu-{architecture}"), "-cpu", emulated_cpu or "max"]
    exported = [path for path in Path(folder).iterdir() if path.suffix in (".o", ".c") and path != source]
    includes = [f"-I{folder}", f"-I{SOURCES}"]
    execute(tool(*compiler), "-std=c99", *STRICT, *includes, source, *exported, *libraries, "-o", folder / "program")
    return [*emulator, folder / "program"]


def environment_of(emulated):
    return os.environ | {"TILEWRIGHT_NUM_THREADS": "3"} | ({"EMULATED": "1"} if emulated else {})


def build_and_run(folder, source, target, emulated_cpu=None):
    """What the program prints, when run in `folder`."""
    command = build(folder, source, target, emulated_cpu)
    return execute(*command, cwd=folder, env=environment_of(len(command) > 1))
