"""TILEWRIGHT_PASSES prints, verifies and times each pass."""

import gc
import re
from dataclasses import replace

import pytest

import tilewright as tw
from tilewright.codegen import pipeline
from tilewright.codegen.verify import Malformed


@tw.op
def centred(x):
    mean = tw.compute(x.shape[:1], lambda i: tw.sum(lambda r: x[i, r], 5) / 5, name="mean")
    return tw.compute(x.shape, lambda i, j: x[i, j] - mean[i])


def compile_with(monkeypatch, words):
    monkeypatch.setenv("TILEWRIGHT_PASSES", words)
    return tw.compile(centred, tw.spec((3, 5)))


def test_every_pass_is_timed_even_if_the_kernel_is_cached(monkeypatch, capsys):
    compile_with(monkeypatch, "")
    assert capsys.readouterr().err == ""
    compile_with(monkeypatch, "Time")
    assert re.findall(r"^# centred, (\w+): [\d.]+ ms$", capsys.readouterr().err, re.MULTILINE) == list(pipeline.PASSES)


def test_each_form_is_printed(monkeypatch, capsys):
    kernel = compile_with(monkeypatch, "print, verify")
    printed = capsys.readouterr().err
    assert [form for form in ("bounds", "loops", "llvm") if kernel.source(form) not in printed] == []
    assert kernel.source("schedule").split("stages.")[1] in printed  # planning adds the loops of placed stages


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("name_axes", lambda work: {"graph": replace(work.graph, stages=work.graph.stages[::-1])}, "not computed yet"),
        ("build_nests", lambda work: {"nests": [nest[-1].body for nest in work.nests]}, "nothing defines"),
    ],
)
def test_the_verifier_names_the_pass_at_fault(monkeypatch, name, damage, message):
    run, form = pipeline.PASSES[name]
    monkeypatch.setitem(pipeline.PASSES, name, (lambda work: replace(done := run(work), **damage(done)), form))
    monkeypatch.setenv("TILEWRIGHT_PASSES", "verify")
    with pytest.raises(Malformed, match=f"after {name}, .*{message}"):
        tw.compile(centred, tw.spec((3, 5)), schedule=tw.Schedule().stage("out").stage("mean").inline(False))
    assert gc.isenabled()


def test_an_unknown_word(monkeypatch):
    with pytest.raises(tw.Error, match="TILEWRIGHT_PASSES cannot hold 'tmie'.*time"):
        compile_with(monkeypatch, "tmie")
