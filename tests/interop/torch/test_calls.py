"""Ops on CUDA tensors. All of it needs a card."""

import pytest

import tilewright as tw
from tests.interop.torch.test_bridge import assert_same_values_and_gradients
from tilewright import ops


@pytest.fixture
def deconv(torch, card):
    """Ours, the stock op, and tensors for them."""

    def theirs(*tensors):
        return torch.nn.functional.conv_transpose2d(*tensors, stride=2, padding=1).tanh()

    tensors = [torch.randn(shape, device=card, requires_grad=True) for shape in [(2, 3, 4, 5), (3, 4, 3, 3), (4,)]]
    return tw.to_torch(ops.deconv2d, stride=2, padding=1, activation="tanh"), theirs, tensors


def test_forward_and_backward_in_every_layout(torch, deconv):
    ours, theirs, (x, w, bias) = deconv
    shifted = torch.cat([bias, bias])[1:5]
    for image in x, x.to(memory_format=torch.channels_last), torch.cat([x, x], 3)[..., ::2]:
        assert_same_values_and_gradients(torch, ours, theirs, [image, w, shifted.detach()])
    assert_same_values_and_gradients(torch, ours, theirs, [each.cpu() for each in (x, w, bias)])
    torch.testing.assert_close(tw.to_torch(ops.add)(x, torch.tensor(2.0)), x + 2)


def test_repeated_calls_are_still_seen_by_autograd_and_transforms(torch, card):
    from torch.fx.experimental.proxy_tensor import make_fx

    ours, (a, b), dual = tw.to_torch(ops.multiply), torch.randn(2, 5, device=card), torch.autograd.forward_ad
    a, b = a.clone(), b.clone()
    for _ in range(2):
        torch.testing.assert_close(ours(a, b), a * b)
    with dual.dual_level():
        torch.testing.assert_close(dual.unpack_dual(ours(a, dual.make_dual(b, b))).tangent, a * b)
    torch.testing.assert_close(torch.func.grad(lambda b: (ours(a, b) + ours(a, a)).sum())(b), a)
    torch.testing.assert_close(torch.vmap(ours, (None, 0))(a, torch.stack([a, b])), torch.stack([a * a, a * b]))
    torch.testing.assert_close(make_fx(lambda a, b: ours(a, b))(a, b)(b, b), b * b)
    assert ours(a, b.requires_grad_()).requires_grad


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_under_torch_compile(torch, deconv, mode):
    ours, theirs, tensors = deconv
    compiled = torch.compile(lambda *tensors: ours(*tensors), mode=mode, fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_values_and_gradients(torch, compiled, theirs, tensors)


def test_forward_and_backward_in_a_cuda_graph(torch, deconv):
    ours, theirs, tensors = deconv
    graphed = torch.cuda.make_graphed_callables(lambda *tensors: ours(*tensors), tuple(tensors))
    for _ in range(2):
        assert_same_values_and_gradients(
            torch, graphed, theirs, [torch.randn_like(x).requires_grad_() for x in tensors]
        )


def test_a_compiled_kernel(torch, card):
    x, w = torch.randn(4, 3, device=card), torch.randn(3, 5, device=card)
    product = tw.to_torch(tw.compile(ops.matmul, tw.spec(("n", 3)), tw.const(w), target=card))
    torch.testing.assert_close(product(x), x @ w)
    torch.testing.assert_close(product(x.cpu()), (x @ w).cpu())
    with pytest.raises(tw.Error, match="compiled for cpu"):
        tw.to_torch(tw.compile(ops.relu, x))(x)
