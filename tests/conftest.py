import functools
import os

import pytest

import tilewright as tw
from tests.running import run, run_cpu_first  # noqa: F401
from tests.support import need
from tilewright.runtime.target_names import resolve_target


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TILEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@functools.cache
def opencl_problem():
    try:
        resolve_target("opencl")
    except tw.Error as error:
        return str(error)
    return None


@pytest.fixture
def opencl():
    need(opencl_problem() is None, opencl_problem())
    return "opencl"


@pytest.fixture
def cuda():
    """Skips in CI too, which has no card."""
    try:
        resolve_target("cuda")
    except tw.Error as error:
        pytest.skip(str(error))
    return "cuda"


@pytest.fixture(params=["cpu", "opencl"])
def target(request):
    return request.getfixturevalue("opencl") if request.param == "opencl" else "cpu"
