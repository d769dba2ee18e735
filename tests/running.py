"""Run an op in each of the ways it can be evaluated."""

import numpy as np
import pytest

import tilewright as tw


class Runner:
    """Calls an op through NumPy ("reference"), or compiled for a target."""

    def __init__(self, way):
        self.way = way

    def __call__(self, op, *tensors, **attributes):
        if self.way == "reference":
            return op.reference(*tensors, **attributes)
        return op(*tensors, target=self.way, **attributes)

    def compiled(self, op, *specs, **attributes):
        """One kernel for `specs`, which may be symbolic or quantised."""
        if self.way != "reference":
            return tw.compile(op, *specs, target=self.way, **attributes)
        from tilewright.declare import program_of
        from tilewright.dsl.reference import evaluate

        program = program_of(op, *specs, **attributes)

        def kernel(*arrays, sizes=None):
            results = evaluate(program, arrays, sizes or {})
            return results if program.returns_tuple else results[0]

        return kernel


def _runner(request):
    return Runner(request.getfixturevalue("opencl") if request.param == "opencl" else request.param)


@pytest.fixture(params=["reference", "cpu", "opencl"])
def run(request):
    return _runner(request)


@pytest.fixture(params=["reference", "cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def run_cpu_first(request):
    """As `run`, but OpenCL, whose builds take longest, is left to the full suite."""
    return _runner(request)


def trials(count, compiled, quick=0):
    """Parametrise over `run` and `seed`: `count` seeds through NumPy, and the first `compiled` on each target."""
    cases = [pytest.param("reference", seed) for seed in range(count)]
    for way in ("cpu", "opencl"):
        slow = [
            [] if seed < (quick if way == "cpu" else min(quick, 1)) else [pytest.mark.slow] for seed in range(compiled)
        ]
        cases += [pytest.param(way, seed, marks=marks) for seed, marks in enumerate(slow)]
    return pytest.mark.parametrize(("run", "seed"), cases, indirect=["run"])


def assert_close(got, want, dtype="float32"):
    tolerance = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}[np.dtype(dtype).name]
    assert (got.shape, got.dtype) == (np.shape(want), dtype)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)
