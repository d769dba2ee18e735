"""A stage as a program of its own."""

from tests.codegen.networks import IMAGE, network
from tilewright.compiler import graph_of
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target
from tilewright.tuning.isolate import isolate


def test_the_tuner_times_a_stage_in_the_layouts_of_the_whole():
    graph = graph_of(program_of(network, IMAGE), resolve_target("cpu"), {})
    part = isolate(graph, "relu.out", [stage.name for stage in graph.stages])
    assert [[size.offset for size in array.shape] for array in part.inputs + part.outputs] == [[2, 3, 5, 16]] * 2
