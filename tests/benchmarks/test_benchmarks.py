import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from benchmarks import cpu, peers, report
from benchmarks.generator import generated_rows
from benchmarks.workloads import Call, agrees, call_of, data_of, listed_rows
from tests.support import ROOT, need
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup
from tilewright.schedules.file import read_schedules

ROWS = {row.name: row for row in listed_rows()}


def shrunk(row):
    sizes = (1, min(row.x[1], 8), 9, 10) if len(row.x) == 4 else (9, 10)
    groups = sizes[1] if row.groups > 1 else 1
    return dataclasses.replace(row, x=sizes, out_channels=min(row.out_channels, 8), groups=groups)


def test_rows_describe_what_their_ops_compute():
    for row in [*ROWS.values(), *generated_rows()]:
        call = call_of(row, data_of(row))
        assert tw.infer(call.op, *call.tensors, **call.attributes).shape == row.out_shape, row


def test_the_generator_is_seeded_and_wide():
    rows = generated_rows()
    assert rows == generated_rows() != generated_rows(1) and len(rows) == 40
    assert {row.op for row in rows} == {row.op for row in ROWS.values()}
    assert {1, 8} <= {row.stride for row in rows} and any(row.groups > 1 for row in rows)
    assert {1, 512} <= {row.x[1] for row in rows}


def test_only_needed_products_count_as_work():
    row = shrunk(ROWS["deconv_unaligned"])
    call = call_of(dataclasses.replace(row, activation=None), data_of(row))
    ones = [np.ones_like(array) for array in (*call.inputs, call.constants[0])]
    assert row.flops == 2 * call.op.reference(*ones, **call.attributes).sum()


def test_a_wrong_kernel_is_not_timed(monkeypatch):
    def another_kernel(call, **_):
        return tw.compile(call.op, *call.tensors, **{**call.attributes, "mode": "bilinear"})

    monkeypatch.setattr(Call, "compile", another_kernel)
    with pytest.raises(AssertionError, match="differs from the reference"):
        cpu.measure(shrunk(ROWS["upsample_yolo"]), cpu.QUICK, with_peers=False)
    assert not agrees(np.array([1, np.nan]), np.ones(2))


def test_summary():
    ratios = {"deconv_unet": 4.0, "maxpool_resnet": 0.25, "matmul_bert": 2.0}
    found = report.summary([{"name": name, "row": vars(ROWS[name]), "ratio": ratio} for name, ratio in ratios.items()])
    assert {name: each["geometric_mean"] for name, each in found.items()} == pytest.approx(
        {"core": 1, "core without patches": 1, "deconv": 4, "general": 2}
    )
    assert found["core"]["worst_row"] == "maxpool_resnet"


def test_shipped_entries_still_fit_their_rows():
    target = resolve_target("x86-64-v4")
    shipped = read_schedules(lookup.shipped_path(target))
    calls = [call_of(row, data_of(row), layout) for row in ROWS.values() for layout in row.layouts]
    programs = [program_of(call.op, *call.tensors, **call.attributes) for call in calls]
    found = [lookup.find(program, target, "exact", None).entry for program in programs]
    assert shipped and [entry.where for entry in shipped if entry not in found] == []


@pytest.mark.slow
def test_every_peer_computes_the_same_layers(request):
    need(len(peers.installed()) >= 3, "the peers of the bench extra are not installed")
    import torch

    request.addfinalizer(lambda: torch.set_grad_enabled(True))  # the peer turns it off for the whole process
    libraries = set()
    for row in map(shrunk, ROWS.values()):
        data = data_of(row)
        call = call_of(row, data)
        want = call.op.reference(*call.inputs, *call.constants, **call.attributes)
        for contender in peers.contenders(row, data, threads=1):
            contender.run()
            assert contender.is_right(want) and not contender.is_right(want + 1), (row.name, contender[:2])
            libraries.add(contender.library)
    assert len(libraries) == len(peers.installed())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["--no-peers", "--extras"])
def test_the_command(tmp_path, mode):
    command = [sys.executable, "-m", "benchmarks", "--rows", "upsample_yolo", "--quick", mode, "--json", tmp_path / "r"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "| upsample_yolo" in done.stdout
    assert [row["name"] for row in json.loads((tmp_path / "r").read_text())["rows"]] == ["upsample_yolo"]


def test_patches_and_nchw_have_means_of_their_own():
    ratios = {"neibs_3x3": (16.0, 16.0), "deconv_unet": (4.0, 0.25)}
    results = [{"name": name, "row": vars(ROWS[name]), "ratio": a, "nchw_ratio": b} for name, (a, b) in ratios.items()]
    means = {name: each["geometric_mean"] for name, each in report.summary(results).items()}
    assert means == pytest.approx({"core": 8, "core, all in NCHW": 2, "core without patches": 4, "deconv": 4})
