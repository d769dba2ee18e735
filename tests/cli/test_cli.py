import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support import ROOT
from tilewright.cli import main
from tilewright.cli.parsing import parse_shape, parse_tensor, parse_value
from tilewright.cli.workload_file import read_workloads

OPS = """\
import tilewright as tw

@tw.op
def smooth(x, w, *, gain=1):
    return tw.compute((x.shape[0], x.shape[1] - 1), lambda i, j: (x[i, j] * w[0] + x[i, j + 1] * w[1]) * gain)

@tw.op
def both(x):
    return x + 1, x * 2

@tw.op
def outside(x):
    return tw.compute(x.shape, lambda i: x[i + 1])

if __name__ == "__main__":
    raise SystemExit("not for importing")
"""
WORKLOADS = """\
version = 1

[[workload]]
op = "my öps.py:smooth"  # beside this file
arg.x = "Hx8"
const.w = "w.npy"
size.H = 5
set.gain = 3

[[workload]]
op = "max_pool2d"
name = "pool"
calls = 4
arg = { x = [1, 3, 8, 8] }
set = { kernel = [2, 3], stride = "2x1" }
"""
SMOOTH = ["my öps.py:smooth", "--arg", "x=HxW", "--const", "w=w.npy"]
X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with some ops and arrays. Returns what it printed, or its message if it failed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my öps.py").write_text(OPS)
    np.save("x.npy", X)
    np.save("w.npy", np.array([1, 10], np.float32))

    def run(*words, fails=False):
        with pytest.raises(SystemExit) as ended:
            main(list(words))
        printed = capsys.readouterr()
        assert bool(ended.value.code) == fails, printed.err
        return printed.err if fails else printed.out

    return run


@pytest.mark.parametrize(
    "text", ["1x3x8x8", "1,3,8,8", "(1, 3, 8, 8)", "[1 3 8 8]", "1X3X8X8", " 1 x 3 x 8 x 8", "1×3×8×8", "(1,3,8,8,)"]
)
def test_spellings_of_a_shape(text):
    assert parse_tensor(f"{text}:Float16").spec == tw.spec((1, 3, 8, 8), "float16")


def test_shapes_with_names():
    assert parse_shape("HxW") == parse_shape("HXW") == parse_shape("('H', 'W')") == ("H", "W")
    assert parse_shape("batch, max_len") == ("batch", "max_len")
    assert [parse_shape(text) for text in ("()", "7", "(7,)", "Nx0", "größe")] == [(), (7,), (7,), ("N", 0), ("größe",)]


@pytest.mark.parametrize(
    "text",
    ["", "1x", "1xx3", "1.5x2", "-1x3", "1xmax_len", "3,,4", "a.png", "4:float", "4:f128", "4:u8:0.5", "4:u8:a:0"]
    + ["(None, None, 3)", "none", "1x3x8x8xf32", "8,8,float32"],
)
def test_unclear_tensors_are_refused(text):
    with pytest.raises(tw.Error):
        parse_tensor(text)


def test_dtypes_count_bits_and_quantisation_follows():
    assert parse_tensor("4:u8:0.5:3").spec == tw.spec(4, "uint8", scale=0.5, zero_point=3)
    assert [parse_tensor(f"4:{name}").spec.dtype for name in ("f16", "FP32", "i8")] == ["float16", "float32", "int8"]


def test_attribute_values():
    expected = {"2": 2, "0.5": 0.5, "0x1": (0, 1), "2,1": (2, 1), "[1, 0, 1, 0]": (1, 0, 1, 0), "(H, W)": ("H", "W")}
    expected |= {"relux": "relux", "max": "max", "'same'": "same", "FALSE": False, "None": None, "1e-3": 0.001}
    expected |= {"HxW": ("H", "W"), "Hx4": ("H", 4), "02": 2, "2 X 03": (2, 3), "RELUX": "RELUX"}
    assert {text: parse_value(text) for text in expected} == expected


def test_build_show_run_and_bench(cli, target):
    cli("build", *SMOOTH, "--set", "gain=2", "--target", target, "--output", "a folder/k.twk")
    shown = cli("show", "a folder/k.twk")
    assert all(part in shown for part in ("smooth(x: float32[H, W])", "gain=2", "format version: 1", "default sched"))
    assert cli("show", "a folder/k.twk", "--source", "loops").strip() == tw.load("a folder/k.twk").source().strip()
    cli("run", "a folder/k.twk", "--arg", "x=x.npy", "--output", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), 2 * (X[:, :-1] + 10 * X[:, 1:]))
    for sizes in ["--arg", "x=8x9"], ["--size", "H=8", "--size", "W=9"]:
        assert json.loads(cli("bench", "a folder/k.twk", *sizes, "--seconds", "0.01", "--json"))["seconds"] > 0
    assert "typical value for H, W" in cli("bench", "a folder/k.twk", fails=True)
    assert "already compiled" in cli("run", "a folder/k.twk", "--set", "gain=1", fails=True)
    np.save("x.npy", X.astype(np.float64))
    assert "float64" in cli("run", "a folder/k.twk", "--arg", "x=x.npy", fails=True)


def test_several_results_and_inputs(cli):
    cli("run", "my öps.py:both", "--arg", "x=x.npy", "-o", "a.npy", "-o", "b.npy")
    cli("run", "my öps.py:both", "--arg", "x=x.npy", "-o", "c.npz")
    np.testing.assert_array_equal([np.load("a.npy"), np.load("b.npy")], [X + 1, X * 2])
    np.testing.assert_array_equal(np.load("c.npz")["out1"], X * 2)
    assert "one --output for each" in cli("run", "my öps.py:both", "--arg", "x=x.npy", "-o", "d.npy", fails=True)
    cli("run", "concat", "--arg", "x1=a.npy", "--arg", "x0=x.npy", "-o", "e.npy")
    np.testing.assert_array_equal(np.load("e.npy"), np.concatenate([X, X + 1]))


def test_results_of_any_name_are_saved_and_none_over_another(cli):
    stages = "[tw.compute(x.shape, lambda i, j: x[i, j] + n, name=name) for n, name in enumerate(names)]"
    names = "file", "allow_pickle", "größe"
    Path("named.py").write_text(f"import tilewright as tw\nnames = {names!a}\nf = tw.op(lambda x: {stages})")
    cli("run", "named.py", "--arg", "x=x.npy", "-o", "all.npz")
    np.testing.assert_array_equal([np.load("all.npz")[name] for name in names], [X, X + 1, X + 2])
    three = ["-o", "a.npy", "-o", "a.npy", "-o", "b.npy"]
    assert "one --output for each" in cli("run", "my öps.py:both", "--arg", "x=x.npy", *three, fails=True)


def test_one_file_for_several_targets_and_its_export(cli):
    cli("build", *SMOOTH, "--target", "aarch64", "--target", "x86-64-v2")
    assert [line for line in cli("show", "smooth.twk").splitlines() if "target" in line] == [
        "target: aarch64",
        "target: x86-64-v2",
    ]
    assert "xmm" in cli("show", "smooth.twk", "--target", "x86", "--source", "asm")
    cli("export", "smooth.twk", "--output", "c", "--name", "soften", "--target", "aarch64")
    assert "int soften(" in Path("c/soften.h").read_text() and Path("c/soften.o").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["build", "deconv2"], "Did you mean 'deconv2d'"),
        (["build", "my öps.py:smoth"], "Did you mean 'smooth'"),
        (["build", "my öps.py"], "name an op"),
        (["build", "missing.py:f"], "cannot read missing.py"),
        (["build", "my öps.py:outside", "--arg", "x=8"], "my öps.py:13"),
        (["build", *SMOOTH[:3]], "needs the tensor w"),
        (["build", *SMOOTH[:3], "--const", "w=2"], "needs values"),
        (["build", *SMOOTH, "--arg", "gain=2"], "use --set gain"),
        (["build", *SMOOTH, "--arg", "x=2"], "gives x twice"),
        (["build", *SMOOTH, "--set", "gian=2"], "Did you mean 'gain'"),
        (["build", *SMOOTH, "--set", "gain"], "NAME=VALUE"),
        (["build", *SMOOTH, "--target", "gpu"], "unknown target"),
        (["build", *SMOOTH, "--schedule", "x.npy"], "not UTF-8"),
        (["run", *SMOOTH], "needs the values of x"),
        (["run", "x.npy"], "not a kernel file"),
        (["show", "missing.twk"], "cannot read missing.twk"),
        (["cache", "clear", "kernel"], "Did you mean 'kernels'"),
    ],
)
def test_mistakes_get_one_short_message(cli, words, message):
    printed = cli(*words, fails=True)
    assert printed.startswith("error: ") and message in printed and "Traceback" not in printed
    assert "typer" not in printed


def test_faults_in_the_users_files_are_placed(cli):
    Path("bad.py").write_text("import tilewright\n\nundefined\n")
    assert "bad.py:3: NameError" in cli("build", "bad.py:f", fails=True)
    Path("bad.py").write_text("\ndef f(:\n")
    assert "bad.py:2: SyntaxError" in cli("build", "bad.py:f", fails=True)
    Path("s.toml").write_text('version = 1\n[[schedule]]\nop = "smooth"\nstages.out = [\n{ parallel = "ii" }]')
    assert "s.toml:5" in cli("build", *SMOOTH, "--schedule", "s.toml", fails=True)
    Path("w.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    assert "w.npy is not an array" in cli("build", *SMOOTH, fails=True)


def test_workload_files(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    path = tmp_path / "w.toml"
    for text in (
        WORKLOADS,
        "\ufeff" + WORKLOADS.replace("\n", "\r\n").replace("workload", "Workload").replace("arg", "ARG"),
    ):
        path.write_bytes(text.encode())
        smooth, pool = read_workloads(path)
        assert (smooth.sizes, smooth.program.attributes, pool.name, pool.calls) == ({"H": 5}, {"gain": 3}, "pool", 4)
        assert pool.program.output_specs[0].shape == (1, 3, 4, 6)
    for old, new, message in [
        ("calls", "call", r"w.toml:10: workload 2: .*Did you mean 'calls'"),
        ("Hx8", "Hx", r"w.toml:3: workload 1: x: cannot read the shape"),
        ("size.H = 5", "", r"w.toml:3: workload 1: .*typical value for H"),
    ]:
        path.write_text(WORKLOADS.replace(old, new), "utf-8")
        with pytest.raises(tw.Error, match=message):
            read_workloads(path)


def test_json_workloads_and_files_in_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "lists" / "w.json"
    path.parent.mkdir()
    text = '{"version": 1, "workload": [{"op": "matmul", "arg": {"a": [5, 3], "c": null}, "const": {"b": "~/x.npy"}}]}'
    path.write_text(text)
    assert read_workloads(path)[0].program.output_specs[0].shape == (5, 4)
    path.write_text(text.replace('"c": null', '"a": [6, 3]'))
    with pytest.raises(tw.Error, match="w.json:1: .*the key 'a' twice"):
        read_workloads(path)
    listed = json.loads(text)["workload"] + [{"name": "}{", "set": {}, "op": "matmull"}]
    path.write_text(f'{{"version": 1, "workload": [\n{json.dumps(listed[0])},\n{json.dumps(listed[1], indent=1)}]}}')
    with pytest.raises(tw.Error, match="w.json:3: workload 2: .*Did you mean 'matmul'"):
        read_workloads(path)


def test_targets(cli):
    listed = {each["name"]: each for each in json.loads(cli("targets", "--json"))["targets"]}
    assert listed["cpu"]["runs_here"] and not listed["aarch64-android"]["runs_here"]
    assert "cortex-a76" in cli("targets")


def test_clearing_the_cache_spares_tuning_results(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    cli("build", *SMOOTH)
    tw.Schedule().save(tmp_path / "cache/schedules/a/b.toml", "b")

    def files():
        return {name: each["files"] for name, each in json.loads(cli("cache", "--json"))["sections"].items()}

    assert files()["kernels"] > 0
    assert "kept schedules" in cli("cache", "clear") and files() == {"kernels": 0, "schedules": 1, "trials": 0}
    cli("cache", "clear", "--all")
    assert not any(files().values())


def test_running_a_kernel_file_loads_no_compiler(cli):
    cli("build", *SMOOTH)
    command = [sys.executable, "-X", "importtime", "-m", "tilewright", "run", "smooth.twk", "--arg", "x=x.npy"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    assert "out: float32[3, 3]" in done.stdout and "numpy" in done.stderr
    assert not any(name in done.stderr for name in ("sympy", "tilewright.codegen", "pyopencl", "sklearn"))
