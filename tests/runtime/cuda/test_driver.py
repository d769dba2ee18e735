import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.target_names import list_targets, resolve_target


def no_library(flags):
    raise RuntimeError("Failed to dlopen libcuda.so.1")


@pytest.mark.parametrize(
    ("api", "message"),
    [
        (None, r"pip install 'tilewright\[cuda\]'"),
        (SimpleNamespace(cuInit=no_library), "install the driver"),
        (SimpleNamespace(cuInit=lambda flags: [SimpleNamespace(name="CUDA_ERROR_NO_DEVICE")]), "finds no card"),
    ],
)
def test_errors_say_what_is_missing(no_driver_yet, monkeypatch, api, message):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", api)
    with pytest.raises(tw.Error, match=message):
        tw.compile(tw.ops.relu, tw.spec((4,)), target="cuda")


def test_cards_are_named_by_number(fake):
    assert [resolve_target(name).name for name in ("cuda", " CUDA: 1")] == ["cuda:0", "cuda:1"]
    assert [each.name for each in list_targets() if "cuda" in each.name] == ["cuda:0", "cuda:1"]
    for name in "cuda:2", "cuda:-1", "cuda:fake":
        with pytest.raises(tw.Error, match="there is no card .*cuda:1 is Fake"):
            resolve_target(name)


def test_memory_is_freed(fake):
    array = tw.to_device(np.ones(4), "cuda")
    assert len(fake.blocks) == 1
    del array
    gc.collect()
    assert not fake.blocks and fake.contexts == [0]
