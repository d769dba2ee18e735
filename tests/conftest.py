import functools
import os

import pytest

import tilewright as tw
from tests.running import run, run_cpu_first  # noqa: F401
from tests.support import need


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TILEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@functools.cache
def opencl_problem():
    from tilewright.runtime.target_names import resolve_target

    try:
        resolve_target("opencl")
    except tw.Error as error:
        return str(error)
    return None


@pytest.fixture
def opencl():
    need(opencl_problem() is None, opencl_problem())
    return "opencl"


@pytest.fixture(params=["cpu", "opencl"])
def target(request):
    return request.getfixturevalue("opencl") if request.param == "opencl" else "cpu"
