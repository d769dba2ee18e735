"""A call or a command that release 0.1.0 took still means the same."""

import json

from tests.format_1 import interface
from tests.format_1.cases import FOLDER

RELEASED = json.loads((FOLDER / "interface.json").read_text())
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def breaks(old, new):
    """The parameters that keep a call of `old` from being the same call of `new`."""
    by_name, met = {each[0]: each for each in new}, []
    for position, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            found = next((each for each in new if each[1] == kind), None)
        elif kind in POSITIONAL:
            found = next((each for each in new[position : position + 1] if each[1] in POSITIONAL), None)
        else:
            found = by_name.get(name)
        renamed = "KEYWORD" in kind and not kind.startswith("VAR_") and found and found is not by_name.get(name)
        if not found or renamed or default and found[2:] != default or "KEYWORD" in kind and "KEYWORD" not in found[1]:
            yield name
        met.append(found)
    yield from (each[0] for each in new if each not in met and len(each) == 2 and not each[1].startswith("VAR_"))


def test_the_comparison_sees_breaks():
    x, y, z = ["x", "POSITIONAL_OR_KEYWORD"], ["y", "POSITIONAL_OR_KEYWORD", "1"], ["z", "KEYWORD_ONLY", "2"]
    assert not list(breaks([x, y], [x, y, z]))
    for new in [x], [y, x], [x, y[:2]], [x, ["y", "KEYWORD_ONLY", "1"]], [x, y, z[:2]], [["x", "POSITIONAL_ONLY"], y]:
        assert list(breaks([x, y], new))


def test_names_and_parameters():
    today = interface.python_names()
    assert not RELEASED["python"].keys() - today.keys()
    broken = {name: list(breaks(old, today[name])) for name, old in RELEASED["python"].items() if old is not None}
    assert not {name: parameters for name, parameters in broken.items() if parameters}


def test_commands_and_options():
    today = interface.commands()
    for name, old in RELEASED["commands"].items():
        assert old["options"].items() <= today[name]["options"].items(), name
        assert old["arguments"] <= today[name]["arguments"] and old["required"] >= today[name]["required"], name
