"""Saving and loading kernels."""

import dataclasses
import hashlib
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.c_programs import FOREIGN, NATIVE
from tests.handmade import H, W, data, mirror, mirror_artifact, mirrored
from tests.support import resident_bytes
from tilewright.dsl.conditions import all_of, any_of, is_zero, less, negate
from tilewright.dsl.index import choice, maximum, minimum
from tilewright.dsl.tensors import Requirement
from tilewright.runtime import cpus
from tilewright.runtime.container import read_variants
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.kernel_file import load, save_variants


@pytest.fixture
def saved(tmp_path):
    mirror().save(tmp_path / "mirror.twk")
    return tmp_path / "mirror.twk"


def test_a_loaded_kernel_is_the_one_saved(target, tmp_path):
    path = tmp_path / "new földer" / "a kernel.twk"
    original = mirror(target)
    original.save(path)
    kernel, view = load(str(path)), data(8, 9)[1:, 2:]
    assert_array_equal(kernel(view), mirrored(view))
    for field in "name", "target", "inputs", "outputs", "attributes":
        assert getattr(kernel, field) == getattr(original, field)
    assert kernel.source("loops") == "for i in H"
    assert "tw_entry" in kernel.source("asm") if target == "cpu" else "__kernel" in kernel.source("opencl")
    with pytest.raises(tw.Error, match="no source 'loop'. Did you mean 'loops'"):
        kernel.source("loop")


def test_every_kind_of_size_condition_and_attribute_survives(tmp_path):
    odd = choice(H - W, minimum(H, W * H) // (W + 1), maximum(H % 3, W % H))
    cond = any_of([all_of([less(H, W), is_zero(odd - 1)]), negate(is_zero(W - 5))])
    attributes = {"a": (1, (2.5, None)), "b": [True, "ß"], "c": {"k": (1,)}, "d": float("inf"), "e": np.int8(3)}
    signature = dataclasses.replace(
        mirror_artifact().signature,
        inputs=(tw.spec((2, H, W), "int8", scale=(0.1, 0.2), zero_point=(1, -1), axis=0),),
        outputs=(tw.spec((odd, -3 * H + 2**40), "float16"),),
        requirements=(Requirement(cond, 'a "message"'),),
        attributes=attributes,
    )
    Kernel(dataclasses.replace(mirror_artifact(), signature=signature)).save(tmp_path / "k.twk")
    assert read_variants(tmp_path / "k.twk")[0].dense.signature == signature


def test_constants_are_stored_once_and_aligned(tmp_path):
    weights = (np.zeros((0, 3), np.int8), np.array(True), data(250_000))
    dense, strided = (dataclasses.replace(mirror_artifact(strided=s), constants=weights) for s in (False, True))
    Kernel(dense, strided=lambda: strided).save(tmp_path / "k.twk")
    assert (tmp_path / "k.twk").stat().st_size < 1.1 * weights[-1].nbytes
    for constant, expected in zip(read_variants(tmp_path / "k.twk")[0].strided.constants, weights, strict=True):
        assert_array_equal(constant, expected, strict=True)
        assert constant.ctypes.data % 64 == 0 or not constant.size


def test_loading_imports_no_compiler(saved):
    script = (
        "import sys, numpy, tilewright; kernel = tilewright.load(sys.argv[1]);"
        "print(kernel(numpy.ones((1, 1), 'float32')), *sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script, saved], check=True, capture_output=True, text=True).stdout
    assert printed.startswith("[[3.]]")
    assert not {"sympy", "pyopencl", "tilewright.codegen", "tilewright.schedules"} & set(printed.split())


@pytest.mark.skipif(sys.platform != "linux", reason="named targets are for Linux")
def test_the_best_variant_that_runs_is_picked(tmp_path, monkeypatch):
    path = tmp_path / "k.twk"
    save_variants(path, [mirror(name) for name in ("x86-64-v2", "x86-64-v4", "aarch64", "x86-64-v3")])
    assert len(read_variants(path)) == 4
    assert load(path).target == cpus.host_cpu().family
    monkeypatch.setattr(cpus, "host_cpu", lambda: cpus.NAMED_CPUS[NATIVE])
    assert load(path).target == NATIVE
    assert_array_equal(load(path)(data(2, 3)), mirrored(data(2, 3)))


@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_a_named_target_runs_exactly_where_its_instructions_are(tmp_path, name):
    mirror(name).save(tmp_path / "k.twk")
    if cpus.why_not_runnable(cpus.NAMED_CPUS[name]):
        pytest.raises(tw.Error, load, tmp_path / "k.twk")
    else:
        assert_array_equal(load(tmp_path / "k.twk")(data(9, 40)), mirrored(data(9, 40)))


def test_missing_instructions_are_named(tmp_path, monkeypatch):
    mirror("x86-64-v4").save(tmp_path / "k.twk")
    monkeypatch.setattr(cpus, "host_cpu", lambda: cpus.NAMED_CPUS["x86-64-v3"])
    with pytest.raises(tw.Error, match="k.twk.*lacks the instructions avx512bw, avx512cd, avx512dq, avx512f, avx512vl"):
        load(tmp_path / "k.twk")


def test_a_foreign_kernel_can_be_saved_but_not_run(tmp_path):
    kernel = mirror(FOREIGN)
    kernel.save(tmp_path / "k.twk")
    for attempt in lambda: kernel(data(1, 1)), lambda: load(tmp_path / "k.twk"):
        with pytest.raises(tw.Error, match="cannot run here: it is for"):
            attempt()


def test_variants_must_be_the_same_op(tmp_path):
    other = dataclasses.replace(mirror_artifact().signature, name="other")
    with pytest.raises(tw.Error, match="one op with one signature"):
        save_variants(tmp_path / "k.twk", [mirror(), Kernel(dataclasses.replace(mirror_artifact(), signature=other))])


def resealed(content):
    return content[:24] + hashlib.sha256(content[:24] + content[56:]).digest() + content[56:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: b"", "not a kernel file"),
        (lambda c: b"\x7fELF" + c, "not a kernel file"),
        (lambda c: c.replace(b"\r\n", b"\n"), "not a kernel file"),
        (lambda c: c[:5], "truncated"),
        (lambda c: c[:-1], "truncated"),
        (lambda c: c + b"\n", "corrupt"),
        (lambda c: c[:-1] + bytes([c[-1] ^ 1]), "checksum"),
        (lambda c: c[:8] + struct.pack("<I", 2) + c[12:], "version 2, which is newer"),
        (lambda c: resealed(c.replace(b"float32", b"float99")), "newer Tilewright and needs dtype:float99"),
        (lambda c: resealed(c.replace(b'"frame:1"', b'"frame:9"')), "newer Tilewright and needs frame:9"),
        (lambda c: resealed(c.replace(b'cpu"', b'npu"')), "newer Tilewright and needs code:npu"),
        (lambda c: c[:16] + struct.pack("<Q", 2**60) + c[24:], "corrupt"),
        (lambda c: resealed(c.replace(b'"variants"', b'"varianta"')), "description cannot be read"),
        (
            lambda c: resealed(c.replace(b"\x7fELF", b"\x7fOAK").replace(b"\xcf\xfa\xed\xfe", b"none")),
            "cannot be loaded",
        ),
    ],
)
def test_damaged_files_are_explained(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(tw.Error, match=f"mirror.twk.*{message}"):
        load(saved)


def test_no_changed_byte_or_cut_goes_unnoticed(saved):
    content = saved.read_bytes()
    for place in *range(64), *range(64, len(content), 97):
        for damaged in content[:place], content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]:
            saved.write_bytes(damaged)
            pytest.raises(tw.Error, load, saved)


def test_paths_that_cannot_be_used(tmp_path):
    for path, message in (tmp_path / "none.twk", "No such file"), (tmp_path, "directory"), (3, "string or a Path"):
        with pytest.raises(tw.Error, match=message):
            load(path)
    with pytest.raises(tw.Error, match="cannot write"):
        mirror().save(tmp_path)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tw.Error, match="No space left"):
        mirror(FOREIGN).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_saving_through_a_link_keeps_the_link_and_the_mode(saved):
    link = saved.with_name("link.twk")
    link.symlink_to(saved)
    saved.chmod(0o640)
    mirror(FOREIGN).save(link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
    assert read_variants(saved)[0].dense.code.target.name == FOREIGN


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_again_and_again_takes_no_more_memory(tmp_path):
    mirror().save(tmp_path / "k.twk")
    first = load(tmp_path / "k.twk")
    for count in 500, 1000:
        before = resident_bytes()
        for _ in range(count):
            last = load(tmp_path / "k.twk")
    assert resident_bytes() - before < 2 * 2**20
    assert_array_equal(first(data(3, 4)), last(data(3, 4)))
