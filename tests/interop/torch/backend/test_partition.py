"""Whatever is divided between kernels and PyTorch behaves as it does in eager mode."""

import pytest

import tilewright as tw


def test_nodes_without_a_rule_stay_with_pytorch_and_are_listed(torch, backend, device):
    def mixed(x):
        y = (x * 2).t()
        return y.sort(0).values.exp() + y, torch.fft.fft(x).real * 2

    left = {"sort", "_fft_r2c", "view_as_real"}
    backend.check(mixed, torch.randn(3, 4, device=device), left=left)
    assert "2 kernel(s)" in backend.explained and "aten.sort.default: no rule covers it" in backend.explained


def test_results_share_memory_as_in_eager_mode(torch, backend, device):
    def views(x, y):
        made = (x + 1).t()
        x[0].mul_(2)
        y += x.sum(0)
        return made, made[1:], x.view(-1)[2:], x.clone(), made.as_strided((2, 2), (1, 2), 1) * 3, made.expand(2, 4, 3)

    outcomes, start = [], torch.randn(3, 4, device=device)
    for function in backend.compile(views), views:
        x = start.clone()
        results = function(x, torch.ones_like(x[1]))
        for number, result in enumerate(results[:4]):
            result += 10**number
        outcomes.append((x, results, [result.storage_offset() for result in results]))
    backend.assert_same(*outcomes)


@pytest.mark.slow
def test_arguments_that_overlap(torch, backend, device):
    def update(a, b):
        a.add_(1)
        return a * b

    outcomes = []
    for function in backend.compile(update), update:
        x = torch.arange(5.0, device=device)
        outcomes.append((function(x[1:], x[:-1]), x))
    backend.assert_same(*outcomes)


@pytest.mark.slow
def test_strides(torch, backend, device):
    def function(x):
        return x[:, ::2].sin(), x.permute(2, 0, 1) + 1, x[:, :2].mT * 2, x.mT.contiguous(), torch.ones_like(x.mT)

    x = torch.randn(4, 6, 7, device=device)
    for view in x, x[1:, :, 1::2], x.transpose(0, 1), x[:1].expand(3, -1, -1), x[:0]:
        backend.assert_same(backend.compile(function)(view), function(view))


@pytest.mark.slow
def test_random_numbers_come_in_the_same_order(torch, backend):
    def noisy(x):
        return torch.nn.functional.dropout(x.exp()) + torch.rand_like(x) * torch.randn(4)

    outcomes, x = [], torch.randn(3, 4)
    for function in backend.compile(noisy), noisy:
        torch.manual_seed(1)
        outcomes.append(function(x))
    backend.assert_same(*outcomes)


@pytest.mark.slow
def test_sizes_as_values_and_sizes_that_depend_on_data(torch, backend, device):
    def function(x, offset):
        y = x[1:] / x.shape[0] + x[::2].sum(0) * offset
        return y.reshape(-1)[x.shape[0] // 2 :], x[: x.shape[0] // 2] + x[:1], y.numel(), y[y > 0].sum() + 1

    compiled = backend.compile(function, dynamic=True)
    for rows, offset in (3, 5), (7, -2), (8, 0), (2, 3):
        x = torch.randn(rows, 4, device=device)
        backend.assert_same(compiled(x, offset), function(x, offset))


@pytest.mark.slow
def test_errors_are_not_lost(torch, backend):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        backend.compile(lambda i: (i + 1) // i)(torch.arange(3))
    with pytest.raises(tw.Error, match="lies outside"):
        backend.compile(torch.nn.Embedding(3, 2))(torch.tensor([3]))


@pytest.mark.slow
def test_our_own_ops_and_autocast(torch, backend, device):
    softmax, linear = tw.to_torch(tw.ops.softmax), torch.nn.Linear(4, 4, device=device)

    def function(x):
        with torch.autocast(device, torch.float16):
            return softmax(linear(x * 2).relu()) + 1

    x = torch.randn(3, 4, device=device, requires_grad=True)
    outcomes = [f(x) for f in (backend.compile(function), function)]
    backend.assert_same(*[(y, torch.autograd.grad(y[:, 0].sum(), x)) for y in outcomes], 4e-3)
