"""From a traced op to stages in normal form. These passes do not depend on the target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from tilewright.codegen.normalise.constants import fold_constants
from tilewright.codegen.normalise.fusion import fuse_stages
from tilewright.codegen.normalise.gather import to_stage
from tilewright.codegen.normalise.layouts import choose_layouts
from tilewright.codegen.normalise.phases import split_phases
from tilewright.codegen.normalise.reductions import choose_reduction, hoist_reductions, pad_operands
from tilewright.codegen.normalise.rewrite import name_axes
from tilewright.codegen.normalise.scales import fold_scales
from tilewright.dsl.conditions import all_of
from tilewright.dsl.facts import Facts
from tilewright.dsl.names import Names
from tilewright.dsl.stages import Graph
from tilewright.dsl.tensors import Compute, Program, Scatter, topological
from tilewright.schedules.directives import Innermost


def normalise(
    program: Program, keep: Mapping[str, Innermost | None], precision: Literal["exact", "tf32"] = "exact"
) -> Graph:
    """Stages named in `keep` stay stages of their own, since a schedule speaks of them. See `choose_layouts`."""
    program, innermost = choose_layouts(program, keep)
    facts = Facts().assume(all_of(requirement.cond for requirement in program.requirements))
    arrays = [array for array in topological(program.outputs) if isinstance(array, Compute | Scatter)]
    kept = {*program.outputs, *[array for array in arrays if array.name in keep]}
    stages = [to_stage(array, facts) for array in arrays]
    stages = fold_constants(stages, kept)
    names = Names(array.name for array in topological(program.outputs))
    stages = [each for stage in stages for each in hoist_reductions(stage, names)]
    stages = fuse_stages(stages, kept, facts)
    stages = [fold_scales(choose_reduction(stage, facts), facts) for stage in stages]
    stages = [name_axes(pad_operands(split_phases(stage, facts), facts)) for stage in stages]
    gone = {array.name for array in arrays} - {stage.name for stage in stages}
    return Graph(program.inputs, program.outputs, tuple(stages), facts, precision, frozenset(gone), innermost=innermost)
