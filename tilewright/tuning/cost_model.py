"""What a candidate is expected to cost: the scheduler's own estimate, corrected by what the trials have shown."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tilewright.schedules.file import Pick
from tilewright.schedules.sketch import Sketch

_CURIOSITY = 1.0  # how many standard deviations of doubt count in a candidate's favour
_NOVELTY = 0.06  # how wrong the estimate of a tile tends to be until it is tried; the trees cannot know
# An estimate can misjudge a whole kind of tile by this much, which is tested once its favourites have been tried.
_BLIND_SPOT, _TRIALS_BEFORE_DOUBT = 0.3, 40
_WORST = math.log(2)  # the model is to tell good from better, not bad from worse


def credible_best(times: Sequence[float]) -> float:
    """The least time, or among many trials the second or third least, since one of so many may be a fluke."""
    working = sorted(seconds for seconds in times if seconds < math.inf)
    return working[min(len(working) // _TRIALS_BEFORE_DOUBT, 2)] if working else math.inf


class CostModel:
    def __init__(self, sketches: Sequence[Sketch]) -> None:
        self._sketches = {sketch.name: sketch for sketch in sketches}
        self._least = sketches[0].cost or 1.0
        self._columns = list(
            dict.fromkeys(
                (name, value if isinstance(value, str) else None)
                for sketch in sketches
                for name, values in sketch.space.items()
                for value in values
            )
        )

    @cached_property
    def tile_choices(self) -> dict[str, list[str]]:
        """For each sketch, the choices that its estimate depends on."""

        def matters(sketch: Sketch, name: str) -> bool:
            picks = (Pick(sketch.name, {**sketch.default, name: value}) for value in sketch.space[name])
            return len(set(map(self._expected, picks))) > 1

        return {key: [name for name in each.space if matters(each, name)] for key, each in self._sketches.items()}

    def _tile(self, pick: Pick) -> tuple[int | str, ...]:
        return pick.sketch, *[pick.choices[name] for name in self.tile_choices[pick.sketch]]

    def _kinds(self, pick: Pick) -> list[tuple[str, str, int | str]]:
        """Its choices among a few alternatives, such as whether taps are unrolled."""
        space = self._sketches[pick.sketch].space
        return [(pick.sketch, name, pick.choices[name]) for name, values in space.items() if len(values) <= 3]

    def _novelty(self, picks: Sequence[Pick], tried: Sequence[Pick]) -> list[float]:
        """By how much each may beat the model. Early trials say little about a kind, since their loops were poor."""
        tiles = Counter(map(self._tile, tried))
        kinds = Counter(kind for pick in tried[len(tried) // 2 :] for kind in self._kinds(pick))
        doubt = _BLIND_SPOT * (len(tried) >= _TRIALS_BEFORE_DOUBT)
        rarest = [min(map(kinds.__getitem__, self._kinds(pick)), default=math.inf) for pick in picks]
        pairs = zip(picks, rarest, strict=True)
        return [_NOVELTY / (1 + tiles[self._tile(pick)]) + doubt / (1 + count) ** 2 for pick, count in pairs]

    def _expected(self, pick: Pick) -> float:
        """The logarithm of its estimated time over the default schedule's."""
        sketch = self._sketches[pick.sketch]
        return math.log((sketch.estimate(pick.choices) if sketch.estimate else sketch.cost or 1.0) / self._least)

    def _features(self, pick: Pick, expected: float) -> list[float]:
        """The estimate, which sketch, the logarithm of each number, and one flag for each word."""
        row = [min(expected, _WORST), *[float(pick.sketch == name) for name in self._sketches]]
        for name, word in self._columns:
            value = pick.choices.get(name)
            row.append(value == word if word is not None else math.log1p(abs(value)) if isinstance(value, int) else -1)
        return row

    def ranked(self, picks: Sequence[Pick], results: Sequence[tuple[float, Pick]], seed: int) -> list[Pick]:
        """Those of `picks` that may fit the target, the most promising last. The trees' disagreement is the doubt."""
        from sklearn.ensemble import ExtraTreesRegressor  # takes a second, which workers and short runs are spared

        fitting = [(pick, expected) for pick in picks if (expected := self._expected(pick)) < math.inf]
        times = [seconds for seconds, _ in results]
        if not fitting or min(times) == math.inf:
            return []
        known = np.array([self._features(pick, self._expected(pick)) for _, pick in results], np.float32)
        forest = ExtraTreesRegressor(n_estimators=24, max_features=0.7, random_state=seed)
        forest.fit(known, np.clip(np.log(times) - math.log(credible_best(times)), -_NOVELTY, _WORST) - known[:, 0])
        features = np.array([self._features(*each) for each in fitting], np.float32)
        votes = np.array([tree.predict(features, check_input=False) for tree in forest.estimators_])
        novelty = self._novelty([pick for pick, _ in fitting], [pick for _, pick in results])
        hope = _CURIOSITY * votes.std(0) + novelty - votes.mean(0) - [expected for _, expected in fitting]
        return [fitting[position][0] for position in np.argsort(hope)]
