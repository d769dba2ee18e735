"""Small networks, and the stages that they normalise to."""

import numpy as np

import tilewright as tw
from tilewright import ops
from tilewright.compiler import graph_of
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target


def noise(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return values / np.float32(np.sqrt(np.prod(shape[1:]))) if seed else values


def stages_of(op, *specs):
    return graph_of(program_of(op, *specs), resolve_target("cpu"), {}).stages


def conv(x, channels, seed=1, **attributes):
    return ops.conv2d(x, noise(channels, x.shape[1], 3, 3, seed=seed), padding=1, **attributes)


@tw.op
def network(x):
    skip = conv(x, 16, activation="relu")
    low = ops.max_pool2d(skip, kernel=2)
    low = ops.relu(conv(low, 16, seed=2) + low)
    return conv(ops.concat(skip, ops.upsample2d(low, scale=2), axis=1), 20, activation="relu")


IMAGE = noise(2, 3, 6, 10)
