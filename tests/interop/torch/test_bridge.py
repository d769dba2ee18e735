"""Ops inside PyTorch, and the library's conventions against PyTorch's own."""

import copy
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.support import need
from tilewright import ops
from tilewright.runtime.kernel import Kernel

WINDOW = {"kernel": 3, "stride": 2, "padding": 1}


def leaves(torch, *shapes, dtype="float32"):
    return [torch.randn(shape, dtype=getattr(torch, dtype), requires_grad=True) for shape in shapes]


def assert_same_values_and_gradients(torch, ours, theirs, tensors):
    got, want = ours(*tensors), theirs(*tensors)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    dy, learnt = torch.randn_like(want), [x for x in tensors if x.requires_grad]
    torch.testing.assert_close(*[torch.autograd.grad(y, learnt, dy) for y in (got, want)], rtol=1e-4, atol=1e-4)


def test_pytorch_is_imported_only_on_use():
    script = "import sys, tilewright as tw; tw.to_torch; tw.ops; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("seed", range(12))
def test_the_library_follows_pytorch(torch, seed):
    functional, rng = torch.nn.functional, np.random.default_rng(seed)
    x = torch.randn(2, 4, *rng.integers(6, 12, 2))
    kernel, stride, dilation = (tuple(rng.integers(low, high, 2).tolist()) for low, high in [(2, 4), (1, 4), (1, 3)])
    window, ceil = {"stride": stride, "padding": seed % 2}, seed % 3 > 0
    w, bias, scale = torch.randn(4, 2, *kernel), torch.randn(4), [1.5, 2, 0.6, 2.5][seed % 4]
    pooled = functional.max_pool2d(x, kernel, ceil_mode=ceil, return_indices=True, **window)
    filtering = {"dilation": dilation, "groups": 2, **window}
    average = {"ceil_mode": ceil, "count_include_pad": seed % 4 < 2, **window}
    resize = {"mode": "bilinear", "align_corners": seed % 3 == 0}
    for op, tensors, attributes, want in [
        (ops.deconv2d, (x, w, bias), filtering, functional.conv_transpose2d(x, w, bias, **filtering)),
        (ops.conv2d, (x, w, bias), filtering, functional.conv2d(x, w, bias, **filtering)),
        (ops.max_pool2d, [x], {"kernel": kernel, "ceil_mode": ceil, **window}, pooled[0]),
        (ops.max_unpool2d, pooled, {"kernel": kernel, "output_size": x.shape, **window},
         functional.max_unpool2d(*pooled, kernel, output_size=x.shape, **window)),
        (ops.avg_pool2d, [x], {"kernel": kernel, **average}, functional.avg_pool2d(x, kernel, **average)),
        (ops.upsample2d, [x], {"scale": scale, **resize}, functional.interpolate(x, scale_factor=scale, **resize)),
        (ops.upsample2d, [x], {"size": (16, 4)}, functional.interpolate(x, (16, 4))),
        (ops.pixel_shuffle, [x], {"scale": 2}, functional.pixel_shuffle(x, 2)),
    ]:  # fmt: skip
        got = op.reference(*[each.numpy() for each in tensors], **attributes)
        np.testing.assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-4, strict=True, err_msg=op.__name__)


def test_forward_and_backward_match_the_stock_op(torch):
    ours = copy.deepcopy(tw.to_torch(ops.deconv2d, stride=2, padding=1, activation="relu"))

    def theirs(*tensors):
        return torch.nn.functional.conv_transpose2d(*tensors, stride=2, padding=1).relu()

    x, w, bias = leaves(torch, (2, 3, 4, 5), (3, 4, 3, 3), (4,))
    assert_same_values_and_gradients(torch, ours, theirs, [x, w, bias])
    assert_same_values_and_gradients(torch, ours, theirs, [x.detach(), w])


def test_channels_last_and_transposed_tensors_are_not_copied(torch, monkeypatch):
    passed, call = [], Kernel.__call__

    def spy(kernel, *arrays, out, sizes):
        passed.extend([*arrays, *out])
        return call(kernel, *arrays, out=out, sizes=sizes)

    monkeypatch.setattr(Kernel, "__call__", spy)
    x, w = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(3, 4, 2, 2).transpose(0, 1)
    y = tw.to_torch(ops.conv2d)(x, w)
    torch.testing.assert_close(y, torch.nn.functional.conv2d(x, w))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert [array.ctypes.data for array in passed] == [each.data_ptr() for each in (x, w, y)]
    assert all(array.flags.c_contiguous for array in passed)


@pytest.mark.slow
def test_variadic_ops_views_and_opencl(torch, opencl):
    a, b = leaves(torch, (2, 3), (2, 8))
    joined = tw.to_torch(ops.concat, axis=1, target=opencl)
    assert_same_values_and_gradients(
        torch, joined, lambda *parts: torch.cat(parts, 1), [a, b[:, ::2], torch.ones(1).expand(2, 2)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        (ops.deconv2d, [(2, 3, 4, 5), (3, 2, 3, 3)], {"stride": 2, "activation": "tanh"}),
        (ops.max_pool2d, [(2, 3, 6, 5)], {**WINDOW, "return_indices": True}),
    ],
    ids=["deconv2d", "max_pool2d"],
)
def test_opcheck_and_gradcheck(torch, op, shapes, attributes, channels_last):
    registered, tensors = tw.to_torch(op, **attributes), leaves(torch, *shapes, dtype="float64")
    if channels_last:
        tensors[0] = tensors[0].detach().to(memory_format=torch.channels_last).requires_grad_()
    assert set(torch.library.opcheck(registered, tuple(tensors)).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(registered, tensors, fast_mode=True)
    assert channels_last or torch.autograd.gradgradcheck(registered, tensors, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_makes_one_graph_for_every_size(torch, backend):
    need(backend != "inductor" or shutil.which("c++"), "Inductor needs a C++ compiler")
    functional = torch.nn.functional
    pool, unpool = tw.to_torch(ops.max_pool2d, kernel=2, return_indices=True), tw.to_torch(ops.max_unpool2d, kernel=2)

    def theirs(x):
        return functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2)

    torch.compiler.reset()
    ours = torch.compile(lambda x: unpool(*pool(x)), backend=backend, fullgraph=True, dynamic=True)
    assert_same_values_and_gradients(torch, ours, theirs, leaves(torch, (2, 3, 8, 10)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_values_and_gradients(torch, ours, theirs, leaves(torch, (4, 5, 12, 14)))


def test_refusals(torch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    softmax = tw.to_torch(ops.softmax)
    with FakeTensorMode(), pytest.raises(tw.Error, match="on cuda:0 and on cpu"):
        tw.to_torch(ops.add)(torch.empty(3, device="cuda"), torch.empty(3))
    with pytest.raises(tw.Error, match="complex64"):
        softmax(torch.ones(3, dtype=torch.complex64))
    with pytest.raises(tw.Error, match="no parameter 'strides'"):
        tw.to_torch(ops.deconv2d, strides=2)
    with pytest.raises(tw.Error, match="cannot pass the size H"):
        tw.to_torch(ops.upsample2d, size="H")(torch.ones(1, 1, 2, 2))
    with pytest.raises(tw.Error, match="takes dense tensors"):
        softmax(torch.eye(3).to_sparse())
    with pytest.raises(tw.Error, match="can default only to None, which gain does not"):
        tw.to_torch(tw.op(lambda x, gain=2: x if gain is None else x * gain))


def test_bfloat16(torch, device):
    a, b = (torch.randn(4, 4, device=device).bfloat16().requires_grad_() for _ in range(2))
    outcomes = [product(a, b.T) for product in (tw.to_torch(ops.matmul), torch.matmul)]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y, (a, b), a)) for y in outcomes])
    out = torch.empty_like(a)
    assert torch.equal(ops.relu(a, out=out), a.relu())


def test_a_compiled_kernel_serves_for_inference(torch):
    w = torch.randn(3, 5)
    kernel = tw.compile(ops.matmul, tw.spec(("n", 3)), tw.const(w))
    product, (x,) = tw.to_torch(kernel), leaves(torch, (4, 3))
    torch.testing.assert_close(product(a=x), x @ w)
    assert product(torch.empty(7, 3, device="meta")).shape == (7, 5)
    with pytest.raises(tw.Error, match="has no derivatives"):
        product(x).sum().backward()
    with pytest.raises(tw.Error, match=r"matmul: a has shape \(4, 2\)"):
        product(torch.ones(4, 2))
    with pytest.raises(tw.Error, match="compiled already"):
        tw.to_torch(kernel, precision="tf32")
