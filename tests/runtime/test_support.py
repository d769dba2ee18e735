"""The native code that kernels share."""

import dataclasses
import os
import types

import numpy as np
import pytest

from tests.c_programs import FOREIGN, NATIVE, SOURCES, build_and_run
from tests.handmade import data, mirror, mirror_artifact, mirrored
from tilewright.export import export
from tilewright.runtime import support
from tilewright.runtime.artifact import FRAME_VERSION
from tilewright.runtime.kernel import Kernel, prepare
from tilewright.runtime.llvm import compile_ir

SERVICE = "0::/system.slice/my app.service\n"
DOCKER = "12:cpuset:/other\n5:cpuacct,cpu:/docker/abc\n1:name=systemd:/docker/abc\n0::/docker/abc\n"


def version_1(folder, quota):
    return {f"cpu{folder}/cpu.cfs_quota_us": f"{quota}\n", f"cpu{folder}/cpu.cfs_period_us": "100000\n"}


def make_system(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        (None, {}, 64),
        (None, {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "100000 0\n"}, 64),
        (SERVICE, {"system.slice/my app.service/cpu.max": "400000 100000\n"}, 4),
        (SERVICE, {"system.slice/my app.service/cpu.max": "8 1\n", "system.slice/cpu.max": "5 1\n"}, 5),
        (DOCKER, version_1("", 150000), 2),
        (DOCKER, version_1("", -1), 64),
        (DOCKER, version_1("", -1) | version_1("/docker/abc", 600000) | version_1("/other", 100000), 6),
        ("3:memory:/" + "long" * 999 + "\n2:cpu:/job\n", version_1("/job", 700000), 7),
    ],
)
def test_quotas_of_both_versions(tmp_path, groups, files, cpus):
    make_system(tmp_path, groups, files)
    assert support.support().within_quota(64, os.fsencode(tmp_path)) == cpus


def test_the_default_thread_count_keeps_to_the_quota(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    monkeypatch.setattr(support.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(support, "support", lambda: types.SimpleNamespace(within_quota=lambda cpus, root: cpus // 8))
    assert support.thread_count() == 8


@pytest.mark.parametrize("name", [NATIVE, pytest.param(FOREIGN, marks=pytest.mark.slow)])
def test_exported_code_keeps_to_the_quota(tmp_path, name):
    make_system(tmp_path, DOCKER, version_1("/docker", 500000))
    mirror(name).save(tmp_path / "kernel.twk")
    export(tmp_path / "kernel.twk", tmp_path)
    assert build_and_run(tmp_path, SOURCES / "quota.c", name) == "5 workers\n"


def test_a_replay_owns_its_plan_and_outlasts_a_list_that_shrinks():
    """Without the GIL, another thread may replace the list's contents between any two steps."""
    kernel, x = mirror(), data(3, 5)
    kernel(x)
    (plan,) = prepare(kernel)._plans

    class Evicting(list):
        def __getitem__(self, position):
            self.clear()
            return plan

    class Shrinking(list):
        def __getitem__(self, position):
            raise IndexError

    replay = support.support().replay
    np.testing.assert_array_equal(replay(Evicting([None]), (x,), None), mirrored(x))
    assert replay(Shrinking([plan]), (x,), None) is None


def test_the_frame_ends_in_its_version_and_size():
    probe = """
    define i32 @tw_entry(ptr %frame) {
      %buffers = load ptr, ptr %frame
      %out.at = getelementptr ptr, ptr %buffers, i64 1
      %out = load ptr, ptr %out.at
      %end.at = getelementptr i8, ptr %frame, i64 48
      %end = load i64, ptr %end.at
      store i64 %end, ptr %out, align 4
      ret i32 0
    }"""
    artifact = mirror_artifact()
    code = dataclasses.replace(artifact.code, object_code=compile_ir(probe, artifact.code.target))
    written = Kernel(dataclasses.replace(artifact, code=code))(data(1, 2))
    assert written.view(np.int32).tolist() == [[FRAME_VERSION, 64]]
