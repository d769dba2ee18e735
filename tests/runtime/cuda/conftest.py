import sys
from dataclasses import replace

import pytest

from tilewright import compiler
from tilewright.runtime import target_names
from tilewright.runtime.artifact import CudaCode
from tilewright.runtime.cuda import driver


@pytest.fixture
def no_driver_yet():
    def forget():
        for remembered in driver.driver, driver.describe_card, driver.card_at, target_names._resolve:
            remembered.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def fake(opencl, no_driver_yet, monkeypatch):
    from tests.runtime.cuda.fake_driver import FakeDriver

    if target_names.resolve_target("opencl").is_gpu:
        pytest.skip("the stand-in needs an OpenCL device that works in the host's memory")

    def with_source_as_ptx(artifact):
        return replace(artifact, code=CudaCode(**vars(artifact.code), ptx=artifact.code.source))

    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", api := FakeDriver())
    monkeypatch.setattr(compiler, "with_ptx", with_source_as_ptx)
    return api


@pytest.fixture(params=["fake", "cuda"])
def card(request):
    """The target, on the stand-in and on a real card."""
    request.getfixturevalue(request.param)
    return "cuda"
