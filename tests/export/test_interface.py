"""The C interface of exported kernels, on a kernel written by hand."""

import ctypes
import dataclasses
import itertools
import sys

import pytest

import tilewright as tw
from tests.c_programs import FOREIGN, NATIVE, SOURCES, STRICT, build_and_run, execute, tool
from tests.handmade import H, W, mirror, mirror_artifact
from tests.support import ROOT
from tilewright.dsl.conditions import any_of, holds, is_zero, less, negate
from tilewright.dsl.index import choice, evaluate_index, maximum, minimum, size_var
from tilewright.dsl.tensors import Requirement
from tilewright.export import export
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.kernel_file import save_variants


def exported(folder, kernel, name=None):
    kernel.save(folder / "kernel.twk")
    return export(folder / "kernel.twk", folder, name)


def with_signature(target, **fields):
    artifact = mirror_artifact(target)
    return Kernel(dataclasses.replace(artifact, signature=dataclasses.replace(artifact.signature, **fields)))


@pytest.mark.parametrize("name", ["cpu", FOREIGN])
def test_the_cpu_interface(tmp_path, name):
    assert [path.name for path in exported(tmp_path, mirror(name))] == ["mirror.h", "mirror.o"]
    exported(tmp_path, mirror(name), "twin")
    assert "int mirror(const float *x, float *out, int64_t H, int64_t W);" in (tmp_path / "mirror.h").read_text()
    assert build_and_run(tmp_path, SOURCES / "cpu_interface.c", name) == "passed\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cpu", "printed"),
    [
        ("x86-64-v2", "qemu64", "lacks instructions"),
        ("x86-64-v2", "Nehalem", "passed"),
        ("x86-64-v3", "Nehalem", "lacks instructions"),
        ("x86-64-v3", "Haswell", "passed"),
        ("x86-64-v3", "Haswell,-xsave", "lacks instructions"),
        ("x86-64-v4", "Haswell", "lacks instructions"),
        ("aarch64:cortex-a76", "cortex-a53", "lacks instructions"),
        ("aarch64:cortex-a76", "cortex-a76", "passed"),
    ],
)
def test_an_older_cpu_gets_a_status_instead_of_a_crash(tmp_path, name, cpu, printed):
    for function in "mirror", "twin":
        exported(tmp_path, mirror(name), function)
    assert printed in build_and_run(tmp_path, SOURCES / "cpu_interface.c", name, cpu)


@pytest.mark.parametrize("image", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_opencl_interface(tmp_path, opencl, image):
    paths = exported(tmp_path, Kernel(mirror_artifact(opencl, image=image)))
    assert [path.name for path in paths] == ["mirror.h", "mirror.c", "mirror.cl"]
    assert build_and_run(tmp_path, SOURCES / "opencl_interface.c", opencl) == "passed\n"


def shared_library(folder, paths):
    opencl = paths[1].suffix == ".c"
    execute(tool("cc"), "-shared", "-fPIC", "-Wl,-z,text", paths[1], *["-lOpenCL"] * opencl, "-o", folder / "kernel.so")
    return ctypes.CDLL(str(folder / "kernel.so"))


def test_c_computes_sizes_as_python_does(tmp_path, target):
    shape = ((H - 4) // (W - 3) + 9, (H - 4) % (W - 3) + 9, choice(H - W, minimum(H * W, 7), maximum(H, 2)), H - 1)
    rule = any_of([less(H, W), is_zero(H - 2 * W), negate(is_zero(H % 2))])
    kernel = with_signature(target, outputs=(tw.spec(shape),), requirements=(Requirement(rule, "no"),))
    output_shapes = shared_library(tmp_path, exported(tmp_path, kernel)).mirror_output_shapes
    for h, w in itertools.product(range(9), repeat=2):
        found, values = (ctypes.c_int64 * 4)(), {H.atom: h, W.atom: w}
        status = output_shapes(found, ctypes.c_int64(h), ctypes.c_int64(w))
        assert status == (100 if not holds(rule, values) else 2 if h == 0 else 0)
        assert status or list(found) == [evaluate_index(extent, values) for extent in shape]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("float", "float_kernel"),
        ("größe", "grosse"),
        ("tanh", "tanh_kernel"),
        ('"*/ 図??/', "u56f3"),
        ("2d", "v_2d_kernel"),
        ("overlap", "overlap"),
        ("cl", "v_cl_kernel"),
    ],
)
def test_any_name_stays_a_name(tmp_path, target, name, function):
    sizes = size_var("class"), size_var(name)
    message = f'{name} "%s" \\ /* ??/\n#error'
    described = (tw.spec([size.index for size in sizes]),)
    artifact = with_signature(
        target,
        name=name,
        input_names=(name,),
        output_names=("context",),
        inputs=described,
        outputs=described,
        sizes=sizes,
        requirements=(Requirement(less(sizes[0].index, 9), message),),
        attributes={name: message},
    )._artifact
    code = artifact.code
    if target == "cpu":
        code = dataclasses.replace(code, worker_scratch=sizes[1].index * 64)
    else:
        code = dataclasses.replace(code, launches=(), temporaries=())
    paths = exported(tmp_path, Kernel(dataclasses.replace(artifact, code=code)))
    assert paths[0].name == f"{function}.h"
    source = tmp_path / "user.txt"
    source.write_text(f'#include <math.h>\n#include "{function}.h"\n#include "{function}.h"\n')
    execute(tool("cc"), "-std=c99", *STRICT, "-fsyntax-only", "-x", "c", source)
    execute(tool("c++"), "-std=c++11", *STRICT, "-fsyntax-only", "-x", "c++", source)
    error = getattr(shared_library(tmp_path, paths), f"{function}_error")
    error.restype = ctypes.c_char_p
    assert error(100).decode().startswith(message)


@pytest.mark.parametrize("name", ["my-blur", "int", "free", "main", "timer", "", "../up"])
def test_a_name_that_c_cannot_take_is_refused_with_one_that_it_can(tmp_path, name):
    with pytest.raises(tw.Error, match="cannot name a C function") as caught:
        exported(tmp_path, mirror(), name)
    assert exported(tmp_path, mirror(), str(caught.value).split("'")[-2])


def test_choosing_among_variants(tmp_path):
    path = tmp_path / "kernel.twk"
    save_variants(path, [mirror(FOREIGN), mirror(NATIVE), mirror("aarch64-android")])
    assert f"target {NATIVE}" in export(path, tmp_path)[0].read_text()
    header, code = export(path, tmp_path, target="aarch64-android")
    assert "aarch64 Android" in header.read_text() and code.read_bytes()[18] == 183  # ELF's number for aarch64
    with pytest.raises(tw.Error, match="no code for 'x86-64-v4'"):
        export(path, tmp_path, target="x86-64-v4")


@pytest.mark.slow
def test_the_example_application(tmp_path):
    command = tmp_path / "tilewright"
    command.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -m tilewright "$@"\n')
    command.chmod(0o755)
    tool("cc")
    execute(tool("cmake"), "-S", ROOT / "examples" / "c_app", "-B", tmp_path / "build", f"-DTILEWRIGHT={command}")
    execute("cmake", "--build", tmp_path / "build")
    rows = execute(tmp_path / "build" / "blur_app").splitlines()
    assert rows[0] == "0 0 0 0 0 0 3 3 3 0 0 0 0 0 0" and rows[3] == "3 3 3 3 3 3 5 5 5 3 3 3 3 3 3" and len(rows) == 7


@pytest.mark.slow
@pytest.mark.parametrize(("extensions", "printed"), [("cl_khr_icd", "refused"), ("cl_khr_icd cles_khr_int64", "built")])
def test_an_embedded_device_needs_64_bit_integers(tmp_path, opencl, extensions, printed):
    exported(tmp_path, Kernel(mirror_artifact(opencl)))
    (tmp_path / "extensions.h").write_text(f'#define EXTENSIONS "{extensions}"\n')
    (tmp_path / "mirror.c").rename(tmp_path / "mirror.inc")
    assert build_and_run(tmp_path, SOURCES / "embedded_device.c", opencl) == printed + "\n"
