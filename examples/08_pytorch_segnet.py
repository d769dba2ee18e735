"""Train a small SegNet twice from the same weights: with PyTorch's own layers, and with Tilewright's.

Needs the `torch` extra.
"""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional

import tilewright as tw
from tilewright import ops

STOCK = (
    partial(functional.max_pool2d, kernel_size=2, return_indices=True),
    partial(functional.max_unpool2d, kernel_size=2),
    partial(functional.conv_transpose2d, stride=2, padding=1),
)
OURS = (
    tw.to_torch(ops.max_pool2d, kernel=2, return_indices=True),
    tw.to_torch(ops.max_unpool2d, kernel=2),
    tw.to_torch(ops.deconv2d, stride=2, padding=1),
)


class SegNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Conv2d(1, 8, 4, stride=2, padding=1)
        self.mix = nn.Conv2d(8, 8, 3, padding=1)
        self.decode = nn.ConvTranspose2d(8, 2, 4)  # holds the weights for either implementation

    def forward(self, x, layers):
        pool, unpool, deconv = layers
        x, indices = pool(self.encode(x).relu())
        return deconv(unpool(self.mix(x).relu(), indices), self.decode.weight, self.decode.bias)


def noisy_discs(count, size=32):
    """Pictures of a disc each, and which pixels belong to it."""
    row, column = torch.rand(2, count, 1, 1) * size
    inside = (torch.arange(size)[:, None] - row) ** 2 + (torch.arange(size) - column) ** 2 < 150
    return (inside + 0.5 * torch.randn(inside.shape))[:, None], inside.long()


def train(model, layers, pictures, labels, steps=60):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(steps):
        loss = functional.cross_entropy(model(pictures, layers), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


torch.manual_seed(0)
model, data = SegNet(), noisy_discs(16)
stock, ours = (train(copy.deepcopy(model), layers, *data) for layers in (STOCK, OURS))
for step in (0, 10, 20, 40, 59):
    print(f"step {step:2}: stock loss {stock[step]:.5f}, Tilewright {ours[step]:.5f}")
torch.testing.assert_close(ours, stock, rtol=0.01, atol=0)
assert ours[-1] < ours[0] / 2
