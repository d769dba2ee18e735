"""When the default scheduler takes Winograd's rewrite, and what the tuner and schedule files make of it."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.codegen.pipeline import Work, build
from tilewright.compiler import graph_of, tunable
from tilewright.declare import program_of
from tilewright.dsl.reference import evaluate_with_tolerances, mismatches
from tilewright.runtime.kernel import Kernel, artifact_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup
from tilewright.schedules.directives import Unroll, Winograd
from tilewright.schedules.file import Entry, format_schedule, parse_schedules
from tilewright.schedules.update import write_entry
from tilewright.tuning.exam import Exam
from tilewright.tuning.isolate import interface_of, isolate
from tilewright.tuning.problem import Problem


def layer(channels, taps=3, size=28, op=ops.conv2d, **attributes):
    w = tw.const(np.ones((channels, channels // attributes.get("groups", 1), taps, taps), np.float32))
    return program_of(op, tw.spec((1, size, size, channels)), w, layout="NHWC", **attributes)


def sketches(program, precision="fast"):
    return tunable(program, resolve_target("x86-64-v3"), precision)[-1][1]


@pytest.mark.parametrize("program", [layer(64), layer(64, 5), layer(128, 4, op=ops.deconv2d, stride=2, padding=1)])
def test_wide_layers_take_it_only_if_fast(program):
    assert sketches(program)[0].name == "winograd"
    assert "winograd" not in [sketch.name for sketch in sketches(program, "exact")]


@pytest.mark.parametrize("program", [layer(3), layer(64, 1), layer(64, groups=64), layer(512, size=4)])
def test_layers_with_little_to_gain_are_scheduled_as_if_exact(program):
    fast, exact = sketches(program)[0], sketches(program, "exact")[0]
    assert fast.directives(fast.default) == exact.directives(exact.default)


def test_wide_layers_of_unknown_size_get_small_tiles():
    w = tw.const(np.ones((256, 256, 3, 3), np.float32))
    program, target = program_of(ops.conv2d, tw.spec((1, "H", "W", 256)), w, layout="NHWC"), resolve_target("x86-64-v3")
    unknown, known = (tunable(program, target, "fast", sizes)[0][1][0] for sizes in ({}, {"H": 58, "W": 58}))
    assert (unknown.default["tile_0"], known.default["tile_0"]) == (2, 4)


def test_the_tile_is_a_choice_that_a_file_records():
    sketch, *others = sketches(layer(64))
    assert others and {2, 3, 4} <= set(sketch.space["tile_0"])
    directives = sketch.directives({**sketch.default, "tile_0": 2, "tile_1": 3})
    assert isinstance(directives["out"][0], Winograd) and directives["out"][0].tile == (2, 3)
    assert parse_schedules(format_schedule("conv2d", directives))[0].stages == directives
    assert sketch.directives({**sketch.default, "tile_0": 6, "tile_1": 6}) is None


def test_without_the_rewrite_fast_uses_what_was_tuned_for_exact(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    target, x = resolve_target("cpu"), tw.spec((3,))
    double = tw.op(lambda x: tw.compute(x.shape, lambda i: 2 * x[i]))
    program = program_of(double, x)
    path = lookup.tuned_path(program.name, target)
    path.parent.mkdir(parents=True)
    write_entry(path, Entry(program.name, {"out": (Unroll("i"),)}, lookup.match_of(program, target, "exact")))
    assert artifact_of(tw.compile(double, x, precision="fast")).schedule_origin.startswith("tuned")


def test_the_check_allows_an_error_relative_to_the_largest_output_and_no_more():
    x, w = np.array([[[1e-4, 1e-4, 1e-4, 1, 1, 1]]], np.float32), np.ones((1, 1, 3), np.float32)
    program = program_of(ops.conv1d, x, w)
    (want,), (fast,) = evaluate_with_tolerances(program, [x, w], {}, "fast")
    _, (exact,) = evaluate_with_tolerances(program, [x, w], {})
    assert mismatches(want + 3e-5, want, exact).any() and not mismatches(want + 3e-5, want, fast).any()
    assert mismatches(want + 9e-5, want, fast).all()


@pytest.mark.slow
def test_the_tuner_accepts_another_tile_for_one_stage_of_a_network():
    w = tw.const(np.random.default_rng(0).standard_normal((32, 32, 3), np.float32))
    program = program_of(tw.op(lambda x: ops.conv1d(ops.conv1d(x, w), w)), tw.spec((1, 32, 200)))
    target = resolve_target("cpu")
    roots = tunable(program, target, "fast")
    (stage, offered), names = roots[0], tuple(stage.name for stage, _ in roots)
    sketch = next(each for each in offered if each.name == "winograd")
    part = isolate(graph_of(program, target, {}, "fast"), stage.name, names)
    alone, directives = interface_of(part, program), sketch.directives({**sketch.default, "tile_0": 6})
    kernel = Kernel(build(Work(alone, target, directives, "fast", graph=part), "test"))
    assert (
        Exam(alone, Problem(program, "fast", {}, {}, names), None, lambda: kernel, part.stages).mistake(kernel) is None
    )
