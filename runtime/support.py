"""The native code that CPU kernels share: the thread pool, scratch memory, and the quick way in from Python."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite

from tilewright.dsl.errors import Error
from tilewright.runtime import cache
from tilewright.runtime.artifact import FRAME_VERSION
from tilewright.runtime.cpus import A53_FIX, architecture, host_cpu
from tilewright.runtime.exclusive import exclusive
from tilewright.runtime.files import fill_template
from tilewright.runtime.llvm import compile_ir, load_object
from tilewright.runtime.targets import CpuTarget

MAX_THREADS = 256  # the number of shares in pool.ll
POINTER_BYTES = 8
_METH_FASTCALL = 0x80


def _read_ir(name: str, **values: object) -> str:
    return fill_template(Path(__file__).with_name(name), **values)


def shared_ir(target: CpuTarget) -> str:
    """What exported kernels need too. Attribute group #0 keeps a function to what every CPU of its kind has."""
    if architecture(target.triple) == "x86_64":
        pause, cpu, features = "call void @llvm.x86.sse2.pause()", "x86-64", "+sse2"
    else:
        pause, cpu, features = "call void @llvm.aarch64.hint(i32 1)", "generic", f"+neon,{A53_FIX}"
    pool = _read_ir("pool.ll", pause=pause, monotonic_clock=6 if "apple" in target.triple else 1)
    baseline = f'attributes #0 = {{ nounwind "target-cpu"="{cpu}" "target-features"="{features}" }}\n'
    frame = _read_ir("frame.ll", version=FRAME_VERSION)
    return pool + _read_ir("scratch.ll") + _read_ir("quota.ll") + frame + baseline


def _usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return support().within_quota(cpus, b"")


def thread_count() -> int:
    """TILEWRIGHT_NUM_THREADS, or else the CPUs that this process may use."""
    setting = os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise Error(f"TILEWRIGHT_NUM_THREADS must be a positive whole number, not {setting!r}")
    return min(int(setting) if setting else _usable_cpus(), MAX_THREADS)


def support_code() -> bytes:
    """The object for this machine, from the disk cache if possible: compiling it takes longer than importing."""
    host = host_cpu()
    text = shared_ir(host) + _read_ir("replay.ll", type_offset=object.__basicsize__ - POINTER_BYTES)
    key = f"support {llvmlite.__version__} {host.triple} {text}"
    code = cache.fetch_bytes(key)
    if code is None:
        code = compile_ir(text, host)
        cache.store_bytes(key, code)
    return code


class _MethodDefinition(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


class Support:
    """The entry points of replay.ll, scratch.ll and quota.ll."""

    def __init__(self) -> None:
        code = support_code()
        shared = [f"tilewright1_{name}" for name in ("reset_pool", "free_scratch", "within_quota")]
        library = load_object(code, ["tilewright_replay", *shared])
        definition = _MethodDefinition(b"replay", library["tilewright_replay"], _METH_FASTCALL, None)
        # Never released, not even at exit: unloading the code under a spinning worker would crash.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, definition)))
        new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        procedure = ctypes.PYFUNCTYPE(None)
        self.replay: Callable[[list[Any], tuple[Any, ...], Any], Any] = new_builtin(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )(ctypes.addressof(definition), None, None)
        counter = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
        self.within_quota: Callable[[int, bytes], int] = counter(library["tilewright1_within_quota"])
        # An instance frees idle scratch when it goes. Its `__del__` is native, so it cannot swallow a Ctrl-C.
        self.scratch_user = type("ScratchUser", (), {"__del__": procedure(library["tilewright1_free_scratch"])})
        os.register_at_fork(after_in_child=procedure(library["tilewright1_reset_pool"]))


_support = functools.cache(Support)


def support() -> Support:
    with exclusive():  # two copies would mean two pools
        return _support()
