"""Windows along one and three axes, which share their definitions with those along two."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.peer import agrees, functional, noise, pytorch, ways
from tests.running import Runner, assert_close, assert_same
from tilewright import ops

PLANES = {1: (11,), 3: (5, 6, 7)}
KERNELS = {1: (3,), 3: (2, 3, 2)}
STEPS = {
    1: {"stride": 2, "padding": 1, "dilation": 2},
    3: {"stride": (2, 1, 3), "padding": (0, 1, 1), "dilation": (2, 1, 2)},
}
ranks = pytest.mark.parametrize("rank", [1, 3])


@ways
@ranks
def test_convolution(run, rank):
    x, w, settings = noise(2, 4, *PLANES[rank]), noise(6, 2, *KERNELS[rank]), {**STEPS[rank], "groups": 2}
    peer = getattr(functional(), f"conv{rank}d")
    agrees(run, getattr(ops, f"conv{rank}d"), lambda *t: peer(*t, **settings), x, w, noise(6), **settings)


@ways
@ranks
def test_transposed_convolution(run, rank):
    x, w = noise(2, 4, *PLANES[rank]), noise(4, 3, *KERNELS[rank])
    settings = {**STEPS[rank], "groups": 2, "output_padding": (1, 0, 2)[:rank]}
    peer = getattr(functional(), f"conv_transpose{rank}d")
    agrees(run, getattr(ops, f"deconv{rank}d"), lambda *t: peer(*t, **settings), x, w, noise(6), **settings)


@ways
@ranks
def test_pools(run, rank):
    x, kernel, settings = noise(2, 3, *PLANES[rank]), KERNELS[rank], {**STEPS[rank], "ceil_mode": True}
    op, peer = (getattr(home, f"max_pool{rank}d") for home in (ops, functional()))
    agrees(run, op, lambda t: peer(t, kernel, **settings), x, kernel=kernel, **settings)
    want = peer(pytorch().tensor(x), kernel, return_indices=True, **settings)[1]
    assert_same(run(op, x, kernel=kernel, return_indices=True, **settings)[1], want.numpy().astype("int32"))
    del settings["dilation"]
    op, peer = (getattr(home, f"avg_pool{rank}d") for home in (ops, functional()))
    for counted in True, False:
        settings["count_include_pad"] = counted
        agrees(run, op, lambda t: peer(t, kernel, **settings), x, kernel=kernel, **settings)


@pytest.mark.parametrize(
    ("rank", "layout", "weight_layout"), [(1, "NWC", "WIO"), (1, "NLC", "LIO"), (3, "NDHWC", "DHWIO")]
)
def test_channels_last_with_symbolic_sizes(rank, layout, weight_layout):
    x, w, op = noise(2, 4, *PLANES[rank]), noise(5, 4, *KERNELS[rank]), getattr(ops, f"conv{rank}d")
    moved = tw.const(np.moveaxis(w, (0, 1), (-1, -2)))
    settings = {"stride": 2, "padding": "same", "activation": "relu"}
    sizes = tw.spec(("N", *"DHW"[:rank], 4))
    kernel = Runner("reference").compiled(op, sizes, moved, layout=layout, weight_layout=weight_layout, **settings)
    assert_close(kernel(np.moveaxis(x, 1, -1)), np.moveaxis(op.reference(x, w, **settings), 1, -1))


def test_one_axis_is_a_row_of_two(run_cpu_first):
    x, w = noise(1, 2, 9), noise(2, 3, 4)
    want = ops.deconv2d.reference(x[:, :, None], w[:, :, None], stride=(1, 3), padding=(0, 1, 0, 2))
    assert_close(run_cpu_first(ops.deconv1d, x, w, stride=3, padding=(1, 2)), want[:, :, 0])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"kernel": (2, 2)}, r"\(depth, height, width\)"),
        ({"kernel": 2, "padding": (1, 1)}, "front, top, left"),
        ({"kernel": 2, "layout": "NCHW"}, "NCDHW"),
        ({"kernel": 6}, "does not fit the depth"),
    ],
)
def test_refusals_name_the_axes(attributes, message):
    with pytest.raises(tw.Error, match=message):
        tw.infer(ops.max_pool3d, tw.spec((1, 1, 5, 6, 7)), **attributes)
