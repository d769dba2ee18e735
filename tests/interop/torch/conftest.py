import importlib.util

import pytest

from tests.support import need


@pytest.fixture
def torch():
    need(importlib.util.find_spec("torch"), "PyTorch is not installed")
    import torch

    torch.manual_seed(0)
    return torch
