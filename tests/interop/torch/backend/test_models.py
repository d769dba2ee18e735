import copy

import pytest

MODELS = ["ResidualCnn", "TransformerBlock", "UNet"]
ATTENTION = "_scaled_dot_product_"
# Scatters to loaded places, and attention together with its backward pass.
LEFT_IN_TRAINING = "_unsafe_index_put", ATTENTION


def model_named(name, device):
    from tests.interop.torch.backend import models

    return getattr(models, name)().to(device)


@pytest.mark.parametrize("name", [MODELS[0], *[pytest.param(name, marks=pytest.mark.slow) for name in MODELS[1:]]])
def test_inference_is_one_kernel(torch, backend, device, name):
    model = model_named(name, device).eval()
    with torch.no_grad():
        backend.check(model, torch.randn(model.shapes[0], device=device))
    assert "1 kernel(s)" in backend.explained


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_one_kernel_serves_every_size(torch, backend, device, name):
    model = model_named(name, device).eval()
    compiled = backend.compile(model, dynamic=True, freeze=True)
    for shape, stance in zip(model.shapes, ["default", "fail_on_recompile"], strict=True):
        x = torch.randn(shape, device=device)
        with torch.no_grad(), torch.compiler.set_stance(stance):
            backend.assert_same(compiled(x), model(x))
    assert not backend.left(), backend.explained


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dynamic"), [*[(name, False) for name in MODELS], *[(name, True) for name in MODELS]])
def test_training(torch, backend, device, name, dynamic):
    ours = model_named(name, device)
    theirs, compiled = copy.deepcopy(ours), backend.compile(ours, dynamic=dynamic)
    for shape in ours.shapes if dynamic else ours.shapes[:1] * 2:
        x, outcomes = torch.randn(shape, device=device), []
        for model, function in (ours, compiled), (theirs, theirs):
            y = function(x)
            gradients = torch.autograd.grad(y.square().mean(), list(model.parameters()))
            outcomes.append((y, gradients, model.state_dict()))
        backend.assert_same(*outcomes)
    assert all(name.startswith(LEFT_IN_TRAINING) for name in backend.left()), backend.explained


@pytest.mark.slow
def test_channels_last_stays_so(torch, backend, device):
    model = model_named("UNet", device).to(memory_format=torch.channels_last)
    with torch.no_grad():
        backend.check(model.down, torch.randn(model.shapes[0], device=device).to(memory_format=torch.channels_last))


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_encoder_layer(torch, backend, device, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first)
    layer.to(device).eval()
    with torch.no_grad():
        backend.check(
            lambda x: (layer(x), [y.contiguous() for y in layer.self_attn(x, x, x)]),
            torch.randn(2, 5, 8, device=device),
        )
