"""Which candidate to try next for one stage: known good ones first, then those that a model expects most from."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.file import Pick
from tilewright.schedules.sketch import Sketch
from tilewright.tuning.cost_model import CostModel, Forecast

_Key: TypeAlias = tuple[str, tuple[tuple[str, int | str], ...]]

_PLAUSIBLE_COST = 4.0  # times that of the scheduler's own pick; dearer sketches are only met by chance
_TRIALS_BEFORE_MODEL = 2
_PARENTS = 4
_MUTANTS, _RETILED, _STRANGERS = 400, 300, 50
_ATTEMPTS = 2000


class Candidate(NamedTuple):
    pick: Pick
    directives: StageDirectives


def _key(pick: Pick) -> _Key:
    return pick.sketch, tuple(sorted(pick.choices.items()))


class Search:
    """Never proposes the same directives twice, nor choices that exceed the target's limits."""

    def __init__(self, sketches: Sequence[Sketch], hints: Iterable[Pick] = (), seed: int = 0) -> None:
        self._sketches = {sketch.name: sketch for sketch in sketches}
        self._random = random.Random(seed)
        self._considered: set[_Key] = set()
        self._built: set[str] = set()
        self._results: list[tuple[float, Pick]] = []
        self._running: dict[_Key, Pick] = {}
        self._forecast: Forecast | None = None
        self._refit_after = 0.0  # so many results
        self._defaults = [Pick(s.name, s.default) for s in sketches if s.cost <= _PLAUSIBLE_COST * sketches[0].cost]
        self.default = Pick(sketches[0].name, sketches[0].default)
        hinted = [Pick(name, self._sketches[name].nearest(made)) for name, made in hints if name in self._sketches]
        self._seeds = iter([self.default, *hinted, *self._defaults])
        self._model = CostModel(sketches)

    def directives(self, pick: Pick) -> StageDirectives | None:
        sketch = self._sketches.get(pick.sketch)
        return sketch.directives(pick.choices) if sketch and pick.choices.keys() == sketch.default.keys() else None

    def claim(self, pick: Pick) -> Candidate | None:
        """The candidate for `pick`, unless it is illegal or its like has been claimed before."""
        if _key(pick) in self._considered:
            return None
        self._considered.add(_key(pick))
        directives = self.directives(pick)
        if directives is None or repr(directives) in self._built:
            return None
        self._built.add(repr(directives))
        self._running[_key(pick)] = pick
        return Candidate(pick, directives)

    def learn(self, pick: Pick, seconds: float) -> None:
        """`seconds` is infinite for a candidate that failed."""
        self._results.append((seconds, pick))
        self._running.pop(_key(pick), None)

    def propose(self, *, hurry: bool = False) -> Candidate | None:
        """None when there seems to be nothing left to try. In a hurry, a model that is not yet loaded stays so."""
        return self._first_new(self._seeds) or self._most_promising(hurry) or self._first_new(self._guesses())

    def _first_new(self, picks: Iterator[Pick]) -> Candidate | None:
        return next(filter(None, map(self.claim, picks)), None)

    def _most_promising(self, hurry: bool) -> Candidate | None:
        count = len(self._results)
        if count < _TRIALS_BEFORE_MODEL or hurry and self._forecast is None:
            return None
        if self._forecast is None or count >= self._refit_after:
            # Fitting takes time from the trials, so it waits for more to learn from.
            self._forecast, self._refit_after = self._new_forecast(), 1.05 * count + 2
        while self._forecast:
            if candidate := self.claim(self._forecast.pop()):
                self._forecast.assume_tried(candidate.pick)
                return candidate
        return None

    def _guesses(self) -> Iterator[Pick]:
        parents = self._parents()
        for _ in range(_ATTEMPTS // 10):
            yield self._mutant(parents)
        for _ in range(_ATTEMPTS):
            yield self.stranger()

    def stranger(self) -> Pick:
        """Any choices of any sketch."""
        sketch = self._random.choice(list(self._sketches.values()))
        return Pick(sketch.name, {**sketch.default, **{k: self._random.choice(v) for k, v in sketch.space.items()}})

    def _parents(self) -> list[Pick]:
        """The best few, and the best of each sketch that is not far behind."""
        ordered = sorted(self._results, key=lambda result: result[0])
        leaders = {pick.sketch: pick for seconds, pick in reversed(ordered) if seconds < 1.5 * ordered[0][0]}
        return [*(pick for _, pick in ordered[:_PARENTS]), *leaders.values()] or [self.default]

    def _mutant(self, parents: Sequence[Pick]) -> Pick:
        parent = self._random.choice(parents)
        space, choices = self._sketches[parent.sketch].space, dict(parent.choices)
        free = [name for name, values in space.items() if len(values) > 1]
        for name in self._random.sample(free, min(len(free), self._random.choice((1, 1, 2, 2, 3)))):
            values, now = space[name], choices[name]
            others = [value for value in values if value != now]
            # Time changes smoothly with most numbers, so near ones are the better bet.
            is_ordered = isinstance(now, int) and now in values
            odds = [abs(values.index(value) - values.index(now)) ** -1.5 for value in others] if is_ordered else None
            (choices[name],) = self._random.choices(others, odds)
        return Pick(parent.sketch, choices)

    def _new_forecast(self) -> Forecast:
        parents, tiles = self._parents(), self._model.good_tiles
        pool = [self._mutant(parents) for _ in range(_MUTANTS)]
        pool += [self._retiled(parents, tile) for tile in self._random.sample(tiles, min(len(tiles), _RETILED))]
        pool += [self.stranger() for _ in range(_STRANGERS)]
        fresh = {key: pick for pick in pool if (key := _key(pick)) not in self._considered}
        return self._model.forecast(list(fresh.values()), self._results, list(self._running.values()))

    def _retiled(self, parents: Sequence[Pick], tile: Pick) -> Pick:
        """The best loops around another tile. Good tiles lie too far apart for small changes to reach them."""
        parent = self._random.choice([each for each in parents if each.sketch == tile.sketch] or parents)
        sketch = self._sketches[tile.sketch]
        loops = {name: value for name, value in parent.choices.items() if value in sketch.space.get(name, ())}
        return Pick(tile.sketch, {**sketch.default, **loops, **tile.choices})
