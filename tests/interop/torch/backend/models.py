"""Small networks, each with the shapes of an input and of another one."""

import torch
from torch import nn
from torch.nn import functional


class ResidualCnn(nn.Module):
    shapes = (2, 3, 12, 14), (3, 3, 16, 22)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), nn.BatchNorm2d(4), nn.ReLU6())
        self.head = nn.Linear(4, 5)
        for norm in self.stem[1], self.block[1]:
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x), 3, 2, 1)
        y = self.block(x)
        y += x
        return self.head(functional.adaptive_avg_pool2d(y, 1).flatten(1))


class TransformerBlock(nn.Module):
    shapes = (2, 5, 8), (3, 7, 8)

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(8), nn.RMSNorm(8)
        self.qkv, self.mlp = nn.Linear(8, 24), nn.Sequential(nn.Linear(8, 16), nn.GELU("tanh"), nn.Linear(16, 8))

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in self.qkv(self.first(x)).chunk(3, -1))
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(self.second(x))


class UNet(nn.Module):
    shapes = (2, 3, 8, 12), (4, 3, 16, 10)

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.up, self.last = nn.ConvTranspose2d(4, 2, 4, 2, 1), nn.Conv2d(10, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        low = functional.avg_pool2d(skip, 2)
        parts = skip, functional.leaky_relu(self.up(low)), functional.interpolate(low, scale_factor=2)
        return self.last(torch.cat(parts, 1)).sigmoid()
