"""What release 0.1.0 tuned and dumped is still found, still compiles, and gives the same values."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewright as tw
from tests.c_programs import FOREIGN, NATIVE
from tests.format_1.cases import CASES, DUMPED, FOLDER

# An entry that is not found, or is dropped, gives a warning. These two are of entries that are used.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:.*its choices are replayed",
    "ignore:.* block has changed .* is used as far as it fits",
)


def check(name, schedule, target):
    case = CASES[name]
    kernel = case.compile(schedule=schedule and FOLDER / schedule, target=target)
    results, expected = kernel(*case.inputs), np.load(FOLDER / "values.npz")
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        assert_allclose(result, expected[f"{name}.{number}"], 1e-4, 1e-5, strict=True)
    return kernel


@pytest.mark.parametrize("name", CASES)
def test_tuned_entries(name):
    check(name, "tuned.toml", NATIVE)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_tuned_entries_for_other_targets(name, opencl):
    check(name, "tuned.toml", opencl)
    CASES[name].compile(schedule=FOLDER / "tuned.toml", target=FOREIGN)


def test_a_tuned_result_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    default = check("product", None, NATIVE).source("schedule")
    (tmp_path / "schedules" / NATIVE).mkdir(parents=True)
    shutil.copy(FOLDER / "tuned.toml", tmp_path / "schedules" / NATIVE / "product.toml")
    assert check("product", None, NATIVE).source("schedule") != default


@pytest.mark.parametrize("name", DUMPED)
def test_dumped_cpu_schedules(name):
    check(name, "dumped_cpu.toml", "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["opencl", "gpu"])
@pytest.mark.parametrize("name", DUMPED)
def test_dumped_opencl_schedules(name, kind, opencl):
    check(name, f"dumped_{kind}.toml", opencl)


@pytest.mark.parametrize("name", ["total", "spread", "centred", "variance"])
def test_schedules_for_derived_stages(name):
    check(name, "derived.toml", "cpu")


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT * FROM trials ORDER BY id").fetchall()


@pytest.mark.slow
def test_tuning_adds_to_the_trial_database(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    (tmp_path / "trials").mkdir()
    path = shutil.copy(FOLDER / "trials-1.sqlite", tmp_path / "trials")
    before, case = rows(path), CASES["centred"]
    tw.tune(case.op, *case.tensors, budget=5, options={"workers": 1})
    after = rows(path)
    assert len(after) > len(before) > 0 and after[: len(before)] == before
