"""What PyTorch's own ops do, and so ours must: autograd in both modes, transforms, tracers, saving and resizing."""

import copy
import io

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops


@tw.op
def wave(x, gain=None):
    y = tw.sin(x) * x
    return y if gain is None else y * gain


def stock_wave(x, gain=1):
    return x.sin() * x * gain


@pytest.fixture
def relu_kernel():
    return tw.compile(ops.relu, tw.spec((4,)))


def test_tensors_stay_resizable(torch, relu_kernel):
    x, out, weights, example = (torch.ones(4) for _ in range(4))
    leaf = torch.ones(4, requires_grad=True)
    relu = tw.to_torch(ops.relu)
    relu_kernel(x, out=out), ops.relu(x), ops.relu.reference(x), tw.const(weights), tw.compile(ops.relu, example)
    for tensor in x, out, weights, example, relu(x), *torch.autograd.grad(relu(leaf), leaf, x):
        assert tensor.resize_(100).shape == (100,)


def test_autograd_sees_a_write(torch, relu_kernel):
    for write in relu_kernel, ops.relu:
        w, saved = torch.ones(8, requires_grad=True), torch.ones(8)
        loss = (w * saved).sum()
        write(np.full(4, 5, np.float32), out=saved[4:])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_write_that_autograd_would_have_to_follow_is_refused(torch, relu_kernel):
    x, parameter = torch.full((4,), 5.0), torch.ones(4, requires_grad=True)
    with pytest.raises(tw.Error, match="requires grad"):
        relu_kernel(x, out=parameter)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tw.Error, match="has a tangent"):
        relu_kernel(x, out=torch.autograd.forward_ad.make_dual(torch.ones(4), torch.ones(4)))
    with torch.no_grad():
        relu_kernel(x, out=parameter)
    with torch.inference_mode():
        assert relu_kernel(x, out=torch.ones(4)).tolist() == parameter.tolist() == [5] * 4


def test_forward_mode(torch):
    ours, x, gain, dx = tw.to_torch(wave), *torch.randn(3, 5)
    torch.testing.assert_close(*[torch.func.jvp(f, (x, gain), (dx, dx)) for f in (ours, stock_wave)])
    dual = torch.autograd.forward_ad
    with dual.dual_level():
        tangents = [dual.unpack_dual(f(x, dual.make_dual(gain, dx))).tangent for f in (ours, stock_wave)]
        torch.testing.assert_close(*tangents)


def test_any_tensor_tells_whether_forward_mode_is_on(torch):
    """Repeated calls on a card rely on it."""
    x, dual = torch.ones(1), torch.autograd.forward_ad
    with dual.dual_level():
        assert dual.unpack_dual(x).primal is not x


def test_vmap(torch):
    ours, x, gain = tw.to_torch(wave), torch.randn(2, 5, 3), torch.randn(5)
    torch.testing.assert_close(*[torch.vmap(torch.vmap(f, (1, None)), (0, None))(x, gain) for f in (ours, stock_wave)])
    assert torch.vmap(ours)(torch.ones(0, 5)).shape == (0, 5)


@pytest.mark.slow
def test_transforms_compose(torch):
    func, ours, x = torch.func, tw.to_torch(wave), torch.randn(3, dtype=torch.float64)
    for transform in func.jacrev, func.jacfwd, func.hessian, lambda f: func.vmap(func.grad(f)):
        torch.testing.assert_close(transform(ours)(x), transform(stock_wave)(x))
    weight = x.clone().requires_grad_()
    torch.testing.assert_close(*[func.vmap(lambda x, f=f: f(weight) * x)(x) for f in (ours, stock_wave)])
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(func.vmap(ours), backend="aot_eager")(x), stock_wave(x))
    pool = tw.to_torch(ops.max_pool2d, kernel=2, return_indices=True)
    image = torch.randn(1, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(pool, image, check_forward_ad=True, check_batched_grad=True, fast_mode=True)


@pytest.mark.slow
def test_tracers_record_an_op_that_can_be_trained(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    ours, x = tw.to_torch(wave), torch.randn(5, requires_grad=True)

    class Model(torch.nn.Module):
        def forward(self, x):
            return ours(x)

    plain, want = torch.zeros(5), torch.autograd.grad(stock_wave(x).sum(), x)
    exported = [torch.export.export(Model(), (plain,), strict=strict).module() for strict in (False, True)]
    for traced in *exported, make_fx(Model())(plain), torch.jit.trace(Model(), plain):
        torch.testing.assert_close(torch.autograd.grad(traced(x).sum(), x), want)
    torch.testing.assert_close(torch.func.functionalize(ours)(x), stock_wave(x))


@pytest.mark.slow
def test_tangents_are_never_dropped_by_tracers(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    ours, x, dual = tw.to_torch(wave), torch.randn(5), torch.autograd.forward_ad
    compiled = torch.compile(lambda x: torch.func.jvp(ours, (x,), (x,)), backend="aot_eager")
    torch.testing.assert_close(compiled(x), torch.func.jvp(stock_wave, (x,), (x,)))
    traced = make_fx(lambda x: ours(x))(x)
    with dual.dual_level(), pytest.raises(tw.Error, match="no forward-mode derivative inside a traced graph"):
        traced(dual.make_dual(x, x))


def test_saving_and_copying_a_module(torch, relu_kernel):
    module = torch.nn.Module()
    module.first, module.second = tw.to_torch(ops.leaky_relu, alpha=0.5), tw.to_torch(relu_kernel)
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    x = torch.tensor([-2.0, -1, 0, 1])
    for twin in torch.load(file, weights_only=False), copy.deepcopy(module):
        assert (twin.first(x).tolist(), twin.second(x).tolist()) == ([-1, -0.5, 0, 1], [0, 0, 0, 1])


def test_what_the_user_registers_takes_effect(torch):
    relu = tw.to_torch(ops.relu)
    torch.library.register_autocast(relu, "cpu", torch.float16)
    with torch.autocast("cpu"):
        assert relu(torch.ones(4)).dtype == torch.float16
