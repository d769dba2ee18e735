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
_WORST = math.log(2)  # the model is to tell good from better, not bad from worse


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
        times = np.log([seconds for seconds, _ in results])
        if not fitting or not np.isfinite(times.min()):
            return []
        known = np.array([self._features(pick, self._expected(pick)) for _, pick in results], np.float32)
        forest = ExtraTreesRegressor(n_estimators=24, max_features=0.7, random_state=seed)
        forest.fit(known, np.minimum(times - times.min(), _WORST) - known[:, 0])
        features = np.array([self._features(*each) for each in fitting], np.float32)
        votes = np.array([tree.predict(features, check_input=False) for tree in forest.estimators_])
        tried = Counter(self._tile(pick) for _, pick in results)
        beforehand = [expected - _NOVELTY / (1 + tried[self._tile(pick)]) for pick, expected in fitting]
        hope = _CURIOSITY * votes.std(0) - votes.mean(0) - beforehand
        return [fitting[position][0] for position in np.argsort(hope)]
