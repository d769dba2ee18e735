"""Calls of CUDA kernels with arrays of no particular library."""

import pickle
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_close, assert_same

TABLE = np.float32([1, 10, 100, 1000, 10000])


@tw.op
def shares(x, index, table):
    """Has a constant, a temporary, a check and two results."""
    total = tw.compute((), lambda: tw.sum(lambda i, j: x[i, j], x.shape))
    return tw.compute(x.shape, lambda i, j: x[i, j] / total[()]), tw.compute(index.shape, lambda i: table[index[i]])


@tw.op
def mirror(x):
    return tw.compute(x.shape, lambda i, j: x[x.shape[0] - 1 - i, j])


def compile_shares(target):
    return tw.compile(shares, tw.spec(("n", 3)), tw.spec((2,), "int32"), tw.const(TABLE), target=target)


def compile_mirror(target):
    return tw.compile(mirror, tw.spec(("n", 4), "int16"), target=target)


def numbered(*shape, dtype="int16"):
    return np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape)


class Interface:
    """The view `part(host)` of a copy of `host` on the card, offered by __cuda_array_interface__ alone."""

    def __init__(self, host, part=lambda x: x, target="cuda", **changes):
        self.whole, view = tw.to_device(host, target), part(host)
        address = self.whole.__cuda_array_interface__["data"][0] + view.ctypes.data - host.ctypes.data
        self.__cuda_array_interface__ = view.__array_interface__ | {"data": (address, False)} | changes


class Capsule:
    """Offered by DLPack alone, by a library that follows the array API."""

    def __init__(self, array):
        self.array, self.__dlpack__, self.__dlpack_device__ = array, array.__dlpack__, array.__dlpack_device__

    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        return Capsule(array)


def test_host_arrays_and_device_arrays_come_back_as_they_came(card):
    kernel, index = compile_shares(card), np.int32([4, 1])
    for rows in 5, 70, 5:
        x = numbered(rows, 3, dtype="float32")
        on_card = kernel(tw.to_device(x, card), index)
        for got in kernel(np.asfortranarray(x), index), [y.get() for y in on_card]:
            assert_close(got[0], x / x.sum())
            assert_same(got[1], TABLE[index])
    with pytest.raises(tw.Error, match="outside table"):
        kernel(x, np.int32([0, 5]))
    assert_same(kernel(x, index)[1], TABLE[index])


def test_a_direct_call_goes_where_its_arrays_are(card):
    x = numbered(3, 4)
    on_card = tw.to_device(x, card)
    assert_same(mirror(on_card).get(), x[::-1])
    assert_same(mirror(Interface(x)).get(), x[::-1])
    assert_same(mirror.reference(on_card), x[::-1])
    with pytest.raises(tw.Error, match="compile with target='cuda'"):
        mirror(on_card, target="cpu")


def test_dlpack_gives_an_array_of_the_same_library(card):
    x = numbered(3, 4)
    assert_same(compile_mirror(card)(Capsule(tw.to_device(x, card))).array.get(), x[::-1])


@pytest.mark.parametrize(
    "part",
    [lambda x: x[::-2, 1:5], lambda x: x.T[:3, :4], lambda x: x.ravel()[1:13].reshape(3, 4), lambda x: x[:0, :4]],
)
def test_views_are_read_and_written(card, part):
    kernel, host = compile_mirror(card), numbered(6, 7)
    assert_same(kernel(Interface(host, part)).get(), part(host)[::-1])
    out, x = Interface(host, part), -part(host)
    assert kernel(x, out=out) is out
    part(host)[...] = x[::-1]
    assert_same(out.whole.get(), host)


def test_an_output_may_be_its_input(card):
    x = tw.to_device(numbered(9, 4), card)
    assert_same(compile_mirror(card)(x, out=x).get(), numbered(9, 4)[::-1])


def test_refusals(card):
    kernel, x = compile_mirror(card), numbered(3, 4)
    read_only = Interface(x)
    read_only.__cuda_array_interface__["data"] = read_only.__cuda_array_interface__["data"][0], True
    for given, out, message in [
        (Interface(x.astype("int32")), None, "x is int32, but must be int16"),
        (Interface(x.T.copy()), None, r"x has shape \(4, 3\)"),
        (Interface(x, typestr=">i2"), None, "byte-swapped"),
        (Interface(x, mask=x), None, "mask would be ignored"),
        (x, read_only, "out is read-only"),
        (x, Interface(x, strides=(0, 2)), "share their memory"),
    ]:
        with pytest.raises(tw.Error, match=message):
            kernel(given, out=out)


def test_a_kernel_file_runs_without_a_compiler(card, tmp_path, monkeypatch):
    kernel, x = compile_mirror(card), numbered(3, 4)
    kernel.save(tmp_path / "k.twk")
    monkeypatch.setitem(sys.modules, "tilewright.runtime.opencl.devices", None)
    for twin in tw.load(tmp_path / "k.twk"), pickle.loads(pickle.dumps(kernel)):
        assert (twin.target, twin.source("ptx")) == ("cuda:0", kernel.source("ptx"))
        assert_same(twin(x), x[::-1])


def test_dense_arrays_take_one_launch_on_their_card_and_stream(fake):
    kernel, x = compile_mirror("cuda"), numbered(3, 4)
    given, out = (Interface(x, target="cuda:1", stream=77) for _ in range(2))
    fake.waits.clear()
    kernel(given, out=out)
    assert fake.launches == [("mirror_out_", 1, 77)] and not fake.waits
    kernel(given, out=Interface(x, target="cuda:1", stream=88))
    assert fake.waits[88] == fake.waits[77] == 1
    compile_mirror("cuda:1")(x)
    assert fake.launches[-1] == ("mirror_out_", 1, 0)
    with pytest.raises(tw.Error, match="x is on cuda:1 and out is on cuda:0"):
        kernel(given, out=Interface(x))
