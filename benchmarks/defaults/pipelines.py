"""Random image pipelines, written as naively as the tasks are."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from benchmarks.defaults.drawn import Drawn

_LAYOUTS = ("yx", "cyx", "yxc")


class Image(NamedTuple):
    """Steps speak of channel, row and column, whichever of them the tensor has and in whatever order."""

    tensor: tw.Tensor
    layout: str

    def size(self, letter: str) -> int:
        return self.tensor.shape[self.layout.index(letter)] if letter in self.layout else 1

    def _position(self, *at: Any) -> tuple[Any, ...]:
        return tuple(at["cyx".index(letter)] for letter in self.layout)

    def at(self, c: Any, y: Any, x: Any) -> Any:
        return self.tensor[self._position(c, y, x)]

    def clamped(self, c: Any, y: Any, x: Any) -> Any:
        return self.at(c, tw.clip(y, 0, self.size("y") - 1), tw.clip(x, 0, self.size("x") - 1))

    def padded(self, c: Any, y: Any, x: Any) -> Any:
        return self.tensor.get(self._position(c, y, x))

    def named(self, at: tuple[Any, ...]) -> list[Any]:
        return [at[self.layout.index(letter)] if letter in self.layout else 0 for letter in "cyx"]

    def compute(self, formula: Callable[..., Any], height: int = 0, width: int = 0) -> Image:
        shape = self._position(self.size("c"), height or self.size("y"), width or self.size("x"))
        return Image(tw.compute(shape, lambda *at: formula(*self.named(at))), self.layout)


def tone(image: Image, draw: random.Random) -> Image:
    curve = draw.choice((tw.tanh, lambda v: tw.sqrt(tw.abs(v)), lambda v: v * v * (3 - 2 * v)))
    return image._replace(tensor=curve(image.tensor))


def blur(image: Image, draw: random.Random) -> Image:
    radius, border = draw.choice((1, 2, 3, 7)), draw.choice((Image.clamped, Image.padded))
    taps, bell = 2 * radius + 1, np.hanning(2 * radius + 3)[1:-1]
    weights = tw.const((bell / bell.sum()).astype("float32"))
    across = image.compute(lambda c, y, x: tw.sum(lambda r: weights[r] * border(image, c, y, x + r - radius), taps))
    return image.compute(lambda c, y, x: tw.sum(lambda r: weights[r] * border(across, c, y + r - radius, x), taps))


def sharpen(image: Image, draw: random.Random) -> Image:
    return image._replace(tensor=1.5 * image.tensor - 0.5 * blur(image, draw).tensor)


def dilate(image: Image, draw: random.Random) -> Image:
    side = draw.choice((3, 5))

    def brightest(c: Any, y: Any, x: Any) -> Any:
        return tw.max(lambda p, q: image.at(c, y + p, x + q), (side, side))

    return image.compute(brightest, image.size("y") - side + 1, image.size("x") - side + 1)


def edges(image: Image, draw: random.Random) -> Image:
    read = draw.choice((image.clamped, image.padded))
    across = image.compute(lambda c, y, x: read(c, y, x + 1) - read(c, y, x - 1)).tensor
    down = image.compute(lambda c, y, x: read(c, y + 1, x) - read(c, y - 1, x)).tensor
    return image._replace(tensor=tw.sqrt(across * across + down * down))


def halve(image: Image, draw: random.Random) -> Image:
    def mean(c: Any, y: Any, x: Any) -> Any:
        return tw.sum(lambda p, q: image.at(c, 2 * y + p, 2 * x + q), (2, 2)) / 4

    return image.compute(mean, image.size("y") // 2, image.size("x") // 2)


def widen(image: Image, draw: random.Random) -> Image:
    def between(c: Any, y: Any, x: Any) -> Any:
        return (image.at(c, y, x // 2) + image.clamped(c, y, (x + 1) // 2)) / 2

    return image.compute(between, width=2 * image.size("x"))


def look_up(image: Image, draw: random.Random) -> Image:
    top = draw.choice((255, 4095))
    table = tw.const(np.linspace(0, 1, top + 1, dtype="float32") ** 0.45)
    return image.compute(lambda *at: table[tw.clip((image.at(*at) * top).astype("int32"), 0, top)])


def turn(image: Image, draw: random.Random) -> Image:
    height = image.size("y")
    return image.compute(lambda c, y, x: image.at(c, height - 1 - x, y), image.size("x"), height)


def level(image: Image, draw: random.Random) -> Image:
    axis = image.layout.index(draw.choice("yx"))
    return image._replace(tensor=image.tensor - image.tensor.mean(axis, keepdims=True) + 0.5)


def smear(image: Image, draw: random.Random) -> Image:
    axis = image.layout.index(draw.choice("yx"))

    def step(prev: Any, *at: Any) -> Any:
        return 0.75 * prev[at[:axis] + at[axis + 1 :]] + 0.25 * image.tensor[at]

    return image._replace(tensor=tw.scan(image.tensor.shape, step, axis=axis))


def mix(image: Image, draw: random.Random) -> Image:
    channels = image.size("c")
    matrix = tw.const(np.eye(channels, dtype="float32") / 2 + np.float32(0.5 / channels))
    return image.compute(lambda c, y, x: tw.sum(lambda k: matrix[c, k] * image.at(k, y, x), channels))


def displace(image: Image, draw: random.Random) -> Image:
    def moved(c: Any, y: Any, x: Any) -> Any:
        shift = (image.at(0, y, x) * 8).astype("int32")
        return image.clamped(c, y + shift, x - shift)

    return image.compute(moved)


_STEPS = (tone, blur, blur, sharpen, dilate, edges, halve, widen, look_up, turn, level, smear, mix, displace)


def random_pipeline(draw: random.Random) -> Drawn:
    layout, dtype = draw.choice(_LAYOUTS), draw.choice(("float32", "uint8", "uint16"))
    sizes = {"c": draw.choice((3, 3, 4)), "y": draw.randint(300, 1100), "x": draw.randint(400, 1950)}
    steps, seed = draw.choices(_STEPS, k=draw.randint(2, 5)), draw.getrandbits(32)
    white = 1 if dtype == "float32" else int(np.iinfo(dtype).max)

    @tw.op
    def pipeline(pixels: tw.Tensor) -> tw.Tensor:
        image, details = Image(pixels.astype("float32") / white, layout), random.Random(seed)
        for step in steps:
            image = step(image, details)
        return (tw.clip(image.tensor, 0, 1) * white).astype(dtype)

    shape = [sizes[letter] for letter in layout]
    pixels = (np.random.default_rng(seed).random(shape) * white).astype(dtype)
    names = ", ".join(step.__name__ for step in steps)
    return Drawn(f"{dtype} {'x'.join(map(str, shape))}: {names}", pipeline, [pixels])
