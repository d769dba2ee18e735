import copy
import re
import tomllib
from importlib.metadata import EntryPoint

import pytest

from tests.support import ROOT


class Backend:
    """Compiles as the entry point does, and compares with eager mode."""

    def __init__(self, torch, capsys):
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
        self.function = EntryPoint("tilewright", declared["torch_dynamo_backends"]["tilewright"], "").load()
        self.torch, self._capsys = torch, capsys
        torch.compiler.reset()

    def compile(self, function, dynamic=False, **options):
        options = {"explain": True, **options}
        return self.torch.compile(function, backend=self.function, fullgraph=True, dynamic=dynamic, options=options)

    def left(self):
        """The operators that have stayed with PyTorch since this was last asked."""
        self.explained = self._capsys.readouterr().err
        assert "left to PyTorch" in self.explained
        listed = re.findall(r"\d+ x (?:aten\.)?(\w+)(.*)", self.explained)
        return {name for name, reason in listed if "on one card" not in reason}  # PyTorch makes some numbers on the CPU

    def assert_same(self, got, want, tolerance=1e-4):
        close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        self.torch.testing.assert_close(got, want, check_stride=True, **close)

    def check(self, function, *tensors, left=(), tolerance=1e-4, **settings):
        """Results, and what became of the arguments."""
        ours, theirs = copy.deepcopy(tensors), copy.deepcopy(tensors)
        self.assert_same((self.compile(function, **settings)(*ours), ours), (function(*theirs), theirs), tolerance)
        assert self.left() == set(left), self.explained


@pytest.fixture
def backend(torch, capsys):
    return Backend(torch, capsys)
