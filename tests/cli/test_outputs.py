"""No command writes over what it reads or over its other outputs, however the path is spelled."""

import os
import py_compile
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.cli.test_cli import X, cli  # noqa: F401
from tilewright.export import export

MINE = """\
import numpy as np, tilewright as tw
from gain_of_mine import GAIN
WEIGHTS = np.load("hidden.npy")

@tw.op
def scale(x, w):
    return x * w * GAIN * float(WEIGHTS[0]), x
"""
OP = ["mine.py:scale", "--arg", "x=x.npy", "--const", "w=one.npy"]
SOURCES = ["mine.py", "gain_of_mine.py", "hidden.npy", "x.npy", "one.npy"]


def contents():
    return {path: path.read_bytes() for path in Path().glob("*.*")}


@pytest.fixture
def command(cli):  # noqa: F811
    Path("mine.py").write_text(MINE)
    Path("gain_of_mine.py").write_text("GAIN = 2\n")
    py_compile.compile("gain_of_mine.py")
    Path("plain.toml").write_text("version = 1\n[[schedule]]\nop = 'scale'\n")
    for name in "hidden.npy", "one.npy":
        np.save(name, np.ones(1, np.float32))

    def run(*words, **options):
        sys.modules.pop("gain_of_mine", None)
        return cli(*words, **options)

    return run


@pytest.fixture
def refused(command):
    def run(*words):
        before = contents()
        message = command(*words, fails=True)
        assert "cannot write" in message and contents() == before
        return message

    return run


@pytest.mark.parametrize("victim", [*SOURCES, "plain.toml"])
def test_no_input_is_replaced(refused, victim):
    job = [*OP, "--schedule", "plain.toml"]
    assert "is an input" in refused("build", *job, "-o", victim)
    assert "is an input" in refused("run", *job, "-o", "first.npy", "-o", victim)
    assert "is an input" in refused("tune", *job, "--report", victim)
    if victim in SOURCES:  # a schedule file is only added to
        assert "is an input" in refused("tune", *job, "-o", victim)


def test_every_spelling_is_the_same_file(refused, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.symlink("x.npy", "soft.npy")
    os.link("x.npy", "hard.npy")
    os.symlink(".", "here")
    for spelling in "./x.npy", f"{tmp_path}//x.npy", "~/x.npy", "new/../x.npy", "here/x.npy", "soft.npy", "hard.npy":
        refused("run", "relu", "--arg", "x=x.npy", "-o", spelling)
        if "new" not in spelling:
            refused("run", "relu", "--arg", f"x={spelling}", "-o", "x.npy")


def test_outputs_are_distinct_even_before_they_exist(refused):
    os.symlink("a.out", "link")
    for other in "a.out", "./a.out", "link":
        assert "another output" in refused("run", *OP, "-o", "a.out", "-o", other)
        assert "another output" in refused("tune", *OP, "-o", "a.out", "--report", other)
    with pytest.raises(tw.Error, match="another output"):
        tw.tune(tw.ops.relu, X, options={"output": "a.out", "report": "link"})


def test_kernel_files_workload_lists_and_models_are_inputs(command, refused):
    command("build", "relu", "--arg", "x=3x4", "-o", "relu.h")
    refused("run", "relu.h", "--arg", "x=x.npy", "-o", "relu.h")
    refused("export", "relu.h")
    with pytest.raises(tw.Error, match="is an input"):
        export("relu.h", ".")
    Path("jobs.toml").write_text('version = 1\n[[workload]]\nop = "relu"\narg.x = "x.npy"\n')
    for victim in "jobs.toml", "x.npy":
        refused("tune", "jobs.toml", "--report", victim)
        refused("tune", "jobs.toml", "--output", victim)
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape)] for name in "xy"]
    node, weights = onnx.helper.make_node("Add", ["x", "w"], ["y"]), onnx.numpy_helper.from_array(X, "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "net", *ends, [weights]))
    onnx.save(model, "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    for victim in "net.onnx", "net.data":
        refused("build", "net.onnx", "--arg", "x=3x4", "-o", victim)


def test_an_earlier_result_and_a_device_may_be_written(command):
    for _ in range(2):
        command("build", *OP)
        command("run", "scale.twk", "--arg", "x=x.npy", "-o", "y.npy", "-o", os.devnull)
    command("run", "scale.twk", "--arg", "x=x.npy", "-o", os.devnull, "-o", os.devnull)
    np.testing.assert_array_equal(np.load("y.npy"), 2 * X)


def test_a_folder_gets_the_usual_names(command):
    Path("there").mkdir()
    for folder in "build/", "there", "deep/er/.":
        command("build", *OP, "-o", folder)
        command("run", f"{folder}/scale.twk", "--arg", "x=x.npy", "-o", folder)
        assert sorted(os.listdir(folder)) == ["out0.npy", "out1.npy", "scale.twk"]
    assert "x.npy is not a folder" in command("build", "relu", "--arg", "x=4", "-o", "x.npy/", fails=True)


@pytest.mark.slow
def test_tuning_into_a_folder_and_into_its_own_schedule(command):
    job = ["tune", "relu", "--arg", "x=64", "--budget", "1", "--workers", "1", "-o", "tuned/"]
    command(*job, "--report", "tuned/")
    assert sorted(os.listdir("tuned")) == ["report.html", "schedules.toml"]
    command(*job, "--schedule", "tuned/schedules.toml")
