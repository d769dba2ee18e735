"""The call path of both targets, on a kernel written by hand."""

import copy
import ctypes
import dataclasses
import os
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.handmade import FAILURE, H, W, data, mirror, mirror_artifact, mirrored
from tests.support import resident_bytes
from tilewright.dsl.index import as_index
from tilewright.runtime import cpu
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.memory import overlaps_itself

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def unaligned(array):
    view = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    view[...] = array
    return view


VIEWS = {
    "dense": lambda: data(6, 5),
    "cropped": lambda: data(8, 9)[1:7, 2:7],
    "rows reversed": lambda: data(6, 5)[::-1],
    "columns reversed": lambda: data(6, 5)[:, ::-1],
    "every other column": lambda: data(6, 10)[:, ::2],
    "transposed": lambda: data(5, 6).T,
    "unaligned": lambda: unaligned(data(6, 5)),
    "byte-swapped": lambda: data(6, 5).astype(">f4"),
    "field": lambda: np.rec.fromarrays([np.zeros((6, 5), np.int8), data(6, 5)])["f1"],
    "subclass": lambda: data(6, 5).view(np.recarray),
}


def test_every_view_works_as_input_and_as_out(target):
    kernel = mirror(target)
    for source in VIEWS.values():
        for sink in VIEWS.values():
            for _ in range(2):  # the second call repeats the first one's plan
                x, out = source(), sink()
                assert kernel(x, out=out) is out
                assert_array_equal(out, mirrored(x))


@pytest.mark.parametrize("shape", [(1, 5), (6, 1), (1, 1)])
def test_broadcast_and_read_only_inputs(target, shape):
    x = np.broadcast_to(data(*shape), (6, 5))
    assert_array_equal(mirror(target)(x), mirrored(x))


def test_a_view_as_out_leaves_its_surroundings(target):
    whole = np.zeros((8, 9), np.float32)
    mirror(target)(data(6, 5), out=whole[1:7, 2:7])
    assert_array_equal(whole, np.pad(mirrored(data(6, 5)), ((1, 1), (2, 2))))


def test_views_with_dense_rows_are_not_copied():
    whole, kernel = data(512, 1024), mirror()
    left, right = whole[::-1, :512], whole[:, 512:]
    expected = mirrored(left)
    kernel(data(3, 4)[:, :2])
    tracemalloc.start()
    kernel(left, out=right)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(right, expected)
    assert peak < left.nbytes / 10


def test_views_are_copied_where_there_is_no_strided_code():
    x = VIEWS["cropped"]()
    assert_array_equal(Kernel(mirror_artifact())(x), mirrored(x))


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_out_may_overlap_an_input(target, shift):
    kernel = mirror(target)
    kernel(data(6, 5), out=data(6, 5))
    for _ in range(2):
        whole = data(8, 5)
        x, out = whole[1:7], whole[1 + shift : 7 + shift]
        expected = mirrored(x)
        kernel(x, out=out)
        assert_array_equal(out, expected)


def test_self_overlap_is_decided_exactly():
    random = np.random.default_rng(0)
    for _ in range(2000):
        shape, strides = random.integers(1, 4, 3), random.integers(-14, 15, 3)
        view = as_strided(np.zeros(200, np.int16)[100:], shape, strides)
        offsets = np.sort(np.tensordot(strides, np.indices(shape), 1), axis=None)
        assert overlaps_itself(view) == bool((np.diff(offsets) < 2).any())


@pytest.mark.parametrize("shape", [(0, 5), (6, 0), (0, 0)])
def test_empty_arrays(target, shape):
    assert mirror(target)(data(*shape)).shape == shape


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_tensors_and_buffers(target):
    x, out = data(6, 5), np.zeros((6, 5), np.float32)
    wrapped = OnlyDLPack(out)
    assert mirror(target)(OnlyDLPack(x), out=wrapped) is wrapped
    assert_array_equal(out, mirrored(x))
    assert_array_equal(mirror(target)(memoryview(x)), mirrored(x))


def test_a_dlpack_producer_that_would_copy_is_no_place_to_write():
    class Elsewhere(OnlyDLPack):
        def __init__(self, array):
            def export(*, copy=None, **keywords):
                if copy is False:
                    raise BufferError("only a copy can be had")
                return array.copy().__dlpack__(**keywords)

            self.__dlpack__, self.__dlpack_device__ = export, array.__dlpack_device__

    class Unversioned(OnlyDLPack):
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = lambda stream=None: array.__dlpack__(), array.__dlpack_device__

    x = data(6, 5)
    for kind, message in (Elsewhere, "only a copy can be had"), (Unversioned, "out is read-only"):
        assert_array_equal(mirror()(kind(x)), mirrored(x))
        with pytest.raises(tw.Error, match=message):
            mirror()(x, out=kind(np.zeros_like(x)))


def test_buffers_with_strides_byte_orders_and_no_memory():
    x, cells = data(6, 5), (ctypes.c_float * 5 * 6)()
    for view in x[::-1, ::-1], np.asfortranarray(x), x.astype(">f4"):
        assert mirror()(memoryview(view), out=cells) is cells
        assert_array_equal(cells, mirrored(view))
    with pytest.raises(tw.Error, match="out is read-only"):
        mirror()(x, out=memoryview(cells).toreadonly())
    with memoryview(x) as released:
        pass
    with pytest.raises(tw.Error, match="x must be a NumPy array"):
        mirror()(released)


@pytest.mark.slow
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x, out = torch.from_numpy(data(6, 5)), torch.zeros(5, 6).T
    assert mirror()(x.clone().requires_grad_(), out=out) is out
    assert_array_equal(out, mirrored(x.numpy()))
    assert_array_equal(mirror()(torch.complex(x, x).conj().imag), mirrored(-x.numpy()))
    with pytest.raises(tw.Error, match="x cannot be used"):
        mirror()(x.to(torch.float8_e5m2))


def test_inputs_by_name_and_sizes(target):
    x = data(6, 5)
    for _ in range(2):
        assert_array_equal(mirror(target)(x=x, sizes={"H": np.int32(6)}), mirrored(x))


def test_results_are_aligned_and_fresh(target):
    kernel = mirror(target)
    results = [kernel(data(2, 3) + n) for n in range(20)]
    for n, result in enumerate(results):
        assert result.ctypes.data % 64 == 0
        assert_array_equal(result, mirrored(data(2, 3) + n))


def test_repeated_calls_skip_the_checks_in_python(monkeypatch):
    kernel, inputs = mirror(), [data(n, 5) for n in range(1, 9)]
    for x in inputs:
        kernel(x, out=kernel(x))
    monkeypatch.delattr(cpu.CpuRunner, "call")
    for x in inputs:
        assert_array_equal(kernel(x + 1, out=kernel(x)), mirrored(x + 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x, out: k(x.astype("float64"), out=out), "x is float64, but must be float32"),
        (lambda k, x, out: k(x.view("int32"), out=out), "x is int32, but must be float32"),
        (lambda k, x, out: k(x.astype(object), out=out), "x is object"),
        (lambda k, x, out: k(x[0], out=out), r"x has shape \(5,\), but must be \(H, W\)"),
        (lambda k, x, out: k(x[:4], out=out), r"out has shape \(6, 5\), but must be \(H, W\), with H = 4 from x"),
        (lambda k, x, out: k(x, out=out.view("int32")), "out is int32"),
        (lambda k, x, out: k(x, out=as_strided(out, writeable=False)), "out is read-only"),
        (lambda k, x, out: k(x, out=as_strided(out, strides=(0, 4))), "elements of out share their memory"),
        (lambda k, x, out: k(x, out=(out, out)), "out must be one array"),
        (lambda k, x, out: k(x, out=3), "out must be a NumPy array"),
        (lambda k, x, out: k(x.tolist(), out=out), "x must be a NumPy array or a DLPack tensor, not list"),
        (lambda k, x, out: k(None, out=out), "x must be a NumPy array"),
        (lambda k, x, out: k(np.ma.array(x), out=out), "x is a masked array"),
        (lambda k, x, out: k(out=out), "got nothing for x"),
        (lambda k, x, out: k(x, out), r"takes the tensors \(x\), but got 2"),
        (lambda k, x, out: k(x, x=x, out=out), "x was passed twice"),
        (lambda k, x, out: k(xx=x, out=out), "Did you mean 'x'"),
        (lambda k, x, out: k(x, stride=2, out=out), "stride was fixed"),
        (lambda k, x, out: k(x, out=out, sizes={"H": 7}), "H = 7 from sizes="),
        (lambda k, x, out: k(x, out=out, sizes={"N": 7}), "no size 'N'"),
        (lambda k, x, out: k(x, out=out, sizes={"H": 6.0}), "whole number"),
        (lambda k, x, out: k(x, out=out, sizes={"H": -1}), "between 0 and"),
        (lambda k, x, out: k(x, out=out, sizes=[6]), "must map names"),
        (lambda k, x, out: k(np.zeros((0, 10**6), "float32")), "rows are too long .*W = 1000000"),
        (lambda k, x, out: k(np.broadcast_to(x[:1], (2**48, 5))), "not enough memory|can allocate"),
    ],
)
def test_refusals_name_the_cause_and_the_line_and_leave_out_alone(target, call, message):
    kernel, out = mirror(target), np.zeros((6, 5), np.float32)
    kernel(data(6, 5), out=out.copy())
    with pytest.raises(tw.Error, match=message) as caught:
        call(kernel, data(6, 5), out)
    assert caught.value.where == f"{__file__}:{call.__code__.co_firstlineno}"
    assert not out.any()


def test_a_failed_check_is_an_error_and_the_next_call_works(target):
    kernel, x = mirror(target), data(40, 5)
    for _ in range(2):
        with pytest.raises(tw.Error, match=f"test_kernel.py:.*mirror: {FAILURE}"):
            kernel(np.where(x == 290, np.float32(13), x))
        assert_array_equal(kernel(x), mirrored(x))


def test_scratch_that_cannot_be_had_is_an_error():
    artifact = mirror_artifact()
    greedy = dataclasses.replace(artifact.code, shared_scratch=H * W * as_index(2**62))
    with pytest.raises(tw.Error, match="not enough memory for .* bytes of scratch"):
        Kernel(dataclasses.replace(artifact, code=greedy))(data(2, 2))


def test_eight_threads_on_one_kernel(target):
    kernel = mirror(target)

    def work(seed):
        for n in range(200 if target == "cpu" else 20):
            x = data(20 + n % 40, 64 + seed) + seed
            assert (kernel(x) == mirrored(x)).all()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_kernels_with_different_thread_counts_share_the_pool(monkeypatch):
    kernels = []
    for threads in (1, 2, 7, 3):
        monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", str(threads))
        kernels.append(mirror())
        kernels[-1](data(1, 1))
    for n in range(600):
        x = data(n % 97, 200)
        assert (kernels[n % 4](x) == mirrored(x)).all()


def test_more_iterations_than_a_share_can_count(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    x = np.ones((2**24 + 3, 1), np.float32)
    assert (mirror()(x, out=np.zeros_like(x)) == 3).all()


def test_a_bad_thread_count_is_explained(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "many")
    with pytest.raises(tw.Error, match="TILEWRIGHT_NUM_THREADS must be a positive whole number"):
        mirror()(data(2, 2))


def exit_code_in_child(work):
    child = os.fork()
    if not child:
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@linux_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_gets_its_own_workers(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    kernel, x = mirror(), data(50, 50)
    kernel(x)
    assert exit_code_in_child(lambda: (kernel(x) == mirrored(x)).all() and len(os.listdir("/proc/self/task")) == 3) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_opencl_in_a_forked_child_is_refused_instead_of_hanging(opencl):
    kernel = mirror(opencl)
    kernel(data(2, 2))
    assert exit_code_in_child(lambda: pytest.raises(tw.Error, kernel, data(2, 2)).match("spawn")) == 0


@linux_only
def test_calls_leak_nothing():
    kernel, x, out, unlucky = mirror(), data(1, 8), data(1, 8), np.full((1, 8), 13, np.float32)

    def work(count):
        for n in range(count):
            kernel(x, out=out)
            kernel(x)
            if n % 100 == 0:
                kernel(data(1, 1 + n // 100))
                pytest.raises(tw.Error, kernel, unlucky, out=out)

    work(30_000)
    before, references = resident_bytes(), (sys.getrefcount(x), sys.getrefcount(out))
    work(100_000)
    assert resident_bytes() - before < 2**20
    assert (sys.getrefcount(x), sys.getrefcount(out)) == references


def test_kernels_can_be_pickled_and_copied(target):
    x = data(6, 5)
    for twin in pickle.loads(pickle.dumps(mirror(target))), copy.deepcopy(mirror(target)):
        assert_array_equal(twin(x), mirrored(x))
