"""The networks of the model benchmark, in PyTorch, and their export to ONNX."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

Inputs = tuple[torch.Tensor, ...]


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Each level halves the image and doubles the channels; transposed convolutions lead back up."""

    def __init__(self, width: int = 32, levels: int = 4, classes: int = 2) -> None:
        super().__init__()
        widths = [width << level for level in range(levels + 1)]
        self.down = nn.ModuleList(map(_two_convolutions, [3, *widths[:-1]], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths[-2::-1])
        self.merge = nn.ModuleList(_two_convolutions(2 * each, each) for each in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips = []
        for level, down in enumerate(self.down):
            x = down(nn.functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], dim=1))
        return self.head(x)


def generator(width: int = 64, noise: int = 100) -> nn.Module:
    """DCGAN's, from noise to a 64x64 colour image."""
    widths = [noise, 8 * width, 4 * width, 2 * width, width]
    layers: list[nn.Module] = []
    for level, (inputs, outputs) in enumerate(zip(widths, widths[1:], strict=False)):
        stride, padding = (2, 1) if level else (1, 0)
        layers += [
            nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False), nn.Tanh())


def settled(network: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    """With batch statistics measured on noise, so that every layer of an untrained network has values of size 1."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, 0, 0.2)
    with torch.no_grad():
        network.train()(torch.randn(4, *shape[1:]))
    return network


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x: torch.Tensor) -> Any:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18(width: int = 64) -> nn.Module:
    """Its layers are named as in timm's checkpoints."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False))
    layers.update(bn1=nn.BatchNorm2d(width), relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for level in range(4):
        inputs, outputs = width << max(level - 1, 0), width << level
        layers[f"layer{level + 1}"] = nn.Sequential(_Residual(inputs, outputs), _Residual(outputs, outputs))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(8 * width, 1000))
    return nn.Sequential(layers)


def pretrained_resnet18() -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = resnet18()
    network.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return network


class _First(nn.Module):
    """A model of `transformers` that takes tensors in order, and gives its first result."""

    def __init__(self, model: nn.Module, *names: str, **settings: Any) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.settings)[0]


def _resnet50() -> nn.Module:
    from transformers import ResNetForImageClassification

    return _First(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), "pixel_values")


def _mobilenet_v2() -> nn.Module:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    return settled(_First(model, "pixel_values"), (1, 3, 64, 64))


def _distilgpt2() -> nn.Module:
    from transformers import GPT2LMHeadModel

    return _First(GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"), "input_ids", use_cache=False)


def _whisper_decoder() -> nn.Module:
    from transformers import WhisperModel

    decoder = WhisperModel.from_pretrained("openai/whisper-tiny").decoder
    return _First(decoder, "input_ids", "encoder_hidden_states", use_cache=False)


def _image(side: int) -> Inputs:
    return (torch.randn(1, 3, side, side),)


def _tokens(count: int) -> Inputs:
    return (torch.randint(1000, 20000, (1, count)),)


_NETWORKS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Inputs]]] = {
    "resnet18": (pretrained_resnet18, lambda: _image(224)),
    "resnet50": (_resnet50, lambda: _image(224)),
    "mobilenet_v2": (_mobilenet_v2, lambda: _image(224)),
    "unet": (lambda: settled(UNet(), (1, 3, 64, 64)), lambda: _image(256)),
    "dcgan": (lambda: settled(generator(), (1, 100, 1, 1)), lambda: (torch.randn(1, 100, 1, 1),)),
    "distilgpt2": (_distilgpt2, lambda: _tokens(64)),
    "whisper_decoder": (_whisper_decoder, lambda: (*_tokens(32), torch.randn(1, 1500, 384))),
}
NAMES = tuple(_NETWORKS)


def named(name: str) -> tuple[nn.Module, Inputs]:
    torch.manual_seed(0)
    build, inputs = _NETWORKS[name]
    return build().eval(), inputs()


def export(network: nn.Module, inputs: Inputs, path: Path, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracing exporter is deprecated, but ten times as quick
        torch.onnx.export(network.eval(), inputs, path, **{"dynamo": False, "opset_version": 17, **options})
