"""CUDA kernels on the arrays of PyTorch, CuPy, JAX and Numba. All of it needs a card."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tests.runtime.cuda.test_runner import compile_mirror, compile_shares, numbered
from tilewright import ops

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def test_pytorch(torch):
    kernel, whole = compile_mirror("cuda"), torch.from_numpy(numbered(12, 8)).cuda()
    for x in whole.view(-1, 4)[:12], whole[:, 2:6], whole.view(-1)[1:49].view(12, 4), whole[:0, :4]:
        for _ in range(2):  # the second call is replayed
            torch.testing.assert_close(kernel(x), x.flip(0))
            out = torch.empty_like(x)
            assert kernel(x, out=out) is out and out._version
            torch.testing.assert_close(out, x.flip(0))
            torch.testing.assert_close(kernel(out, out=out), x)
    own = tw.to_device(numbered(3, 4), "cuda")
    assert torch.from_dlpack(own).data_ptr() == torch.as_tensor(own, device="cuda").data_ptr()
    assert_same(torch.from_dlpack(own).cpu().numpy(), numbered(3, 4))


def test_a_tensor_is_updated_in_place(torch):
    @tw.op
    def count(totals, index):
        return tw.scatter(totals.shape, index.shape, lambda n: index[n], lambda n: 1, init=totals)

    totals, index = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.tensor([3, 0, 3], device="cuda")
    kernel = tw.compile(count, totals, index, target="cuda")
    for _ in range(3):
        kernel(totals, index, out=totals)
    assert kernel(totals, index, out=torch.empty_like(totals)).tolist() == [4, 0, 0, 8]


def test_work_follows_the_current_stream(torch):
    kernel, x = compile_mirror("cuda"), torch.zeros(5, 4, dtype=torch.int16, device="cuda")
    kernel(x)

    def on_a_busy_stream(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            own = x.clone()
            torch.cuda._sleep(10**7)
            return kernel(own.fill_(value)).unique().tolist()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(on_a_busy_stream, range(8))) == [[value] for value in range(8)]


def test_a_graph_outlives_its_kernel(torch):
    x, index = torch.ones(70, 3, device="cuda"), torch.zeros(2, dtype=torch.int32, device="cuda")
    kernel, unrelated, graph = compile_shares("cuda"), compile_shares("cuda"), torch.cuda.CUDAGraph()
    unrelated(x, index)
    with torch.cuda.graph(graph):
        shares, picked = kernel(x, index)  # its first call
        del unrelated
        gc.collect()
        with pytest.raises(tw.Error, match="index is on the host"):
            kernel(x, np.int32([0, 0]))
    del kernel
    gc.collect()
    x.uniform_(), index.fill_(2)
    graph.replay()
    torch.testing.assert_close(shares, x / x.sum())
    assert picked.tolist() == [100, 100]


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(numbered(3, 8))
        for view in x[:, ::-2], x.reshape(6, 4):
            y = compile_mirror("cuda")(view)
            assert isinstance(y, cupy.ndarray) and (y == view[::-1]).all()


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    y = ops.relu(jax.numpy.arange(-2.0, 3.0))
    assert isinstance(y, jax.Array) and (y + 1).tolist() == [1, 1, 1, 2, 3]


def test_numba():
    numba = pytest.importorskip("numba.cuda")
    assert_same(compile_mirror("cuda")(numba.to_device(numbered(3, 4))).copy_to_host(), numbered(3, 4)[::-1])
