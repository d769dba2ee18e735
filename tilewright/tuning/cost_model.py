"""What a candidate is expected to cost: the scheduler's own estimate, corrected by what the trials have shown.

The correction is a Gaussian process over logarithms of time: an effect for each choice, plus their interactions.
"""

from __future__ import annotations

import importlib
import itertools
import math
import random
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.dsl.cached import cached_property
from tilewright.schedules.file import Pick
from tilewright.schedules.sketch import Choices, Sketch

_Floats: TypeAlias = NDArray[np.float64]

# How much each of these is expected to matter before any trial, as a standard deviation.
_SKETCH, _KIND, _WORD, _NUMBER, _SLOPE, _INTERACTION = 0.1, 0.11, 0.05, 0.08, 0.3, 0.07
_REACH = 0.1  # the distance between features over which interactions fade; another word is 0.07 away
_TRUST = 0.75  # in the estimate, so that tiles which it speaks against are tried in the end
_DEPARTURE = 0.015  # the likely cost of each other choice that differs from the scheduler's
_NOISE = 0.02
_WORTHWHILE = 0.06  # without this margin, the search would polish its best rather than look for a better
_WORST = 0.4  # the model is to tell good from better, not bad from worse
_FEW = 3  # values of a choice that sets the kind of tile, such as whether taps are unrolled
_TILES_WEIGHED, _TILES_OF_A_KIND = 4000, 12
_BEST_KEPT, _LATEST_KEPT = 300, 700  # of the trials, since a fit takes cubic time
_SHORTLIST = 200
_TRIALS_PER_FLUKE = 40


def credible_best(times: Sequence[float]) -> float:
    """The least time, except that of every forty trials one is taken for a fluke."""
    working = sorted(seconds for seconds in times if seconds < math.inf)
    return working[len(working) // _TRIALS_PER_FLUKE] if working else math.inf


def _encodings(values: Sequence[int | str], weight: float | None) -> dict[int | str, _Floats]:
    """Words are all equally far apart. Numbers lie along a line, so that what holds for one says most of the next."""
    own = np.eye(len(values))
    if weight or len(values) <= _FEW or isinstance(values[0], str):
        return dict(zip(values, own * (weight or _WORD), strict=True))
    steps = np.diff(np.log1p(np.abs(values)), prepend=math.log1p(abs(int(values[0]))))
    line = np.tri(len(values)) * np.sqrt(np.abs(steps) / np.abs(steps).sum())
    return dict(zip(values, np.hstack([line * _NUMBER, own * _WORD / 2]), strict=True))


def _improvement(gain: _Floats, variance: _Floats) -> _Floats:
    """The mean of a normal distribution in which losses count as nothing."""
    from scipy.special import ndtr

    spread = np.sqrt(np.maximum(variance, 1e-9))
    return np.asarray(gain * ndtr(gain / spread) + spread * np.exp(-0.5 * (gain / spread) ** 2) / math.sqrt(math.tau))


class Forecast:
    """Untried picks, in the order of the gain that can be expected from trying them."""

    def __init__(self, picks: Sequence[Pick], gains: _Floats, covariance: _Floats) -> None:
        self._picks, self._gains, self._covariance = picks, gains, covariance
        self._left = list(range(len(picks)))

    def __bool__(self) -> bool:
        return bool(self._left)

    def pop(self) -> Pick:
        hope = _improvement(self._gains, self._covariance.diagonal())[self._left]
        return self._picks[self._left.pop(int(hope.argmax()))]

    def assume_tried(self, pick: Pick) -> None:
        """Its trial will settle part of the doubt about similar picks, so the next one should differ."""
        position = self._picks.index(pick)
        shared = self._covariance[position]
        self._covariance = self._covariance - np.outer(shared, shared) / (shared[position] + _NOISE**2)


class CostModel:
    def __init__(self, sketches: Sequence[Sketch]) -> None:
        self._sketches = {sketch.name: sketch for sketch in sketches}
        self._least = sketches[0].cost or 1.0

    def expected(self, pick: Pick) -> float:
        """The logarithm of its estimated time over the default schedule's."""
        sketch = self._sketches[pick.sketch]
        return math.log((sketch.estimate(pick.choices) if sketch.estimate else sketch.cost or 1.0) / self._least)

    @cached_property
    def _tile_choices(self) -> dict[str, list[str]]:
        """For each sketch, the choices that its estimate depends on."""

        def matters(sketch: Sketch, name: str) -> bool:
            picks = (Pick(sketch.name, {**sketch.default, name: value}) for value in sketch.space[name])
            return len(set(map(self.expected, picks))) > 1

        return {key: [name for name in each.space if matters(each, name)] for key, each in self._sketches.items()}

    def _kind_choices(self, sketch: Sketch) -> list[str]:
        return [name for name in self._tile_choices[sketch.name] if len(sketch.space[name]) <= _FEW]

    @cached_property
    def good_tiles(self) -> list[Pick]:
        """The best of each kind by the estimate, which ranks tiles better than it ranks kinds. No other choices."""
        return [Pick(sketch.name, tile) for sketch in self._sketches.values() for tile in self._good_tiles(sketch)]

    def _good_tiles(self, sketch: Sketch) -> list[Choices]:
        names, kind = self._tile_choices[sketch.name], self._kind_choices(sketch)
        if not names or not sketch.estimate:
            return []
        every = list(itertools.product(*[sketch.space[name] for name in names]))
        kinds: dict[tuple[int | str, ...], list[tuple[float, Choices]]] = {}
        for values in random.Random(0).sample(every, min(len(every), _TILES_WEIGHED)):
            tile = dict(zip(names, values, strict=True))
            if (cost := sketch.estimate({**sketch.default, **tile})) < math.inf:
                kinds.setdefault(tuple(tile[name] for name in kind), []).append((cost, tile))
        ranked = (sorted(tiles, key=lambda pair: pair[0]) for tiles in kinds.values())
        return [tile for tiles in ranked for _, tile in tiles[:_TILES_OF_A_KIND]]

    @cached_property
    def _columns(self) -> list[tuple[str | None, str, dict[int | str, _Floats]]]:
        """A sketch, a choice, and the features of each value. What does not shape the tile acts alike in all."""
        columns: list[tuple[str | None, str, dict[int | str, _Floats]]] = []
        common: dict[tuple[str, tuple[int | str, ...]], None] = {}
        for key, sketch in self._sketches.items():
            kind = self._kind_choices(sketch)
            for name, values in sketch.space.items():
                if name in self._tile_choices[key]:
                    columns.append((key, name, _encodings(values, _KIND if name in kind else None)))
                else:
                    common[name, values] = None
        return columns + [(None, name, _encodings(values, None)) for name, values in common]

    def _features(self, picks: Sequence[Pick]) -> tuple[_Floats, _Floats]:
        """A row for each, and what is expected of each before any trial."""
        expected = np.minimum([self.expected(pick) for pick in picks], 2 * _WORST)
        blocks = [_SLOPE * expected, [[_SKETCH * (pick.sketch == key) for key in self._sketches] for pick in picks]]
        for sketch, name, features in self._columns:
            absent = np.zeros_like(next(iter(features.values())))
            values = (pick.choices.get(name, "") if sketch in (None, pick.sketch) else "" for pick in picks)
            blocks.append([features.get(value, absent) for value in values])
        return np.column_stack(blocks), _TRUST * expected + _DEPARTURE * np.array([*map(self._departures, picks)])

    def _departures(self, pick: Pick) -> int:
        tile, default = self._tile_choices[pick.sketch], self._sketches[pick.sketch].default
        return sum(value != default[name] for name, value in pick.choices.items() if name not in tile)

    def forecast(
        self, picks: Sequence[Pick], results: Sequence[tuple[float, Pick]], running: Sequence[Pick]
    ) -> Forecast:
        """For those of `picks` that may fit the target. The trials of `running` have begun."""
        fitting = [pick for pick in picks if self.expected(pick) < math.inf]
        best = credible_best([seconds for seconds, _ in results])
        if not fitting or best == math.inf:
            return Forecast([], np.zeros(0), np.zeros((0, 0)))
        older = sorted(results[:-_LATEST_KEPT], key=lambda result: result[0])[:_BEST_KEPT]
        times, tried = zip(*older, *results[-_LATEST_KEPT:], strict=True)
        known, prior = self._features(tried)
        # A tile that is expected to be bad has to show that it is, so it is not let off with the usual worst.
        excess = np.minimum(np.log(np.array(times) / best), np.maximum(_WORST, prior))
        everyone = [*running, *fitting]
        features, expected = self._features(everyone)
        process, limits = _process(_NOISE + 0.1 * np.maximum(excess, 0))
        with limits:
            process.fit(known, excess - prior)
            bar = (process.predict(known) + prior).min() - _WORTHWHILE
            means, spreads = process.predict(features, return_std=True)
            gains = bar - means - expected
            hope = _improvement(gains, spreads**2)
            hope[: len(running)] = math.inf
            shortlist = np.argsort(-hope)[:_SHORTLIST]
            _, covariance = process.predict(features[shortlist], return_cov=True)
        forecast = Forecast([everyone[position] for position in shortlist], gains[shortlist], covariance)
        for pick in running[:_SHORTLIST]:
            forecast.assume_tried(pick)
        return forecast


def load_libraries() -> None:
    """They take a second or more, which workers and short runs are spared."""
    importlib.import_module("sklearn.gaussian_process")


def _process(noise: _Floats) -> tuple[Any, Any]:
    """The regressor, and a context in which it uses one thread: idle ones would spin through the next timing."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels
    from threadpoolctl import threadpool_limits

    kernel = kernels.DotProduct(_WORST) + _INTERACTION**2 * kernels.RBF(_REACH)
    return GaussianProcessRegressor(kernel, alpha=noise**2, optimizer=None), threadpool_limits(1, "blas")
