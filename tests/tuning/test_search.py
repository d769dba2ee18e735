"""Which candidates the tuner proposes, given made-up times."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.compiler import tunable
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.directives import Split
from tilewright.schedules.file import Pick
from tilewright.schedules.sketch import Sketch
from tilewright.tuning.cost_model import credible_best
from tilewright.tuning.search import Search


def bowl():
    """A made-up sketch whose time has one minimum, at a = 5, b = 2, c = 7, and limits that forbid a + b > 12."""
    space = dict.fromkeys("abcd", tuple(range(1, 11)))

    def directives(choices):
        fits = choices["a"] + choices["b"] <= 12
        return {"out": tuple(Split(name, choices[name]) for name in "abcd")} if fits else None

    return Sketch("bowl", space, dict.fromkeys("abcd", 1), 1.0, directives)


def bowl_seconds(choices):
    return 1 + sum(math.log(choices[name] / best) ** 2 for name, best in zip("abc", (5, 2, 7), strict=True)) / 2


def test_search_starts_from_what_is_known_and_learns():
    search, tried = Search([bowl()], [Pick("bowl", {"a": 40, "b": 2, "gone": 1}), Pick("gone", {})]), []
    for _ in range(50):
        pick = search.propose().pick
        search.learn(pick, bowl_seconds(pick.choices))
        tried.append(pick.choices)
    assert tried[:2] == [bowl().default, {"a": 10, "b": 2, "c": 1, "d": 1}]
    assert len(set(map(repr, tried))) == 50 and all(each["a"] + each["b"] <= 12 for each in tried)
    assert min(map(bowl_seconds, tried)) < 1.01
    assert np.median([bowl_seconds(each) for each in tried[25:]]) < 1.25  # at random it is above 1.6


def test_search_finds_a_far_tile_that_the_estimates_point_to():
    def estimate(choices):
        return {(1, 1): 1.0, (9, 3): 1.02}.get((choices["a"], choices["b"]), 1.5)

    search, tried = Search([replace(bowl(), estimate=estimate)]), []
    for _ in range(8):
        pick = search.propose().pick
        search.learn(pick, estimate(pick.choices))
        tried.append((pick.choices["a"], pick.choices["b"]))
    assert (9, 3) in tried


def test_search_comes_to_doubt_the_estimates():
    """They are against unrolling, which is in fact faster."""
    plain = bowl()
    sketch = replace(
        plain,
        space={**plain.space, "unrolled": (0, 1)},
        default={**plain.default, "unrolled": 0},
        directives=lambda choices: plain.directives(choices) and {"out": tuple(choices.items())},
        estimate=lambda choices: 1.25 if choices["unrolled"] else 1.0,
    )
    search, tried = Search([sketch]), []
    for _ in range(55):
        pick = search.propose().pick
        tried.append(pick.choices["unrolled"])
        search.learn(pick, 0.9 if tried[-1] else 1.0)
    assert sum(tried[-5:]) >= 3


def test_one_lucky_trial_among_many_does_not_set_the_bar():
    assert credible_best([1.0, 0.5, math.inf]) == 0.5
    assert credible_best([1.0] * 50 + [0.5]) == 1.0


def test_search_ends_when_only_duplicates_are_left():
    sketch = Sketch(
        "s", {"a": (1, 2, 3), "idle": (1, 2)}, {"a": 1, "idle": 1}, 1, lambda c: {"o": (Split("i", c["a"]),)}
    )
    assert sorted(candidate.pick.choices["a"] for candidate in iter(Search([sketch]).propose, None)) == [1, 2, 3]


@pytest.mark.parametrize("op", [tw.ops.conv2d, tw.ops.deconv2d])
def test_real_sketches_estimate_whatever_the_search_draws(op, target):
    hardware = resolve_target(target)
    if target == "opencl":
        hardware = replace(hardware, is_gpu=True, compute_units=64, max_group_size=1024, nvidia_capability=90)
    program = program_of(op, tw.spec((8, 64, 28, 28)), tw.const(np.ones((64, 64, 3, 3), np.float32)), stride=2)
    ((_, sketches),) = tunable(program, hardware, "tf32")
    by_name = {sketch.name: sketch for sketch in sketches}

    def estimated(pick):
        sketch = by_name[pick.sketch]
        return sketch.estimate(pick.choices) if sketch.estimate else sketch.cost

    search, blind, tried = Search(sketches), Search(sketches), []
    assert estimated(search.default) == pytest.approx(sketches[0].cost)
    for _ in range(16):
        pick = search.propose().pick
        tried.append(estimated(pick))
        search.learn(pick, tried[-1])
    legal = filter(None, (blind.claim(blind.stranger()) for _ in range(500)))
    assert np.median(tried[8:]) < np.percentile([estimated(candidate.pick) for candidate in legal], 20)
