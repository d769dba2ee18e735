"""Random kernels whose reads or targets are chosen by a tensor."""

from __future__ import annotations

import random
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from benchmarks.defaults.drawn import Drawn
from benchmarks.workloads import Array

Made = tuple[Any, list[Array]]  # a function, and its inputs


class Sizes(NamedTuple):
    rows: int  # of the table
    width: int
    count: int  # of rows that are looked up, in all
    group: int  # of those, that go into one result
    data: np.random.Generator

    def values(self, *shape: int) -> Array:
        return self.data.standard_normal(shape, np.float32)

    def indices(self, *shape: int, below: int = 0) -> Array:
        return self.data.integers(0, below or self.rows, shape, np.int32)

    def starts(self) -> Array:
        """Of groups of uneven length, and the end of the last."""
        cuts = np.sort(self.indices(self.count // self.group, below=self.count))
        return np.concatenate([[0], cuts, [self.count]]).astype(np.int32)


def take_rows(of: Sizes) -> Made:
    def take(table: Any, index: Any) -> Any:
        return tw.compute((of.count, of.width), lambda i, c: table[index[i], c] * 2)

    return take, [of.values(of.rows, of.width), of.indices(of.count)]


def take_columns(of: Sizes) -> Made:
    def take(table: Any, index: Any) -> Any:
        return tw.compute((of.width, of.count), lambda c, i: table[c, index[i]])

    return take, [of.values(of.width, of.rows), of.indices(of.count)]


def take_along_rows(of: Sizes) -> Made:
    def take(table: Any, index: Any) -> Any:
        return tw.compute(index.shape, lambda i, c: table[i, index[i, c]])

    return take, [of.values(of.count, of.width), of.indices(of.count, of.width, below=of.width)]


def weighted_bags(of: Sizes) -> Made:
    shape = of.count // of.group, of.group

    def bags(table: Any, index: Any, weight: Any) -> Any:
        def total(b: Any, c: Any) -> Any:
            return tw.sum(lambda r: weight[b, r] * table[index[b, r], c], of.group)

        return tw.compute((shape[0], of.width), total)

    return bags, [of.values(of.rows, of.width), of.indices(*shape), of.values(*shape)]


def segment_maxima(of: Sizes) -> Made:
    def maxima(rows: Any, start: Any) -> Any:
        def largest(s: Any, c: Any) -> Any:
            return tw.max(lambda r: rows[start[s] + r, c], start[s + 1] - start[s])

        return tw.compute((start.shape[0] - 1, of.width), largest)

    return maxima, [of.values(of.count, of.width), of.starts()]


def sparse_times_vector(of: Sizes) -> Made:
    def product(entries: Any, column: Any, start: Any, x: Any) -> Any:
        def row(i: Any) -> Any:
            return tw.sum(lambda r: entries[start[i] + r] * x[column[start[i] + r]], start[i + 1] - start[i])

        return tw.compute(start.shape[0] - 1, row)

    return product, [of.values(of.count), of.indices(of.count), of.starts(), of.values(of.rows)]


def sparse_times_matrix(of: Sizes) -> Made:
    def product(entries: Any, column: Any, start: Any, x: Any) -> Any:
        def cell(i: Any, c: Any) -> Any:
            return tw.sum(lambda r: entries[start[i] + r] * x[column[start[i] + r], c], start[i + 1] - start[i])

        return tw.compute((start.shape[0] - 1, of.width), cell)

    return product, [of.values(of.count), of.indices(of.count), of.starts(), of.values(of.rows, of.width)]


def edge_scores(of: Sizes) -> Made:
    def scores(table: Any, source: Any, sink: Any) -> Any:
        return tw.compute(of.count, lambda e: tw.sum(lambda c: table[source[e], c] * table[sink[e], c], of.width))

    return scores, [of.values(of.rows, of.width), of.indices(of.count), of.indices(of.count)]


def scatter_rows(of: Sizes) -> Made:
    combine = ("add", "max", "set")[of.data.integers(3)]

    def scatter(rows: Any, index: Any) -> Any:
        shape = of.rows, of.width
        return tw.scatter(shape, rows.shape, lambda e, c: (index[e], c), lambda e, c: rows[e, c], combine=combine)

    return scatter, [of.values(of.count, of.width), of.indices(of.count)]


def histograms(of: Sizes) -> Made:
    def count(x: Any) -> Any:
        def place(c: Any, i: Any) -> Any:
            return c, tw.clip((x[c, i] * 32 + 128).astype("int32"), 0, 255)

        return tw.scatter((of.width, 256), x.shape, place, lambda c, i: 1, dtype="int32")

    return count, [of.values(of.width, of.count)]


def nearest_codes(of: Sizes) -> Made:
    def quantise(x: Any, codes: Any) -> Any:
        def distance(i: Any, k: Any) -> Any:
            return tw.sum(lambda c: (x[i, c] - codes[k, c]) ** 2, of.width)

        nearest = tw.compute(x.shape[0], lambda i: tw.argmin(lambda k: distance(i, k), codes.shape[0]))
        return tw.compute(x.shape, lambda i, c: codes[nearest[i], c])

    return quantise, [of.values(of.count // 16, of.width), of.values(4 * of.group, of.width)]


def interpolate(of: Sizes) -> Made:
    def between(table: Any, position: Any) -> Any:
        def cell(i: Any, c: Any) -> Any:
            below = tw.clip(position[i].astype("int32"), 0, of.rows - 2)
            return table[below, c] + (position[i] - below) * (table[below + 1, c] - table[below, c])

        return tw.compute((of.count, of.width), cell)

    return between, [of.values(of.rows, of.width), of.data.random(of.count, np.float32) * of.rows]


KINDS = (
    take_rows, take_columns, take_along_rows, weighted_bags, segment_maxima, sparse_times_vector, sparse_times_matrix,
    edge_scores, scatter_rows, histograms, nearest_codes, interpolate,
)  # fmt: skip


def random_indexed(number: int, draw: random.Random) -> Drawn:
    """The kinds take turns, by `number`."""
    kind, width = KINDS[number % len(KINDS)], draw.choice((3, 8, 20, 32, 64, 100, 256))
    rows, count = draw.randint(20_000, 4_000_000) // width, draw.randint(1_000_000, 4_000_000) // width
    sizes = Sizes(rows, width, count, draw.choice((4, 10, 32, 50)), np.random.default_rng(draw.getrandbits(32)))
    function, inputs = kind(sizes)
    return Drawn(f"{kind.__name__}: {count} of {rows}x{width}, by {sizes.group}", tw.op(function), inputs)
