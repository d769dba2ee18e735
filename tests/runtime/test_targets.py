"""Naming targets, and compiling for them."""

import ctypes
import dataclasses
import os
import subprocess
import sys

import pytest

import tilewright as tw
from tilewright.runtime.cpus import NAMED_CPUS, host_cpu, why_not_runnable
from tilewright.runtime.llvm import compile_ir, load_object
from tilewright.runtime.opencl import devices
from tilewright.runtime.target_names import list_targets, resolve_target
from tilewright.runtime.targets import OpenClTarget

DOUBLE = """
define void @double(ptr %at) {
  %value = load <16 x float>, ptr %at, align 4
  %twice = fadd <16 x float> %value, %value
  store <16 x float> %twice, ptr %at, align 4
  ret void
}
"""


@pytest.mark.parametrize(
    ("name", "register"), [("x86-64-v2", "xmm"), ("x86-64-v3", "ymm"), ("x86-64-v4", "zmm"), ("aarch64", ".4s")]
)
def test_vectors_are_as_wide_as_the_target_says(name, register):
    target = resolve_target(name)
    adds = [line for line in compile_ir(DOUBLE, target, assembly=True).splitlines() if "add" in line]
    assert len(adds) == 64 // target.vector_bytes and all(register in line for line in adds)


def test_llvm_knows_every_named_cpu_and_feature(capfd):
    for target in host_cpu(), *NAMED_CPUS.values():
        assert compile_ir(DOUBLE, target)
    assert capfd.readouterr().err == ""


def test_code_uses_only_the_listed_features_whatever_the_core():
    masked = dataclasses.replace(resolve_target("x86-64-v3"), cpu="skylake-avx512")
    assert "zmm" not in compile_ir(DOUBLE, masked, assembly=True)


def test_names_as_people_write_them():
    assert resolve_target(" X86_64-V3 ") is resolve_target("x86-64-v3")
    assert resolve_target("arm64:Cortex-A76") is resolve_target("aarch64:cortex-a76")


@pytest.mark.parametrize(
    ("name", "message"),
    [("x86-64-v9", "unknown target"), ("aarch64:cortex-76", "mean 'aarch64:cortex-a76'"), (None, "a target is a name")],
)
def test_unknown_names_are_refused(name, message):
    with pytest.raises(tw.Error, match=message):
        resolve_target(name)


def test_missing_instructions_are_named():
    newer = dataclasses.replace(host_cpu(), features=host_cpu().features | {"amx-tile", "sme"})
    assert why_not_runnable(host_cpu()) is None
    assert "amx-tile, sme" in why_not_runnable(newer)


def test_loaded_code_runs_and_bad_code_raises():
    library = load_object(compile_ir(DOUBLE, host_cpu()), ["double"])
    values = (ctypes.c_float * 16)(*range(16))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["double"])(values)
    assert list(values) == list(range(0, 32, 2))
    with pytest.raises(RuntimeError):
        compile_ir("define i32 @f() {\n%a = add i32 %a, 1\nret i32 %a\n}", host_cpu())
    with pytest.raises(RuntimeError):
        load_object(b"not an object", ["double"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_compiles_leak_less_than_25_megabytes():
    from tests.support import resident_bytes

    for count in (50, 1000):
        before = resident_bytes()
        for _ in range(count):
            load_object(compile_ir(DOUBLE, host_cpu()), ["double"])
    assert resident_bytes() - before < 25 * 2**20


def test_opencl_devices_by_index_and_name(opencl):
    listed = [target for target in list_targets() if isinstance(target, OpenClTarget)]
    for index, (target, device) in enumerate(zip(listed, devices.all_devices(), strict=True)):
        if devices.flaw_of(device):  # as the PoCL from pip is, on a newer CPU
            with pytest.raises(tw.Error, match="choose another target"):
                resolve_target(f"opencl:{index}")
        else:
            assert resolve_target(f"opencl:{index}") == target
            assert resolve_target(target.name).device == target.device
    for wrong in "opencl:99", "opencl:no such device":
        with pytest.raises(tw.Error, match="no OpenCL device matches .*opencl:0 is"):
            resolve_target(wrong)


def test_without_a_device_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(devices.cl, "get_platforms", list)
    with pytest.raises(tw.Error, match=r"pip install 'tilewright\[pocl\]'"):
        devices.all_devices.__wrapped__()


def test_pocl_without_a_linker_is_refused_before_it_aborts(opencl):
    if not devices.is_pocl(devices.find_device()):
        pytest.skip("the best device is not PoCL's")
    script = "from tests.handmade import *; mirror('opencl')(data(2, 2))"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 1 and "needs the linker `ld`" in done.stderr
