"""The profiler, and the lines that it and `source("axes")` give."""

import ctypes
import importlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tests.codegen.test_in_place import remember
from tests.handmade import mirror
from tilewright.cli import main
from tilewright.runtime import profiling
from tilewright.runtime.kernel import prepare

SOURCE = """import tilewright as tw

@tw.op
def layers(x, w):
    n = x.shape[0]
    product = tw.compute((n, 32), lambda i, j: tw.sum(lambda k: x[i, k] * w[k, j], 32), name="product")
    active = tw.compute((n, 32), lambda i, j: tw.maximum(product[i, j], 0), name="active")
    return active, tw.compute(n, lambda i: active[i, 0] + 1, name="first")
"""
X, W = np.ones((24, 32), np.float32), np.ones((32, 32), np.float32)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.kernel._PROFILE_SECONDS", 0)
    monkeypatch.setattr(profiling, "_fma_rate", lambda target, threads: 1e10)
    monkeypatch.setattr(profiling, "_copy_rate", lambda target, threads, footprint: 1e11)


def layers(file="folder/mine.py", blank_lines=0):
    names = {}
    exec(compile("\n" * blank_lines + SOURCE, file, "exec"), names)
    return names["layers"]


def check_rows(kernel):
    rows = {row.name: row for row in kernel.profile(X, w=W)}
    active, first = rows["active"], rows["first"]
    assert (active.where, active.fused, first.where, first.fused) == (
        "folder/mine.py:7",
        ("product",),
        "folder/mine.py:8",
        (),
    )
    assert (active.operations, first.operations, active.bytes) == (24 * 32 * 65, 24, 4 * 32 * (24 + 32 + 24))
    assert all(row.seconds > 0 for row in rows.values()) and sum(row.share for row in rows.values()) == pytest.approx(1)
    assert (active.limit, first.limit) == ("arithmetic", "memory")
    assert active.of_limit == pytest.approx(active.operations / 1e10 / active.seconds)
    assert kernel(X, W)[1].tolist() == [33] * 24


def test_rows(target):
    check_rows(tw.compile(layers(), tw.spec(("N", 32)), W, target=target))


def test_rows_on_cuda(cuda):
    check_rows(tw.compile(layers(), tw.spec(("N", 32)), W, target=cuda))


def test_a_view_and_the_table():
    profile = tw.compile(layers(), X, W).profile(np.ones((24, 40), np.float32)[:, :32], W)
    lines = str(profile).splitlines()
    assert lines[0].split()[:3] == ["stage", "time", "share"] and lines[-1].startswith("total")
    assert any(line.startswith("active") and line.split()[-2:] == ["mine.py:7", "product"] for line in lines)


def test_lines_follow_an_op_that_moves_though_its_code_is_cached(monkeypatch):
    assert "    written at: folder/mine.py:7\n" in tw.compile(layers(), X, W).source("axes").split("stage active")[1]
    monkeypatch.setattr(importlib.import_module("tilewright.codegen.pipeline"), "build", None)
    moved = tw.compile(layers("other.py", 10), X, W)
    assert "written at: other.py:17" in moved.source("axes") and "mine.py" not in moved.source("axes")
    assert moved.profile(X, W)[-1].where == "other.py:18"


def test_a_loaded_kernel_keeps_its_lines_but_not_their_folder(tmp_path):
    tw.compile(layers(), X, W).save(tmp_path / "layers.twk")
    assert tw.load(tmp_path / "layers.twk").profile(X, W)[-1].where == "mine.py:8"


def test_a_gradient_is_put_at_the_line_of_its_stage():
    axes = tw.compile(tw.grad(layers()), X, W, X, X[:, 0]).source("axes")
    assert "written at: folder/mine.py:" in axes


def test_a_scan_and_an_extent_that_is_loaded():
    @tw.op
    def ragged(x, lengths):
        running = tw.scan(x.shape, lambda prev, b, i: prev[b] + 2 * x[b, i], axis=1)
        return running, tw.compute(24, lambda b: tw.sum(lambda r: x[b, r], lengths[b]))

    lengths = np.arange(24, dtype=np.int32)
    kernel = tw.compile(ragged, X, lengths)
    assert [row.operations for row in kernel.profile(X, lengths)] == [2 * X.size, None]
    assert kernel.source("axes").count("written at") == 2


def test_what_cannot_be_profiled_says_why():
    with pytest.raises(tw.Error, match="without the profiler; build it again"):
        mirror("cpu").profile(X)
    with pytest.raises(tw.Error, match="layers: .*nothing for w"):
        tw.compile(layers(), X, W).profile(X)


def test_an_update_in_place_counts_only_its_targets():
    cache, row, position = np.zeros((100, 8), np.float32), np.ones(8, np.float32), np.int32(1)
    kernel = tw.compile(remember, cache, row, position)
    (copying,), (updating,) = kernel.profile(cache, row, position), kernel.profile(cache, row, position, out=cache)
    assert (copying.bytes - updating.bytes, updating.bytes) == (2 * cache.nbytes, 2 * row.nbytes + 4)


def test_the_command_names_the_nodes_of_a_model(tmp_path, capsys):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"], "/fc/MatMul"), helper.make_node("Relu", ["p"], ["y"], "act")]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, X.shape) for name in "xy")
    graph = helper.make_graph(nodes, "net", [x], [y], [numpy_helper.from_array(W, "w")])
    model, trace = tmp_path / "net.onnx", tmp_path / "trace.json"
    model.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())
    with pytest.raises(SystemExit, match="0"):
        main(["profile", str(model), "--json", "--seconds", "0.001", "--trace", str(trace)])
    report = json.loads(capsys.readouterr().out)
    assert report["version"] == 1 and report["seconds"] == sum(stage["seconds"] for stage in report["stages"]) > 0
    assert report["stages"][-1]["where"] == "/fc/MatMul (MatMul) + act (Relu)"
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in events] == [stage["name"] for stage in report["stages"]]
    with pytest.raises(SystemExit, match="1"):
        main(["profile", str(model), "--trace", str(model)])
    assert tw.from_onnx(model).stages(X)["out"].max() == 32


def test_perf_is_told_the_stages(monkeypatch):
    path = Path(f"/tmp/perf-{os.getpid()}.map")
    monkeypatch.setenv("TILEWRIGHT_PERF_MAP", "1")
    kernel = tw.compile(layers(), X, W)
    try:
        prepare(kernel)
        entries = [line.split(" ", 2) for line in path.read_text().splitlines()]
    finally:
        path.unlink()
    code = {name: ctypes.string_at(int(start, 16), int(size, 16)) for start, size, name in entries}
    assert {"layers: active", "layers: first"} <= code.keys()
    assert code["layers: first"][-8:] in kernel._artifact.code.object_code
