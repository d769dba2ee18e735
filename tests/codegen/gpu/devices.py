"""The OpenCL device at hand, posing as others, and a check of any kernel against the evaluator."""

import dataclasses

import numpy as np

from tilewright import compiler
from tilewright.declare import program_of
from tilewright.dsl.reference import evaluate_with_tolerances, mismatches
from tilewright.runtime.target_names import resolve_target
from tilewright.runtime.targets import OpenClTarget

H200 = OpenClTarget(
    "opencl:H200",
    "sm_90",
    "H200",
    "580",
    True,
    132,
    1024,
    49152,
    2**35,
    True,
    (32768, 32768),
    90,
    226 << 10,
    True,
    True,
)
_UNPROBED = {"large_local_bytes": 0, "has_async_copies": False, "has_wgmma": False}


def device(**changes):
    return dataclasses.replace(resolve_target("opencl"), **_UNPROBED | changes)


def small_gpu(**changes):
    """The device at hand, scheduled for as if it were a phone's GPU."""
    limits = {"is_gpu": True, "compute_units": 1, "max_group_size": 128, "local_bytes": 16384, "nvidia_capability": 0}
    return device(**limits | changes)


def values(*shape, dtype="float32", seed=0):
    return np.random.default_rng([*shape, seed] if seed else shape).standard_normal(shape).astype(dtype)


def compile_for(target, op, *tensors, schedule=None, precision="exact", **attributes):
    return compiler.compile_traced(program_of(op, *tensors, **attributes), target, schedule, precision)


def with_sketch(target, program, name, precision="exact", **choices):
    """The kernel whose last stage has that sketch, with its default choices but for those given."""
    (sketch,) = [each for each in compiler.tunable(program, target, precision)[-1][1] if each.name == name]
    directives = sketch.directives({**sketch.default, **choices})
    assert directives, "the choices do not fit"
    return compiler.compile_program(program, target, directives, name, precision)


def assert_right(kernel, program, inputs, precision="exact"):
    """Within the rounding that the definition allows, which has to be bounded nearly everywhere."""
    (want,), (tolerance,) = evaluate_with_tolerances(program, inputs, {}, precision)
    assert np.isfinite(tolerance).mean() > 0.9
    assert not mismatches(kernel(*inputs), want, tolerance).any()
