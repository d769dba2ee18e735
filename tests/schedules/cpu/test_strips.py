"""Attention and its kind: strips, trimmed loops and masked terms."""

import math
import re
from random import Random

import numpy as np
import pytest

import tilewright as tw
from tests.fuzz.schedules import directive_schedule, sketch_schedule
from tilewright.declare import program_of
from tilewright.dsl.errors import ScheduleError
from tilewright.runtime.kernel import artifact_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.file import format_schedule

SEEN = {
    "all": None,
    "past": lambda i, j: j <= i,
    "strict": lambda i, j: j < i - 3,  # the first rows see nothing
    "future": lambda i, j: 2 * j >= i + 5,
    "band": lambda i, j: (j <= i) & (j > i - 20),
}


@tw.op
def attention(q, k, v, *, seen="all", by="where"):
    (heads, rows, depth), (shared, length, _) = q.shape, k.shape
    group, test = heads // shared, SEEN[seen]

    def product(a, i, j):
        total = tw.sum(lambda c: q[a, i, c] * k[a // group, j, c], depth)
        return tw.where(test(i, j), total, -math.inf) if test and by == "mask" else total

    def over(reduction, term, i):
        return reduction(term, length, where=(lambda j: test(i, j)) if test and by == "where" else lambda j: True)

    score = tw.compute((heads, rows, length), product, name="score")
    top = tw.compute((heads, rows), lambda a, i: over(tw.max, lambda j: score[a, i, j], i), name="top")
    p = tw.compute(score.shape, lambda a, i, j: tw.exp((score[a, i, j] - top[a, i]) * 0.25), name="p")
    z = tw.compute((heads, rows), lambda a, i: over(tw.sum, lambda j: p[a, i, j], i), name="z")
    return tw.compute(
        (heads, rows, v.shape[2]), lambda a, i, c: over(tw.sum, lambda j: p[a, i, j] * v[a // group, j, c], i) / z[a, i]
    )


def inputs(rows, length, heads=2, shared=2, seed=0):
    """With a few values that are not finite, in places that some rows see and others do not."""
    random = np.random.default_rng(seed)
    q, k, v = (
        random.standard_normal(s, np.float32) for s in [(heads, rows, 5), (shared, length, 5), (shared, length, 20)]
    )
    if length:
        for array, values in [(v, [np.nan, np.inf, -np.inf] * 2), (k[-1], [np.inf]), (q, [np.nan, -np.inf])]:
            array.flat[random.integers(0, array.size, len(values))] = values
    return q, k, v


def specs(heads=2, shared=2):
    return tw.spec((heads, "S", 5)), tw.spec((shared, "T", 5)), tw.spec((shared, "T", 20))


def check(kernel, op, arrays, **attributes):
    np.testing.assert_allclose(kernel(*arrays), op.reference(*arrays, **attributes), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("seen", "by", "heads"),
    [
        ("past", "mask", 2),
        pytest.param("strict", "mask", 4, marks=pytest.mark.slow),
        pytest.param("band", "where", 2, marks=pytest.mark.slow),
        pytest.param("future", "mask", 2, marks=pytest.mark.slow),
    ],
)
def test_strips_give_what_whole_tensors_do(seen, by, heads):
    kernel = tw.compile(attention, *specs(heads), seen=seen, by=by)
    assert kernel.source("schedule").count('compute_at = "out.i_strip"') == 4
    for rows, length in [(131, 131), (50, 200), (200, 17), (1, 1), (3, 0)]:
        check(kernel, attention, inputs(rows, length, heads), seen=seen, by=by)


def test_long_causal_attention_stays_small_and_stops_at_the_diagonal():
    kernel = tw.compile(tw.ops.attention, *[tw.spec((1, 2, 4096, 16))] * 3, causal=True)
    code, loops = artifact_of(kernel).code, kernel.source("loops")
    assert code.shared_scratch.offset + code.worker_scratch.offset < 4 * 2**20
    trimmed = re.findall(r"for (j_\w+) in range\(.*i_strip", loops)
    assert trimmed.count("j_step") == 3 and {"j_tile", "j_block", "j_term"} <= set(trimmed)


def test_skipping_masked_terms_is_recorded(tmp_path):
    arrays, attributes = inputs(40, 40), {"seen": "past", "by": "mask"}
    dumped = tw.compile(attention, *arrays, **attributes).source("schedule")
    assert dumped.count("skip_masked") == 3
    (tmp_path / "dumped.toml").write_text(dumped)
    again = tw.compile(attention, *arrays, schedule=tmp_path / "dumped.toml", **attributes)
    assert again.source("schedule").count("skip_masked") == 3
    check(again, attention, arrays, **attributes)
    by_hand = tw.compile(attention, *arrays, schedule=tw.Schedule().parallel("a"), **attributes)
    assert "out_last" not in by_hand.source("loops")


def test_a_whole_copy_takes_no_place():
    with pytest.raises(ScheduleError, match="takes no `at`"):
        tw.compile(attention, *inputs(4, 4), schedule=tw.Schedule().pack("v", at="i", layout=["j"], whole=True))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_schedules(seed, tmp_path):
    random = Random(seed)
    attributes = {"seen": random.choice(list(SEEN)), "by": random.choice(["where", "mask"])}
    heads = random.choice([2, 2, 4])
    arrays = inputs(random.randint(17, 110), random.randint(17, 150), heads, seed=seed)
    given = random.choice([arrays, specs(heads)])
    program = program_of(attention, *given, **attributes)
    for _ in range(40):
        directives = random.choice([directive_schedule] * 7 + [sketch_schedule])(random, program, resolve_target("cpu"))
        (tmp_path / "random.toml").write_text(format_schedule("attention", directives))
        try:
            kernel = tw.compile(attention, *given, schedule=tmp_path / "random.toml", **attributes)
        except ScheduleError:
            continue
        return check(kernel, attention, arrays, **attributes)
    pytest.fail("no schedule was legal")
