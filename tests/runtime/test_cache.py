"""The disk cache as a store; what its keys cover is tested with the compiler."""

import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.handmade import mirror_artifact
from tilewright.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    return tmp_path


def weighing(kilobytes, fill=0):
    return dataclasses.replace(mirror_artifact(), constants=(np.full(1024 * kilobytes, fill, np.uint8),))


def test_store_fetch_usage_and_clear(folder):
    (folder / "schedules").mkdir()
    (folder / "schedules" / "cpu.toml").write_text("version = 1")
    cache.store("../any text\0", mirror_artifact())
    assert cache.fetch("../any text\0").code == mirror_artifact().code
    assert cache.fetch("another") is None
    assert [used.files for used in cache.usage().values()] == [1, 1, 0]
    cache.clear()
    assert cache.usage() == {"kernels": (0, 0), "schedules": (1, 11), "trials": (0, 0)}


def test_a_damaged_entry_is_a_miss_and_is_replaced(folder):
    cache.store("kernel", mirror_artifact())
    cache.store_bytes("bytes", b"some code")
    for entry in (folder / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.fetch("kernel") is None and cache.fetch_bytes("bytes") is None
    cache.store("kernel", mirror_artifact())
    assert cache.fetch("kernel") is not None


def test_the_least_recently_used_go_first_and_tuning_stays(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT_MB", "1")
    (folder / "trials").mkdir()
    (folder / "trials" / "trials.db").write_bytes(bytes(2**21))
    for key in "abc":
        cache.store(key, weighing(300))
        for entry in (folder / "kernels").iterdir():  # clocks are too coarse to order them
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    cache.fetch("a")
    cache.store("d", weighing(300))
    cache.store("too large", weighing(2000))
    assert [key for key in [*"abcd", "too large"] if cache.fetch(key)] == ["a", "c", "d"]
    assert cache.usage()["trials"].files == 1


def test_small_entries_stay_under_the_limit(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT_MB", "0.1")
    for n in range(200):
        cache.store_bytes(str(n), bytes(1000))
        assert cache.usage()["kernels"].bytes <= cache.limit_bytes()


def test_a_bad_limit_is_explained(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT_MB", "lots")
    with pytest.raises(tw.Error, match="TILEWRIGHT_CACHE_LIMIT_MB must be a number"):
        cache.store("key", mirror_artifact())


def test_readers_see_whole_entries_among_concurrent_writers():
    def work(fill):
        for _ in range(20):
            cache.store("shared", weighing(100, fill))
            assert len(np.unique(cache.fetch("shared").constants[0])) == 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert cache.usage()["kernels"].files == 1


@pytest.mark.parametrize("trouble", ["full", "unwritable"])
def test_kernels_run_when_the_cache_cannot_be_written(folder, trouble):
    script = "from tests.handmade import *; from tilewright.runtime import cache;"
    if trouble == "full":
        script += "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100));"
    else:
        (folder / "kernels").write_text("a file where the folder should be; even root cannot write under it")
    script += "cache.store('key', mirror_artifact()); print(cache.fetch('key'), mirror()(data(1, 1)))"
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("None [[300.]]\n", "")
    assert cache.usage()["kernels"].files == 0


@pytest.mark.slow
def test_opencl_runs_without_a_writable_home(folder, opencl):
    (folder / "home").write_text("a file where the folder should be")
    homeless = {"HOME": folder / "home", "XDG_CACHE_HOME": folder / "home" / "cache", "TILEWRIGHT_CACHE": ""}
    environment = os.environ | homeless | {"POCL_CACHE_DIR": folder / "pocl"}  # PoCL cannot work without a folder
    script = "from tests.handmade import *; print(mirror('opencl')(data(1, 1)))"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[[300.]]\n", "")
