"""Machine-learning kernels in their natural form, beside PyTorch, NumPy or ONNX Runtime."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

import tilewright as tw
from benchmarks.tasks.peers import in_onnx_runtime, in_torch, integers, normal
from benchmarks.tasks.task import Task


@tw.op
def attention(q, k, v, *, causal=False):
    (heads, queries, depth), (key_heads, keys, _) = q.shape, k.shape
    group = heads // key_heads

    def seen(i):
        return (lambda j: j <= i) if causal else None

    score = tw.compute(
        (heads, queries, keys),
        lambda a, i, j: tw.sum(lambda c: q[a, i, c] * k[a // group, j, c], depth) * depth**-0.5,
        name="score",
    )
    top = tw.compute((heads, queries), lambda a, i: tw.max(lambda j: score[a, i, j], keys, where=seen(i)), name="top")
    p = tw.compute((heads, queries, keys), lambda a, i, j: tw.exp(score[a, i, j] - top[a, i]), name="p")
    z = tw.compute((heads, queries), lambda a, i: tw.sum(lambda j: p[a, i, j], keys, where=seen(i)), name="z")
    return tw.compute(
        (heads, queries, depth),
        lambda a, i, c: tw.sum(lambda j: p[a, i, j] * v[a // group, j, c], keys, where=seen(i)) / z[a, i],
    )


def _attention(threads: int, heads: int, length: int, causal: bool) -> Task:
    def peer(q, k, v):
        return functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)

    tensors = [normal(heads, length, 64, seed=seed) for seed in range(3)]
    return Task(
        attention, tensors, {"PyTorch": in_torch(threads, peer, *tensors)}, {"causal": causal}, letters=[".L."] * 3
    )


def attn_512(threads: int) -> Task:
    return _attention(threads, 8, 512, causal=False)


def attn_4096(threads: int) -> Task:
    return _attention(threads, 4, 4096, causal=False)


def attn_4096_causal(threads: int) -> Task:
    return _attention(threads, 4, 4096, causal=True)


def _product(threads: int, left: tuple[int, ...], right: tuple[int, ...]) -> Task:
    a, b = normal(*left), normal(*right, seed=1)
    peers = {"PyTorch": in_torch(threads, torch.matmul, a, b), "NumPy": lambda: a @ b}
    return Task(tw.ops.matmul, [a, b], peers, letters=["M.", "." * b.ndim])


def matmul_1024(threads: int) -> Task:
    return _product(threads, (1024, 1024), (1024, 1024))


def matvec(threads: int) -> Task:
    return _product(threads, (4096, 4096), (4096,))


def conv_dx(threads: int) -> Task:
    @tw.op
    def conv(x, w):
        return tw.ops.conv2d(x, w, padding=1)

    def peer(x, w, dy):
        window = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(dy, x, w, None, *window, [True, False, False])[0]

    tensors = [normal(8, 64, 56, 56), normal(64, 64, 3, 3), normal(8, 64, 56, 56, seed=1)]
    peers = {"PyTorch": in_torch(threads, peer, *tensors)}
    return Task(tw.grad(conv, wrt="x"), tensors, peers, letters=["N.HW", "....", "N.HW"])


def conv3d(threads: int) -> Task:
    @tw.op
    def conv(x, w):
        channels, *space = x.shape
        return tw.compute(
            (w.shape[0], *space),
            lambda o, z, y, u: tw.sum(
                lambda c, a, b, e: x.get((c, z + a - 1, y + b - 1, u + e - 1)) * w[o, c, a, b, e], (channels, 3, 3, 3)
            ),
        )

    x, w = normal(32, 16, 56, 56), normal(32, 32, 3, 3, 3)
    last = [torch.from_numpy(array).contiguous(memory_format=torch.channels_last_3d) for array in (x[None], w)]
    peers = {
        "PyTorch": in_torch(threads, lambda x, w: functional.conv3d(x, w, padding=1), x[None], w),
        "PyTorch, channels last": lambda: functional.conv3d(*last, padding=1),
    }
    return Task(conv, [x, tw.const(w)], peers, letters=[".DHW"])


def _bilinear(read, y, x):
    top, left = tw.floor(y), tw.floor(x)
    down, right, i, j = y - top, x - left, top.astype("int32"), left.astype("int32")
    upper = read(i, j) * (1 - right) + read(i, j + 1) * right
    lower = read(i + 1, j) * (1 - right) + read(i + 1, j + 1) * right
    return upper * (1 - down) + lower * down


def grid_sample(threads: int) -> Task:
    @tw.op
    def sample(x, grid):
        channels, height, width = x.shape

        def cell(k, i, j):
            y, u = (grid[i, j, 1] + 1) * (height - 1) / 2, (grid[i, j, 0] + 1) * (width - 1) / 2
            return _bilinear(lambda a, b: x.get((k, a, b)), y, u)

        return tw.compute((channels, *grid.shape[:2]), cell)

    x, steps = normal(32, 256, 256), np.linspace(-1, 1, 256, dtype=np.float32)
    grid = np.stack(np.meshgrid(steps, steps), -1) + normal(256, 256, 2, scale=0.02)
    peer = in_torch(threads, lambda x, grid: functional.grid_sample(x, grid, align_corners=True), x[None], grid[None])
    return Task(sample, [x, grid], {"PyTorch": peer}, letters=[".HW", "YX."])


def roi_align(threads: int) -> Task:
    @tw.op
    def align(x, rois, *, size=7, n=2):
        def cell(r, k, i, j):
            def at(low, high, position, sample):
                return rois[r, low] + (rois[r, high] - rois[r, low]) / size * (position + (sample + 0.5) / n)

            def term(a, b):
                return _bilinear(lambda u, v: x.get((k, u, v)), at(1, 3, i, a), at(0, 2, j, b))

            return tw.sum(term, (n, n)) / n**2

        return tw.compute((rois.shape[0], x.shape[0], size, size), cell)

    random = np.random.default_rng(0)
    x, corners = normal(256, 64, 64), random.uniform(0, 30, (200, 2))
    rois = np.concatenate([corners, corners + random.uniform(4, 30, (200, 2))], 1).astype(np.float32)
    peer = in_onnx_runtime(
        threads,
        "RoiAlign",
        [x[None], rois, np.zeros(200, np.int64)],
        [],
        output_height=7,
        output_width=7,
        sampling_ratio=2,
        coordinate_transformation_mode="output_half_pixel",
    )
    return Task(align, [x, rois], {"ONNX Runtime": peer}, letters=[".HW", "R."])


def embedding_bag(threads: int) -> Task:
    @tw.op
    def bag(table, index):
        bags, members = index.shape
        return tw.compute((bags, table.shape[1]), lambda b, c: tw.sum(lambda r: table[index[b, r], c], members))

    table, index = normal(200000, 64), integers(0, 200000, (2048, 40), "int64")
    peer = in_torch(threads, lambda table, index: functional.embedding_bag(index, table, mode="sum"), table, index)
    return Task(bag, [table, index], {"PyTorch": peer}, letters=["..", "B."])


def embedding_bag_ragged(threads: int) -> Task:
    @tw.op
    def bag(table, index, offsets):
        def total(b, c):
            return tw.sum(lambda r: table[index[offsets[b] + r], c], over=offsets[b + 1] - offsets[b])

        return tw.compute((offsets.shape[0] - 1, table.shape[1]), total)

    def peer(table, index, offsets):
        return functional.embedding_bag(index, table, offsets, mode="sum", include_last_offset=True)

    offsets = np.concatenate([[0], np.random.default_rng(0).geometric(1 / 20, 2048).cumsum()])
    tensors = [normal(200000, 64), integers(0, 200000, (offsets[-1],), "int64"), offsets]
    return Task(bag, tensors, {"PyTorch": in_torch(threads, peer, *tensors)}, letters=["..", "N", "B"])


def index_add(threads: int) -> Task:
    @tw.op
    def add_rows(rows, at):
        return tw.scatter((20000, 64), rows.shape, lambda e, c: (at[e], c), lambda e, c: rows[e, c])

    tensors = [normal(200000, 64), integers(0, 20000, (200000,), "int64")]
    peer = in_torch(threads, lambda rows, at: torch.zeros(20000, 64).index_add_(0, at, rows), *tensors)
    return Task(add_rows, tensors, {"PyTorch": peer}, letters=["E.", "E"])


def moe_matmul(threads: int) -> Task:
    """Each tile of 64 tokens uses the weights of the expert that a tensor names."""

    @tw.op
    def experts(x, w, expert):
        tiles, tokens, depth = x.shape
        return tw.compute(
            (tiles, tokens, w.shape[2]), lambda t, i, o: tw.sum(lambda k: x[t, i, k] * w[expert[t], k, o], depth)
        )

    def peer(x, w, expert):
        return torch.stack([tile @ w[chosen] for tile, chosen in zip(x, expert.tolist(), strict=True)])

    tensors = [normal(16, 64, 512), normal(8, 512, 512), integers(0, 8, (16,), "int32")]
    return Task(
        experts, tensors, {"PyTorch, in a loop": in_torch(threads, peer, *tensors)}, letters=["T..", "...", "T"]
    )


def cumsum(threads: int) -> Task:
    @tw.op
    def running_sum(x):
        return tw.scan(x.shape, lambda prev, b, i: prev[b] + x[b, i], axis=1)

    x = normal(64, 4096)
    return Task(running_sum, [x], {"PyTorch": in_torch(threads, lambda x: x.cumsum(1), x)}, letters=["BL"])


def selective_scan(threads: int) -> Task:
    @tw.op
    def mamba(u, dt, a, b, c):
        (length, width), states = u.shape, a.shape[1]
        h = tw.scan(
            (length, width, states),
            lambda prev, t, i, k: tw.exp(dt[t, i] * a[i, k]) * prev[i, k] + dt[t, i] * b[t, k] * u[t, i],
            axis=0,
        )
        return tw.compute((length, width), lambda t, i: tw.sum(lambda k: h[t, i, k] * c[t, k], states))

    def peer(u, dt, a, b, c):
        h, outputs = torch.zeros(a.shape), []
        for t in range(len(u)):
            h = torch.exp(dt[t, :, None] * a) * h + (dt[t] * u[t])[:, None] * b[t]
            outputs.append(h @ c[t])
        return torch.stack(outputs)

    steps, decay = abs(normal(1024, 512, scale=0.1, seed=1)), -abs(normal(512, 16))
    tensors = [normal(1024, 512), steps, decay, normal(1024, 16), normal(1024, 16, seed=1)]
    peers = {"PyTorch, in a loop": in_torch(threads, peer, *tensors)}
    return Task(mamba, tensors, peers, letters=["L.", "L.", "..", "L.", "L."])


TASKS = [
    attn_512,
    attn_4096,
    attn_4096_causal,
    matmul_1024,
    matvec,
    conv_dx,
    conv3d,
    grid_sample,
    roi_align,
    embedding_bag,
    embedding_bag_ragged,
    index_add,
    moe_matmul,
    cumsum,
    selective_scan,
]
