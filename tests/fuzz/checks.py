"""When a kernel may succeed on data that the evaluator, which computes all of every stage, refuses."""

from contextlib import nullcontext
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright.dsl import reference, reference_stages
from tilewright.dsl.expr import Call, Fail, can_fail, walk
from tilewright.dsl.reference_blocks import Block
from tilewright.dsl.tensors import Scattered, expressions, topological


def may_skip_checks(program, inputs, sizes):
    """On one side of an & or |, in the condition of a point that a scatter drops, or for a value that is not needed."""
    arrays = topological(program.outputs)
    nodes = walk(*[root for array in arrays for root in expressions(array)])
    conditions = walk(*[array.where for array in arrays if isinstance(array, Scattered)])
    return (
        any(isinstance(node, Call) and node.op in ("and", "or") and can_fail(node) for node in nodes)
        or any(isinstance(node, Fail) and "scatter's target" not in node.message for node in conditions)
        or not _needs_refused_values(program, inputs, sizes)
    )


def _needs_refused_values(program, inputs, sizes):
    """Whether a result's own check fails, or a result depends on what stands in for the values that are refused."""
    try:
        first, second = (_results(program, inputs, sizes, stand_in) for stand_in in (0, 101))
    except tw.Error:
        return True
    return first != second


def _results(program, inputs, sizes, stand_in):
    def lenient(stage, root, usual=reference.run_stage):
        with nullcontext() if stage.array in program.outputs else mock.patch.object(reference_stages, "raise_for"):
            return usual(stage, root)

    def node_value(block, node, operands, usual=Block._node):
        value = usual(block, node, operands)
        return value._replace(data=np.array(stand_in, node.dtype)) if isinstance(node, Fail) else value

    with mock.patch.object(reference, "run_stage", lenient), mock.patch.object(Block, "_node", node_value):
        return [array.tobytes() for array in reference.evaluate(program, inputs, sizes)]
