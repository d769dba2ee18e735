"""Every shipped entry is found by the call that it names, and still lowers."""

import ast

import numpy as np
import pytest

import tilewright as tw
from tests.codegen.gpu.devices import H200
from tests.support import ROOT
from tilewright import compiler, ops
from tilewright.cli.parsing import parse_tensor
from tilewright.codegen.pipeline import Work, print_ir
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup
from tilewright.schedules.file import read_schedules
from tilewright.schedules.replay import first_that_fits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # an entry that is dropped gives one
ENTRIES = [entry for path in sorted((ROOT / "schedules").glob("*.toml")) for entry in read_schedules(path)]


def call_of(entry):
    """The program and the target, from the entry's own words."""
    op, tensors = getattr(ops, entry.op), {}
    for text in *entry.match.inputs, *entry.match.constants:
        name, _, described = text.partition("=")
        spec = parse_tensor(described).spec
        tensors[name] = spec if text in entry.match.inputs else tw.const(np.zeros(spec.shape, spec.dtype))
    keywords = ast.parse(f"call({entry.match.attributes})", mode="eval").body.keywords
    attributes = {each.arg: ast.literal_eval(each.value) for each in keywords}
    target = H200 if entry.match.target == H200.family else resolve_target(entry.match.target)
    return program_of(op, **tensors, **attributes), target


@pytest.fixture(autouse=True)
def nothing_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))


def test_each_is_found():
    assert {entry.match.target for entry in ENTRIES} == {"x86-64-v4", "sm_90"}
    lost = [e.where for e in ENTRIES if lookup.find(*call_of(e), e.match.precision, None).entry != e]
    assert not lost


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.where.rpartition("/")[2])
def test_each_lowers(entry):
    (program, target), precision = call_of(entry), entry.match.precision

    def lower(directives, origin):
        assert directives and origin.startswith("shipped")
        graph = compiler.graph_of(program, target, directives, precision)
        return print_ir(Work(program, target, directives, precision, graph=graph))

    found = lookup.find(program, target, precision, None)
    assert first_that_fits(found, lower, program.name, lambda: compiler.tunable(program, target, precision))
