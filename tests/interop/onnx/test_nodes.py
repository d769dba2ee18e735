"""The node tests that the onnx package ships, for every operator that has a translation."""

import functools
import importlib
import re
import warnings

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import needs_onnx, onnx  # noqa: F401
from tests.support import ROOT

PAGE = ROOT / "docs" / "onnx.md"
COUNTED_WITH = "1.24"  # the page's figures are those of this release of onnx
SHARDS = 16
SAMPLE = {
    "convtranspose": "test_convtranspose_group_2",
    "resize": "test_resize_upsample_sizes_nearest_ceil_half_pixel",
    "maxunpool": "test_maxunpool_export_with_output_shape",
    "col2im": "test_col2im_pads",
    "layernormalization": "test_layer_normalization_3d_axis1_epsilon",
    "slice": "test_slice_neg_steps",
}


def shipped(modules=None):
    """Importing a module of cases generates them, and all of them together take a quarter of a minute."""
    node = importlib.import_module("onnx.backend.test.case.node")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in modules or ():
            importlib.import_module(f"{node.__name__}.{name}")
        return list(node._NodeTestCases if modules else node.collect_testcases())


@functools.cache
def exclusions():
    """The page's table, as {pattern of names: count}."""
    rows = re.findall(r"^\| `(test_[^`]+)` \| (\d+) \|", PAGE.read_text("utf-8"), re.MULTILINE)
    return {pattern.replace("\\|", "|"): int(count) for pattern, count in rows}


@functools.cache
def cases():
    from tilewright.interop.onnx.reader import TRANSLATIONS

    single = [case for case in shipped() if len(case.model.graph.node) == 1 and "_expanded" not in case.name]
    return [case for case in single if case.model.graph.node[0].op_type in TRANSLATIONS]


def excluded_by(case):
    return next((pattern for pattern in exclusions() if re.fullmatch(pattern, case.name)), None)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(batch, run):
    """The cases run side by side in one kernel, since every OpenCL build has a cost of its own."""
    calls, arrays, wanted = [], [], []
    for case in batch:
        op = tw.from_onnx(case.model)
        for inputs, outputs in case.data_sets:
            given = [op._fixed(position, as_array(x)) for position, x in enumerate(inputs)]
            calls.append((op, slice(len(arrays), len(arrays) + len(given))))
            arrays += given
            wanted += [(case, as_array(y)) for y in outputs]

    @tw.op
    def together(*x):
        results = [op(*x[own]) for op, own in calls]
        return [y for each in results for y in (each if isinstance(each, tuple) else (each,))]

    for got, (case, want) in zip(run(together, *arrays), wanted, strict=True):
        assert got.dtype == want.dtype, case.name
        rtol = case.rtol
        if want.dtype.name == "bfloat16":  # as in onnx's own runner
            got, want, rtol = got.astype("float32"), want.astype("float32"), max(rtol, 2**-6)
        np.testing.assert_allclose(got, want, rtol, case.atol, strict=True, err_msg=case.name)


def test_a_sample(run_cpu_first):
    check([next(case for case in shipped(SAMPLE) if case.name == name) for name in SAMPLE.values()], run_cpu_first)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case_passes(run, shard):
    check([case for case in cases() if not excluded_by(case)][shard::SHARDS], run)


@pytest.mark.slow
def test_the_page_counts_the_cases_and_excludes_only_what_fails():
    found = [excluded_by(case) for case in cases()]
    for case in filter(excluded_by, cases()):
        with pytest.raises(AssertionError if "averagepool" in case.name else tw.Error):
            check([case], lambda op, *inputs: op.reference(*inputs))
    if onnx.__version__.startswith(COUNTED_WITH):
        assert {pattern: found.count(pattern) for pattern in exclusions()} == exclusions()
        assert f"{found.count(None)} of the {len(found)} " in PAGE.read_text("utf-8")


def test_the_page_lists_exactly_the_operators():
    from tilewright.interop.onnx.reader import TRANSLATIONS

    section = PAGE.read_text("utf-8").split("## Operators")[1].split("\n## ")[0]
    listed = re.findall(r"^\| [^|]+ \| (.*) \|$", section, re.MULTILINE)[1:]
    assert {name for cell in listed for name in cell.split(", ")} == {name.split(".")[-1] for name in TRANSLATIONS}
