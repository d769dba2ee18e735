import pytest

import tilewright as tw


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that are compiled, each with its precision."""
    made, compile_ = [], tw.compile

    def spy(*args, **keywords):
        made.append((compile_(*args, **keywords), keywords["precision"]))
        return made[-1][0]

    monkeypatch.setattr(tw, "compile", spy)
    return made


def network(torch, device):
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).to(device).eval()


def test_weights_are_inputs_unless_frozen(torch, backend, device, compiles):
    model, x = network(torch, device), torch.randn(2, 3, device=device)
    compiled = backend.compile(model, precision="tf32")
    with torch.no_grad():
        for _ in range(2):
            model[0].weight.data.normal_()
            backend.assert_same(compiled(x), model(x), 1e-2)
    assert [(len(kernel.inputs), precision) for kernel, precision in compiles] == [(7, "tf32")]


@pytest.mark.slow
def test_frozen_weights_belong_to_their_model_and_thaw_if_they_change(torch, backend, device, compiles):
    models, x = [network(torch, device) for _ in range(6)], torch.randn(2, 3, device=device)

    def check(model):
        with torch.no_grad():
            backend.assert_same(backend.compile(model, freeze=True)(x), model(x))

    for model in models[:2] * 2:
        check(model)
    for _ in range(2):
        models[0][1].running_mean += 1
        check(models[0])
    for model in models:
        check(model)
    assert [len(kernel.inputs) for kernel, _ in compiles] == [1, 1, 2, 2, 2, 2, 7]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"frieze": True}}, "Did you mean 'freeze'"),
        ({"options": {"freeze": "no"}}, "True or False"),
        ({"options": {"precision": "half"}}, "unknown precision"),
        ({"mode": "max-autotune"}, "is for Inductor"),
    ],
)
def test_bad_options(torch, backend, settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend=backend.function, **settings)(torch.ones(2))
