"""Each rule, and the operators that PyTorch decomposes into them, against eager mode."""

import pytest

pytestmark = pytest.mark.slow


def awkward(torch, device, dtype):
    special = torch.tensor([0.0, -0.0, 0.5, -1.5, 2.5, 30, -30, 1e-4, torch.inf, -torch.inf, torch.nan, 1])
    return torch.cat([special, torch.randn(12) * 3]).reshape(4, 6).to(device, getattr(torch, dtype))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-5), ("float16", 4e-3), ("bfloat16", 3e-2), ("float64", 1e-12)]
)
def test_floats(torch, backend, device, dtype, tolerance):
    functional = torch.nn.functional
    names = "abs neg sqrt rsqrt exp expm1 log log1p log2 log10 tanh erf erfc sin cos floor ceil round trunc sign"
    names += " tan sinh cosh asin acos atan asinh acosh atanh"
    methods = [*names.split(), "reciprocal", "sigmoid", "relu", "isnan", "isinf", "isfinite", "square", "nan_to_num"]
    activations = [functional.silu, functional.selu, functional.softplus, functional.relu6]

    def everything(x, y):
        finite = x.nan_to_num(0, 9, -9)
        return (
            [getattr(x, name)() for name in methods],
            [function(finite) for function in (*activations, functional.gelu, functional.mish)],
            [] if x.is_cuda else functional.hardswish(finite),  # PyTorch's 1 / 6 is a float32 there
            [x + y, 1 - x, torch.add(x, y, alpha=0.5), torch.sub(x, 2, alpha=3), x * 0.1, x / y, 2 / x, x**3, 2**y],
            [x.maximum(y), x.minimum(y), x.clamp(-1, 2), x.clamp(min=y), x.clamp(2, 1), x.atan2(y), x.abs() ** y],
            [finite // 0.75, finite % -0.75, finite.fmod(0.75), finite.div(-0.75, rounding_mode="trunc")],
            [x == y, x != 0.5, x < 1e-4, x >= y, x.where(x > 0, y), x.masked_fill(y > 0, -torch.inf), x.bool()],
            [finite.long(), finite.abs().to(torch.uint8), x.float(), finite.lerp(y, 0.25), torch.full_like(x, 0.3)],
        )

    x = awkward(torch, device, dtype)
    backend.check(everything, x, torch.randn(6).to(x), tolerance=tolerance)


def test_integers_and_promotion(torch, backend, device):
    def everything(i, small, flags, half):
        scalar = i[0, 0].double()
        return (
            [i + small, small * small, small + 100, i / 4, i * 0.5, i // -3, i % -3, i.div(-3, rounding_mode="trunc")],
            [i & small, ~small, i ^ 5, flags | (i > 0), ~flags, flags + flags, flags * 2, i.logical_and(half)],
            [small.sum(), flags.sum(0), i.prod(1), flags.any(), flags.all(1), i.amax(1), i.float().mean(), i.sqrt()],
            [i.cumsum(1), flags.cumsum(0), small.cumsum(-1), i.float().cumsum(0), i.sum().cumsum(0)],
            [half + scalar, half * i, half < scalar, i == 2.0, i > half, small.to(torch.int8), i.sign(), i**2],
            [torch.arange(2, 11, 3, device=i.device) + i, torch.arange(0, 1, 0.4, device=i.device)],
        )

    i = torch.tensor([[7, -8, 0], [2, -1, 9]], device=device)
    backend.check(everything, i, (i * 30).to(torch.uint8), i < 1, i.half() / 4, tolerance=2e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_moving_elements(torch, backend, device, dynamic):
    functional = torch.nn.functional

    def everything(x, i, nothing):
        changed = x.clone()
        changed[1:, ::2] *= 2
        changed[:, -1] = 7
        moved = [
            *(x.permute(2, 0, 1), x.mT.reshape(-1), x[0].t(), x[None, :, -1], x[:, -9:99:2], x[:, :1].expand_as(x)),
            *(*x.split(3, 2), *x[:2].unbind(0), torch.stack([x, x], 2), torch.cat([x, x.double()], -1), x.flip(0, -1)),
            *(x.repeat(2, 1, 2, 1), x.tril(), x.roll(1, 1), changed, functional.pad(x, (1, -1, 0, 2), value=3)),
            *(functional.pad(x, (2, 1), "reflect"), functional.pad(x, (2, 1), "replicate")),
            *(x[i], x[:, -i], x[i, :, i[0]], x[:, i, -1 - i], x.index_select(1, i[0]), x[0].gather(1, i)),
            *(functional.embedding(i, x[0]), torch.cat([nothing, x], 1)),
        ]
        return [each + 1 for each in moved]

    x, i = torch.randn(3, 4, 5, device=device), torch.tensor([[0, 2], [1, 1]], device=device)
    backend.check(everything, x, i, x.new_empty(0), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions(torch, backend, device, dynamic):
    functional = torch.nn.functional

    def everything(x, w):
        ties = x.round()
        return (
            [x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.sum(1, dtype=torch.float64), x.amin((1, 2)), x.max()],
            [*ties.max(1), *ties.min(-1, keepdim=True), ties.argmax(), ties.argmin(0), x.sum().sum(0)],
            [x.var(1), x.std(correction=0), x.norm(dim=1), x.norm(1), x.logsumexp(1), functional.normalize(x)],
            [x.softmax(1), x.log_softmax(-1), x @ w, x @ x.mT, x[0] @ w[:, 0], torch.einsum("bij,jk->ki", x, w)],
            [torch.addmm(w[0] * torch.nan, x[0], w, beta=0, alpha=2), torch.addmm(w[0], x[0], w, beta=3)],
            [functional.layer_norm(x, x.shape[1:]), functional.instance_norm(x), functional.mse_loss(x, ties)],
            functional.cross_entropy(x[0], x[1].argmax(1)),
        )

    backend.check(everything, torch.randn(3, 4, 5, device=device), torch.randn(5, 2, device=device), dynamic=dynamic)


def test_windows_and_their_gradients(torch, backend, device):
    functional = torch.nn.functional

    def everything(x, w):
        return [
            functional.conv1d(x[..., 0], w[..., 0], stride=2, padding=2, dilation=2, groups=2),
            functional.conv_transpose2d(x, w, stride=(2, 3), padding=1, output_padding=(1, 0), groups=2),
            functional.conv3d(x[:, :2, None], w[:, :, None], w[:, 0, 0, 0], padding=(0, 1, 0)),
            functional.max_pool2d(x, 2, dilation=2, ceil_mode=True),
            functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            functional.adaptive_avg_pool2d(x, (3, 2)),
            functional.pixel_shuffle(x, 2),
            functional.batch_norm(x, w[:, 0, 0, 0].detach(), w[:, 0, 0, 1].detach().abs() + 1),
        ]

    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 4, 6, 8), (4, 2, 3, 2)]]
    outcomes = [function(*tensors) for function in (backend.compile(everything), everything)]
    backend.assert_same(*outcomes)
    gradients = [torch.randn_like(y) for y in outcomes[0]]
    backend.assert_same(*[torch.autograd.grad(ys, tensors, gradients) for ys in outcomes])
    assert not backend.left(), backend.explained


def test_resizing(torch, backend, device):
    def everything(x):
        resize = torch.nn.functional.interpolate
        corners = resize(x, (4, 11), mode="bilinear", align_corners=True)
        return resize(x, (13, 3)), resize(x, scale_factor=1.7, mode="bilinear"), corners, resize(x[0], 9, mode="linear")

    backend.check(everything, torch.randn(1, 2, 5, 7, device=device))
