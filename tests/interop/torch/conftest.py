import importlib.util

import pytest

from tests.support import need


@pytest.fixture
def torch():
    need(importlib.util.find_spec("torch"), "PyTorch is not installed")
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def card(torch, cuda):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("card") if request.param == "cuda" else "cpu"
