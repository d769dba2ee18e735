"""The names that the package shows."""

import inspect
import re

import pytest

import tilewright as tw
from tests.support import ROOT
from tilewright import ops


def shown(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_modules_show_their_public_names_alone():
    for module in (tw, ops, ops.compat):
        assert shown(module) == set(module.__all__)


def test_objects_show_their_public_names_alone():
    described = {"shape", "ndim", "dtype", "scale", "zero_point", "axis"}
    assert shown(tw.spec((2,))) == described
    shorthand = {"T", "mT", "transpose", "reshape", "sum", "mean", "max", "min"}
    assert shown(tw.const([1.0])) == described | shorthand | {"get", "astype", "quantised"}
    assert shown(ops.relu) == {"reference", "stages"}


@pytest.mark.parametrize("name", [name for name in tw.__all__ if name.islower()])
def test_options_are_keyword_only(name):
    parameters = inspect.signature(getattr(tw, name)).parameters.values()
    positional = {p.name for p in parameters if p.default is not p.empty and p.kind is not p.KEYWORD_ONLY}
    assert positional <= {"spec": {"dtype"}, "require": {"message"}, "to_device": {"target"}}.get(name, set())


def test_the_manual_has_every_public_name():
    manual = "\n".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    public = {*tw.__all__, *ops.__all__, *ops.compat.__all__, *shown(tw.Kernel), *shown(tw.Schedule), *shown(tw.Tensor)}
    assert public - quoted == set()
