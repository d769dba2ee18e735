"""What directives do to the loops, what they refuse, and what the default scheduler makes of a stride."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.samples import blur, box_mean, matmul
from tests.running import assert_close, assert_same
from tests.support import ROOT
from tilewright import ops
from tilewright.schedules.directives import DIRECTIVES

S = tw.Schedule
RNG = np.random.default_rng(0)
MANUAL = (ROOT / "docs" / "schedules.md").read_text(encoding="utf-8")


def test_each_directive_gives_the_loops_that_the_manual_shows(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in re.findall(r"```python\n(.*?)```\n(?:```text\n(.*?)```)?", MANUAL, re.DOTALL):
        exec(compile(code, "example.py", "exec"), names)
        assert capsys.readouterr().out.strip() == shown.strip()
    on_gpus = MANUAL.partition("### For GPUs")[2]
    without_loops = [name for name in DIRECTIVES if f".{name}(" not in MANUAL and f"`{name}`" not in on_gpus]
    assert [name for name in without_loops if f"### {name}\n" not in MANUAL] == []


BLUR_SCHEDULE = """
version = 1

[[schedule]]
op = "blur"
stages.out = [
  { split = "i", by = 32, into = ["strip", "row"] },
  { split = "j", by = 8, into = ["column", "lane"], tail = "shift" },
  { parallel = "strip" },
  { vectorize = "lane" },
]
stages.rows = [{ compute_at = "out.strip" }, { split = "j", by = 8, into = ["column", "lane"] }, { vectorize = "lane" }]
"""


def test_a_strip_of_a_blur_of_any_size_needs_34_rows(target, tmp_path):
    (tmp_path / "blur.toml").write_text(BLUR_SCHEDULE)
    kernel = tw.compile(blur, tw.spec(("H", "W"), "uint8"), schedule=tmp_path / "blur.toml", target=target)
    assert "    rows = allocate(float32, [34, W - 2])" in kernel.source("loops").splitlines()
    for shape in (3, 3), (34, 10), (35, 9), (101, 67):
        image = RNG.integers(0, 256, shape, dtype=np.uint8)
        assert_close(kernel(image), box_mean(image))


def test_the_printed_schedule_builds_the_same_loops(tmp_path):
    tensors = tw.spec((1, 8, 9, 9), "float32"), tw.const(RNG.random((8, 20, 3, 3), np.float32))
    kernel = tw.compile(ops.deconv2d, *tensors, stride=2)
    (tmp_path / "s.toml").write_text(kernel.source("schedule"))
    again = tw.compile(ops.deconv2d, *tensors, stride=2, schedule=tmp_path / "s.toml")
    assert again.source("loops") == kernel.source("loops")


def test_a_constant_is_packed_when_compiling():
    a, b = RNG.random((3, 5), np.float32), RNG.random((5, 7), np.float32)
    kernel = tw.compile(matmul, a, tw.const(b), schedule=S().split("j", 4).pack("b", layout=["r", "j_inner"]))
    assert "b_packed[j_outer, r, j_inner]" in kernel.source("loops")
    assert "b_packed = " not in kernel.source("loops")
    assert_close(kernel(a), a @ b)


@tw.op
def everything(x, index):
    tw.require(x.shape[0] >= 4)
    rows = tw.compute(x.shape, lambda y, k: x[y, k] + 1, name="rows")
    table = tw.compute((8,), lambda k: x[0, k] * 2, name="table")
    picked = tw.compute((8,), lambda k: table[index[k]], name="picked")
    counts = tw.scatter((8,), (8, 4), lambda k, t: index[k] + t, lambda k, t: x[0, k], name="counts")
    best = tw.compute((8,), lambda k: tw.argmax(lambda u, v: x[u, v] * k, (4, 8)), name="best")

    def element(i, j):
        return tw.sum(lambda r: rows[i, r] * x[j % 4, r], 8) + picked[j] + counts[j] + best[j] + rows[i, j]

    return tw.compute((x.shape[0], 8), element)


REFUSED = [
    (lambda: S().split("ii", 4), r"no loop 'ii'. Did you mean 'i'\?"),
    (lambda: S().stage("rowz").parallel("y"), r"no stage 'rowz'. Did you mean 'rows'\?"),
    (lambda: S().parallel("r"), "'r' in parallel: its iterations update the same element.*split_reduction"),
    (lambda: S().stage("counts").parallel("k"), "stage 'counts'.*would race"),
    (lambda: S().stage("counts").vectorize("t"), "would race"),
    (lambda: S().stage("best").vectorize("v"), "depends on the order"),
    (lambda: S().stage("best").reorder("v", "u"), "depends on the order"),
    (lambda: S().stage("best").fuse("v", "u"), "depends on the order"),
    (lambda: S().stage("best").split("u", 4).reorder("u_inner", "v", "u_outer").fuse("u_outer", "u_inner"), "keep"),
    (lambda: S().stage("best").split_reduction("u", 2), "depends on the order"),
    (lambda: S().stage("best").accumulate("v"), "a sum, max, min or integer product"),
    (lambda: S().split("r", 3, tail="shift"), "counted twice"),
    (lambda: S().split("i", 0), "positive"),
    (lambda: S().split("i", 4, into=["j", "k"]), "a name of its own"),
    (lambda: S().split("i", 4, into=["a"]), "two loops"),
    (lambda: S().vectorize("i"), "whose extent is n: split it"),
    (lambda: S().unroll("i"), "whose extent is n: split it"),
    (lambda: S().unroll("j").split("j", 2), "already"),
    (lambda: S().fuse("j", "r"), "only some of them are reduction loops"),
    (lambda: S().fuse("j", "j"), "different loops"),
    (lambda: S().reorder("j", "j"), "twice"),
    (lambda: S().split("i", 2).parallel("i_outer").parallel("j"), "adjacent"),
    (lambda: S().reorder("r", "i").parallel("i"), "inside a reduction loop"),
    (lambda: S().accumulate("j"), "'j' is not one"),
    (lambda: S().split("j", 2).split_reduction("r", 2), "first directive"),
    (lambda: S().split_reduction("j", 2), "no reduction axis 'j'"),
    (lambda: S().split_reduction("r", 0), "parts"),
    (lambda: S().inline(), "a result of the op"),
    (lambda: S().stage("counts").compute_at("out.i"), "a scatter"),
    (lambda: S().stage("table").inline(), "read at loaded indices"),
    (lambda: S().stage("picked").inline(), "checks its data"),
    (lambda: S().stage("rows").inline().unroll("k"), "no other directive"),
    (lambda: S().stage("out").stage("rows").compute_at("out.k"), "no loop 'k'"),
    (lambda: S().stage("rows").compute_at("result.i"), "no loop of a consumer"),
    (lambda: S().stage("out").stage("rows").compute_at("out.r"), "also reads it outside that loop"),
    (lambda: S().vectorize("j").stage("rows").compute_at("out.j"), "inside the vector loop"),
    (lambda: S().parallel("i").stage("rows").compute_at("out.i").parallel("k"), "threads of its own"),
    (lambda: S().stage("rows").innermost("z"), "'z'"),
    (lambda: S().pack("xx"), r"no tensor 'xx'. Did you mean 'x'\?"),
    (lambda: S().pack("x", at="j", layout=["i"]), "inside `at`"),
    (lambda: S().stage("table").stage("picked").pack("table"), "loaded from a tensor"),
    (lambda: S().prefetch("y", at="i"), "no tensor 'y'"),
    (lambda: S().prefetch("x", at="i", ahead="j"), "lies inside"),
    (lambda: S().bind("i", "group"), "for OpenCL.*parallel"),
    (lambda: S().reduce_across("r"), "for OpenCL"),
    (lambda: S().share("x", at="i"), "try pack"),
]


@pytest.mark.parametrize(("schedule", "message"), REFUSED)
def test_a_refusal_gives_the_reason_and_the_line(schedule, message):

    with pytest.raises(tw.Error, match=message) as error:
        tw.compile(everything, tw.spec(("n", 8), "float32"), tw.spec((8,), "int32"), schedule=schedule())
    assert error.value.where == f"{__file__}:{schedule.__code__.co_firstlineno}"


def test_a_refusal_in_a_file_names_its_line(tmp_path):
    (tmp_path / "s.toml").write_text(BLUR_SCHEDULE.replace('parallel = "strip"', 'parallel = "stirp"'))
    with pytest.raises(tw.Error, match=r"s\.toml:9: stage 'out': there is no loop 'stirp'. Did you mean 'strip'"):
        tw.compile(blur, tw.spec((40, 40), "uint8"), schedule=tmp_path / "s.toml")


@tw.op
def spread_out(image, taps, *, stride, padding=0):
    (batch, depth, height, width), (_, colours, k, _) = image.shape, taps.shape
    return tw.scatter(
        (batch, colours, *[(size - 1) * stride + k - 2 * padding for size in (height, width)]),
        over=(batch, depth, height, width, colours, k, k),
        at=lambda b, d, u, v, c, s, t: (b, c, u * stride + s - padding, v * stride + t - padding),
        value=lambda b, d, u, v, c, s, t: image[b, d, u, v] * taps[d, c, s, t],
    )


def hottest_block(assembly):
    """The straight run of instructions with the most multiply-adds."""
    return max(re.split(r"\n(?=\.?\w+:)|(?<=\n)\tj\w+\t.*\n", assembly), key=lambda block: block.count("vfmadd"))


@pytest.mark.parametrize("op", [ops.deconv2d, spread_out])
@pytest.mark.parametrize(("k", "padding"), [(2, 0), (3, 1), (4, 1)])
def test_the_inner_loop_of_a_strided_deconvolution_is_vector_multiply_adds(op, k, padding):
    tensors = tw.spec((1, 16, 16, 16), "float32"), tw.const(RNG.random((16, 16, k, k), np.float32))
    kernel = tw.compile(op, *tensors, stride=2, padding=padding, target="x86-64-v3")
    instructions = [line.split() for line in hottest_block(kernel.source("asm")).splitlines() if line.startswith("\t")]
    products = [line for line in instructions if line[0].startswith("vfmadd")]
    assert len(products) >= 8
    assert all(line[0].endswith("ps") and "ymm" in line[-1] for line in products)
    arithmetic = re.compile("i?div|i?mul|sar|shr|and|cmov|v?p?blend|vmask")  # what division and selection turn into
    assert [line for line in instructions if arithmetic.match(line[0])] == []
    counted = products_made(kernel.source("loops"))
    assert 16 * 16 * (16 * k - 2 * padding) ** 2 <= counted <= 1.6 * 16 * 16 * (16 * k) ** 2  # inserted zeros give 4


def products_made(loops):
    """Runs the printed loops around each multiply-add, and counts."""
    lines = []
    for line in loops.splitlines():
        depth = (len(line) - len(line.lstrip())) // 4
        text = line.strip()
        whole = re.fullmatch(r"for (\w+) in (lanes|unrolled|parallel|range)\((.*)\):", text)
        body = f"for {whole[1]} in range({whole[3]}):" if whole else text if text.endswith(":") else "pass"
        lines.append("    " * depth + ("count += 1" if re.search(r" \+= .*[\])] \* ", text) else body))
    names = {"count": 0}
    exec("\n".join(lines), names)
    return names["count"]


@pytest.mark.parametrize("op", [ops.deconv2d, spread_out])
@pytest.mark.parametrize("infinite", ["input", "weight", "constant weight"])
def test_an_infinity_reaches_only_the_outputs_that_it_is_a_term_of(op, infinite, target):
    x, w = np.ones((1, 4, 5, 5), np.float32), np.ones((4, 9, 3, 3), np.float32)
    (x if infinite == "input" else w)[0, 1, 0, 2] = np.inf
    want = np.zeros((1, 9, 11, 11), np.float32)
    for s, t in np.ndindex(3, 3):
        want[..., s : s + 9 : 2, t : t + 9 : 2] += (x[:, :, None] * w[:, :, s, t, None, None]).sum(axis=1)
    assert np.isinf(want).any() and not np.isnan(want).any()
    assert_same(op(x, w if infinite == "weight" else tw.const(w), stride=2, target=target), want)
