"""Ops of so many stages that each is compiled by itself."""

import multiprocessing
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewright as tw
from tests.c_programs import FOREIGN, NATIVE, build_and_run
from tilewright.codegen.parts import compiling
from tilewright.export import export
from tilewright.runtime import profiling
from tilewright.runtime.kernel import artifact_of

LAYERS, WIDTH = 13, 16
SPECS = tw.spec(("N", WIDTH)), tw.spec(("N",), "int32")
random = np.random.default_rng(0)


def weights(widths=(WIDTH,) * LAYERS):
    pairs = zip((WIDTH, *widths), widths, strict=False)
    return [tw.const(np.float32(random.standard_normal(pair) / np.sqrt(pair[0]))) for pair in pairs]


def network(layers):
    @tw.op
    def deep(x, order):
        """The check is in a late stage, and the first one's result has to outlive the rest."""
        first = hidden = x @ layers[0]
        for layer in layers[1:]:
            hidden = (hidden + hidden[::-1]) @ layer / 2  # reading two rows keeps the layers apart
        return tw.compute(hidden.shape, lambda n, c: hidden[order[n], c] + first[n, 0], name="picked"), hidden

    return deep


DEEP = network(weights())


def inputs(rows):
    return random.standard_normal((rows, WIDTH), np.float32), np.int32(random.permutation(rows))


def assert_right(op, results, *arrays):
    for got, want in zip(results, op.reference(*arrays), strict=True):
        assert_allclose(got, want, 1e-4, 1e-4)


@pytest.fixture(scope="module")
def kernel():
    kernel = tw.compile(DEEP, *SPECS)
    assert artifact_of(kernel).code.parts
    return kernel


@pytest.fixture
def compiled(monkeypatch):
    """The names of the stages that are compiled from here on."""
    names, compile_all = [], compiling._compile_all

    def noting(jobs):
        names.extend(job.name for job in jobs.values())
        return compile_all(jobs)

    monkeypatch.setattr(compiling, "_compile_all", noting)
    return names


@pytest.mark.parametrize("rows", [1, 7, 3000])
def test_symbolic_sizes(kernel, rows):
    arrays = inputs(rows)
    assert_right(DEEP, kernel(*arrays), *arrays)


def test_views_need_no_stage_compiled_again(kernel, compiled):
    (x, order), wide = inputs(18), np.zeros((9, WIDTH + 5), np.float32)
    x, order = x[::-2], order[:9] % 9
    results = kernel(x, order, out=(wide[:, 2:-3], np.empty((9, WIDTH), np.float32)))
    assert_right(DEEP, results, x, order)
    assert not wide[:, :2].any() and not wide[:, -3:].any()
    assert not compiled


@pytest.mark.parametrize("step", [1, 2])
def test_a_failed_check_names_its_value(kernel, step):
    x, _ = inputs(4 * step)
    with pytest.raises(tw.Error, match="test_linking.py.*the value was 77"):
        kernel(x[::step], np.int32([0, 1, 77, 3]))


def test_saving_compiles_nothing_and_the_file_serves_views(kernel, tmp_path, compiled):
    kernel.save(tmp_path / "deep.twk")
    assert not compiled
    x, order = inputs(12)
    for copy in tw.load(tmp_path / "deep.twk"), pickle.loads(pickle.dumps(kernel)):
        assert_right(DEEP, copy(x, order), x, order)
        assert_right(DEEP, copy(x[::-1], order), x[::-1], order)


def test_the_profile_has_each_stage(kernel, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.kernel._PROFILE_SECONDS", 0)
    monkeypatch.setattr(profiling, "_fma_rate", lambda target, threads: 1e10)
    monkeypatch.setattr(profiling, "_copy_rate", lambda target, threads, footprint: 1e11)
    stages = kernel.profile(*inputs(3000))
    assert len(stages) > LAYERS and all(stage.seconds > 0 for stage in stages)


def test_other_weights_and_one_more_stage_reuse_the_rest(kernel, compiled):
    longer = network(weights((WIDTH,) * LAYERS + (5,)))
    arrays = inputs(6)
    assert_right(longer, tw.compile(longer, *SPECS)(*arrays), *arrays)
    assert 1 <= len(compiled) <= 3


@pytest.mark.slow
def test_stages_compiled_in_other_processes(monkeypatch, compiled):
    monkeypatch.setattr(compiling, "thread_count", lambda: 2)
    monkeypatch.setattr(compiling, "_compile", None)  # which leaves it to the workers
    compile_layers_from(17)
    assert len(compiled) > LAYERS


def compile_layers_from(width):
    op, arrays = network(weights(range(width, width + LAYERS))), inputs(5)
    assert_right(op, op(*arrays), *arrays)


@pytest.mark.slow
@pytest.mark.parametrize(("daemon", "width"), [(False, 40), (True, 80)])
def test_a_forked_child_compiles_after_its_parent(monkeypatch, daemon, width):
    monkeypatch.setattr(compiling, "thread_count", lambda: 2)
    compile_layers_from(width)
    child = multiprocessing.get_context("fork").Process(target=compile_layers_from, args=(width + 20,), daemon=daemon)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("name", [NATIVE, pytest.param(FOREIGN, marks=pytest.mark.slow)])
def test_export(tmp_path, name):
    tw.compile(DEEP, *SPECS, target=name).save(tmp_path / "deep.twk")
    export(tmp_path / "deep.twk", tmp_path, target=name)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "deep.h"\n'
        "int main(void) { float x[32], a[32], b[32]; int32_t order[] = {1, 0}; int i;"
        "for (i = 0; i < 32; i++) x[i] = i / 32.f;"
        "if (deep(x, order, a, b, 2)) return 1;"
        'for (i = 0; i < 32; i++) printf("%.8g ", a[i]);'
        "order[1] = 2; return !deep(x, order, a, b, 2); }\n"
    )
    expected, _ = DEEP.reference(np.arange(32, dtype=np.float32).reshape(2, WIDTH) / 32, np.int32([1, 0]))
    assert_allclose(np.float32(build_and_run(tmp_path, tmp_path / "main.c", name).split()), expected.flat, 1e-4, 1e-4)
