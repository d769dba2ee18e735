"""Scatters that start as a tensor, and results that update an input in place."""

import ctypes
import mmap
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.export.test_interface import exported, shared_library
from tilewright.runtime.container import pack
from tilewright.runtime.kernel import artifact_of, variant_of

CACHE, ROW, POSITION = tw.spec(("T", 1024)), tw.spec(1024), tw.spec((), "int32")


@tw.op
def remember(cache, row, position, *, fixed=False, combine="set"):
    def at(d):
        return 3 if fixed else position[()], d

    return tw.scatter(cache.shape, row.shape, at, lambda d: row[d], combine=combine, init=cache)


@tw.op
def rotate(x, index, *, returns_old=False):
    """Each term reads an element that another one writes."""
    new = tw.scatter(x.shape, 3, lambda r: index[r], lambda r: x[index[(r + 1) % 3]], combine="set", init=x)
    return (new, x - new) if returns_old else new


def with_only_row_3():
    """Rows of a page each, of which any other crashes the process if it is touched."""
    memory = mmap.mmap(-1, 8 * mmap.PAGESIZE)
    cache = np.frombuffer(memory, np.float32).reshape(8, -1)
    for row in (0, 1, 2, 4, 5, 6, 7):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(cache[row].ctypes.data), mmap.PAGESIZE, 0) == 0
    return cache[:, :1024]


@pytest.mark.parametrize(("fixed", "combine"), [(False, "set"), (True, "set"), (True, "add")])
def test_only_the_targets_are_touched(fixed, combine):
    kernel = tw.compile(remember, CACHE, ROW, POSITION, fixed=fixed, combine=combine)
    cache, row = with_only_row_3(), np.ones(1024, np.float32)
    for each in kernel, kernel, pickle.loads(pickle.dumps(kernel)):
        each(cache, row, np.array(3, np.int32), out=cache)
    flipped = cache[:7][::-1]
    kernel(flipped, row, np.array(3, np.int32), out=flipped)
    assert (cache[3] == (4 if combine == "add" else 1)).all()


def test_other_arrays_get_a_copy_and_overlapping_ones_the_old_values(target):
    kernel = tw.compile(remember, CACHE, ROW, POSITION, target=target)
    memory = np.arange(5 * 1024, dtype=np.float32).reshape(5, 1024)
    for out in memory[:4], np.zeros((4, 1024), np.float32), memory[1:], memory[:4][::-1], memory[:4]:
        for row in np.full(1024, -1, np.float32), memory.reshape(-1)[2040:3064]:
            want = remember.reference(memory[:4], row, np.int32(2))
            np.testing.assert_array_equal(kernel(memory[:4], row, np.array(2, np.int32), out=out), want)


def test_a_device_array_is_updated_without_the_copy(opencl, monkeypatch):
    import pyopencl as cl

    kernel, launched = tw.compile(remember, CACHE, ROW, POSITION, target=opencl), []
    cache, row = tw.to_device(np.ones((4, 1024), np.float32)), tw.to_device(np.zeros(1024, np.float32))
    launch = cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *given: launched.append(1) or launch(*given))
    for position in 1, 2:
        kernel(cache, row, tw.to_device(np.array(position, np.int32)), out=cache)
    assert len(launched) == 2 and cache.get()[:, 5].tolist() == [1, 0, 0, 1]
    other = kernel(cache, row, tw.to_device(np.array(0, np.int32)))
    assert len(launched) == 4 and other.get()[:, 5].tolist() == [0, 0, 0, 1]


def test_a_cuda_tensor_is_updated_in_place(cuda):
    import torch

    kernel = tw.compile(remember, CACHE, ROW, POSITION, target=cuda)
    cache, row = torch.ones(4, 1024, device="cuda"), torch.zeros(1024, device="cuda")
    for position in 1, 2:
        kernel(cache, row, torch.tensor(position, dtype=torch.int32, device="cuda"), out=cache)
    other = kernel(cache, row, torch.tensor(0, dtype=torch.int32, device="cuda"))
    assert cache[:, 5].tolist() == [1, 0, 0, 1] and other[:, 5].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("returns_old", [False, True])
def test_reads_of_init_see_the_old_values(returns_old):
    x, index = np.arange(6, dtype=np.float32), np.int32([0, 2, 5])
    kernel = tw.compile(rotate, x, index, returns_old=returns_old)
    assert bool(artifact_of(kernel).in_place) != returns_old
    result = kernel(x, index, out=(x, None) if returns_old else x)
    assert x.tolist() == [2, 1, 5, 3, 4, 0]
    assert not returns_old or result[1].tolist() == [-2, 0, -3, 0, 0, 5]


def test_init_broadcasts_and_integers_keep_its_dtype():
    @tw.op
    def count(start, index):
        return tw.scatter((2, 3), index.shape, lambda r: (1, index[r]), lambda r: 1, init=start)

    for run in count, count.reference:
        result = run(np.uint8([1, 2, 255]), np.int32([2, 2, 0]))
        assert result.dtype == np.uint8 and result.tolist() == [[1, 2, 255], [2, 2, 1]]
        assert run(np.int32([[1], [5]]), np.int32([0])).tolist() == [[1, 1, 1], [6, 5, 5]]
    with pytest.raises(tw.Error, match=r"start of shape \(2\), does not broadcast to the shape \(2, 3\)"):
        count(np.int32([1, 2]), np.int32([0]))


@pytest.mark.parametrize(
    ("combine", "of_init", "of_terms"),
    [
        ("add", [1, 2, 3, 4], [1, 1, 3, 0]),
        ("set", [0, 2, 0, 4], [0, 1, 3, 0]),
        ("max", [0, 2, 3, 4], [1, 0, 0, 0]),
        ("min", [1, 2, 0, 4], [0, 0, 3, 0]),
    ],
)
def test_gradients(combine, of_init, of_terms):
    @tw.op
    def update(start, terms, index):
        return tw.scatter(4, 4, lambda r: index[r], lambda r: terms[r], combine=combine, init=start)

    given = np.float32([5, 5, 5, 5]), np.float32([7, 5, 1, 9]), np.int32([0, 0, 2, 4]), np.float32([1, 2, 3, 4])
    for run in tw.grad(update), tw.grad(update).reference:
        assert [each.tolist() for each in run(*given)] == [of_init, of_terms]


def test_a_file_says_that_it_needs_the_feature():
    assert b"call:in_place" in pack([variant_of(tw.compile(remember, CACHE, ROW, POSITION))])


def test_exported_c_takes_the_same_array_twice(tmp_path):
    library = shared_library(tmp_path, exported(tmp_path, tw.compile(remember, CACHE, ROW, POSITION)))
    assert "out may be the very same array as cache" in (tmp_path / "remember.h").read_text()
    cache, row, position = with_only_row_3(), np.ones(1024, np.float32), np.array(3, np.int32)
    rows, own, wider = ctypes.c_int64(4), np.int64([cache.strides[0] // 4, 1]), np.int64([2048, 1])

    def call(out, strides):
        arguments = [cache, own, row, None, position, None, out, strides]
        pointers = [None if each is None else ctypes.c_void_p(each.ctypes.data) for each in arguments]
        return library.remember_strided(*pointers, rows, None)

    assert call(cache, own) == 0 and (cache[3] == 1).all()
    assert call(cache, wider) == call(cache[0, 1:], own) == 4


def test_exported_opencl_takes_the_same_buffer_twice(tmp_path, opencl):
    kernel = tw.compile(remember, CACHE, ROW, POSITION, target=opencl)
    library, program = shared_library(tmp_path, exported(tmp_path, kernel)), ctypes.c_void_p()
    given = np.ones((4, 1024), np.float32), np.zeros(1024, np.float32), np.array(2, np.int32)
    cache, row, position = (tw.to_device(each) for each in given)
    context, device = (ctypes.c_void_p(each.int_ptr) for each in (cache.context, cache.queue.device))
    assert library.remember_create(context, device, ctypes.byref(program)) == 0
    handles = [cache.queue, *[each.base_data for each in (cache, row, position, cache)]]
    assert library.remember(program, *[ctypes.c_void_p(each.int_ptr) for each in handles], ctypes.c_int64(4)) == 0
    library.remember_release(program)
    assert cache.get()[:, 9].tolist() == [1, 1, 0, 1]


def test_a_mask_is_set_in_place(target):
    @tw.op
    def visit(seen, index):
        return tw.scatter(seen.shape, 2, lambda r: index[r], lambda r: index[r] > 1, combine="set", init=seen)

    seen, index = np.array([True, True, False, False]), np.int32([1, 3])
    kernel, want = tw.compile(visit, seen, index, target=target), visit.reference(seen, index).tolist()
    assert artifact_of(kernel).in_place and kernel(seen, index, out=seen).tolist() == want == [True, False, False, True]
