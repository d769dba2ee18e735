"""One op with its tensors, schedule and target; how to draw one, and how to judge the kernel."""

import os
import pickle
import textwrap
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import numpy as np

import tilewright as tw
from tests.fuzz.arrays import Guarded, random_values
from tests.fuzz.checks import may_skip_checks
from tests.fuzz.emulated import Emulated
from tests.fuzz.hopper import stand_in, standing_in
from tests.fuzz.pipelines import random_pipeline
from tests.fuzz.products import product_op
from tests.fuzz.programs import random_op
from tests.fuzz.schedules import directive_schedule, product_schedule, sketch_schedule
from tests.fuzz.windows import windowed_op, winograd_schedule
from tilewright.codegen import pipeline
from tilewright.codegen.in_place import copied_input
from tilewright.codegen.lower import accumulation, storage
from tilewright.codegen.printing import print_stages
from tilewright.compiler import compile_program, graph_of
from tilewright.declare import program_of
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.index import evaluate_index
from tilewright.dsl.reference import evaluate_with_tolerances, mismatches
from tilewright.dsl.stages import stages_as_written
from tilewright.runtime import artifact
from tilewright.runtime.cpus import why_not_runnable
from tilewright.runtime.kernel import prepare
from tilewright.runtime.memory import overlaps_itself
from tilewright.runtime.target_names import resolve_target
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu import common
from tilewright.schedules.file import format_schedule, parse_schedules

LONGEST_SOURCES = 450, 450, 900  # characters: many small programs find more than a few large ones


class Invalid(Exception):
    """The op is not a legal one, so it says nothing about the compiler."""


@dataclass(frozen=True)
class Case:
    source: str  # of a function named `fuzzed`
    tensors: list  # shape, dtype and whether it is a constant, for each parameter
    sizes: dict = field(default_factory=dict)
    stages: str = ""  # the lines of a schedule file that start with "stages."
    target: str = "cpu"
    seed: int = 0  # of the data and where it lies
    views: bool = False
    scheduler: str = "default"  # the stages came from random "directives", or from the choices of "sketches"
    precision: str = "exact"
    hopper: bool = False  # whether a stand-in for such a card runs it

    @property
    def hardware(self):
        """Much of the time, an OpenCL device of any kind gets the schedules of a small GPU."""
        target = resolve_target(self.target)
        if self.hopper:
            return stand_in()
        if isinstance(target, CpuTarget) or not self.seed % 3 or target.has_wgmma and self.seed % 8:
            return target
        return replace(target, is_gpu=True, compute_units=1, max_group_size=128, local_bytes=16384, large_local_bytes=0)

    @property
    def directives(self):
        return parse_schedules(f'version = 1\n[[schedule]]\nop = "fuzzed"\n{self.stages}')[0].stages

    def scheduled(self, directives):
        return replace(self, stages=format_schedule("fuzzed", directives).partition('"fuzzed"\n')[2])

    def reproducer(self):
        fields = [f'r"""\n{v.strip()}\n"""' if "\n" in str(v) else repr(v) for v in vars(self).values()]
        return "from tests.fuzz.case import Case, check\n\ncheck(Case(\n" + ",\n".join(fields) + ",\n))\n"


def traced(case):
    """The program, and the values of its inputs."""
    names = {"tw": tw, "np": np}
    exec(textwrap.dedent(case.source), names)
    arguments, inputs = [], []
    for position, (shape, dtype, constant) in enumerate(case.tensors):
        rng = np.random.default_rng([case.seed, position])
        values = random_values(rng, [case.sizes.get(size, size) for size in shape], dtype)
        arguments.append(tw.const(values) if constant else tw.spec(shape, dtype))
        inputs += [] if constant else [values]
    try:
        return program_of(tw.op(names["fuzzed"]), *pickle.loads(pickle.dumps(arguments))), inputs
    except tw.Error as error:
        if error.__cause__ and traceback.extract_tb(error.__cause__.__traceback__)[-1].filename != "<string>":
            raise  # a Python error inside the tracer, rather than in the op
        raise Invalid(str(error)) from None


@contextmanager
def scaled_down(case):
    """For odd seeds, tiny programs get threads, sums in blocks and buffers off the stack.

    Every pass is verified, except on the CPU for one seed in five, whose stages are compiled one by one and linked.
    """
    with ExitStack() as patches:
        if case.seed % 5 == 4 and case.target == "cpu":
            patches.enter_context(mock.patch.object(pipeline, "_MANY_STAGES", 1))
        else:
            patches.enter_context(mock.patch.dict(os.environ, TILEWRIGHT_PASSES="verify"))
        if case.seed % 2:
            patches.enter_context(mock.patch.multiple(storage, _CPU_STACK_BYTES=64, _GPU_PRIVATE_BYTES=64))
            patches.enter_context(mock.patch.object(common, "_THREAD_CYCLES", 0))
            patches.enter_context(mock.patch.object(accumulation, "MOST_ROUNDINGS", (16, 24, 40)[case.seed % 3]))
        yield


def draw_op(random, target, large=False, precision="exact", products=False, hopper=False):
    if products:
        *op, precision = product_op(random)
        return Case(*op, "", target, random.randrange(1000), precision=precision, hopper=hopper)
    if precision == "fast" and random.randrange(4):
        return Case(
            *windowed_op(random), "", target, random.randrange(1000), random.randrange(8) == 7, precision="fast"
        )
    longest = random.choice(LONGEST_SOURCES)
    while len((op := random_op(random, large))[0]) > longest:
        pass
    if not large and random.randrange(12) == 11:
        op = random_pipeline(random)
    return Case(*op, "", target, random.randrange(1000), random.randrange(8) == 7, precision=precision)


def draw_schedule(random, case, products=False):
    scheduler = random.choice(["default", "sketches", *["sketches" if products else "directives"] * 3])
    if case.precision == "fast":
        scheduler = "winograd"
    if scheduler == "default":
        return case
    draw = {"sketches": sketch_schedule, "directives": directive_schedule, "winograd": winograd_schedule}[scheduler]
    draw = partial(product_schedule, precision=case.precision) if products else draw
    program = traced(case)[0]
    try:
        graph_of(program, case.hardware, {})
    except tw.Error:  # perhaps rightly, for its constants: `check` will tell
        return case
    with scaled_down(case):
        directives = draw(random, program, case.hardware)
    return replace(case.scheduled(directives), scheduler=scheduler)


def compiled(case, program):
    """The kernel and the directives that it has: of random ones, those that the compiler refuses are dropped."""
    directives = {
        stage: tuple(replace(each, where=f"{stage}:{position}") for position, each in enumerate(listed))
        for stage, listed in case.directives.items()
    }
    while True:
        try:
            return compile_program(
                program, case.hardware, directives, "fuzzer", case.precision, cache=False
            ), directives
        except ScheduleError as error:
            if case.scheduler != "directives" or not directives:
                raise
            fewer = {stage: tuple(x for x in xs if x.where != error.where) for stage, xs in directives.items()}
            if fewer == directives:  # a refusal of the stages together: give one of them the default
                blamed = [stage for stage in fewer if f"stage {stage!r}" in error.message]
                del fewer[(blamed or list(fewer))[-1]]
            directives = fewer


def _updated_inputs(program):
    """By result, an input that it starts as, whether or not the compiler finds it safe to update that in place."""
    stage_of = {array: stage for stage in stages_as_written(program.outputs) for array in stage.arrays}
    starts = [copied_input(stage_of[array], program.outputs) for array in program.outputs]
    return {starts.index(source): number for number, source in enumerate(program.inputs) if source in starts}


def _ready(kernel, case):
    if isinstance(case.hardware, CpuTarget) and why_not_runnable(case.hardware):
        return Emulated(kernel, case.target)
    if case.seed % 4 == 0 and case.hardware is resolve_target(case.target):
        kernel = pickle.loads(pickle.dumps(kernel))
    with standing_in() if case.hopper else nullcontext():
        prepare(kernel)
    return kernel


def _check_dump(case, program, kernel):
    """The tuner, and a user who edits a dumped schedule, start from the stages that the default schedule had."""
    dumped = parse_schedules(kernel.source("schedule"))[0].stages
    again = print_stages(graph_of(program, case.hardware, dumped, case.precision))
    assert again == print_stages(graph_of(program, case.hardware, {}, case.precision)), "its dump gives other stages"


def check(case, on_compiled=lambda: None):
    """Raises unless the kernel agrees with the evaluator. Returns the directives used, and whether both failed."""
    program, inputs = traced(case)
    sizes = {var.name: case.sizes[var.name] for var in program.sizes}
    try:
        expected = evaluate_with_tolerances(program, inputs, sizes, case.precision)
    except tw.Error as error:
        if error.message.startswith("fuzzed: "):  # the sizes miss a requirement
            raise Invalid(str(error)) from None
        expected = None
    try:
        with scaled_down(case):
            kernel, directives = compiled(case, program)
    except tw.Error as error:
        if expected is None and not isinstance(error, ScheduleError):  # constants are checked when compiling
            raise Invalid(str(error)) from None
        raise
    with scaled_down(case):
        if not directives:
            _check_dump(case, program, kernel)
        kernel = _ready(kernel, case)
    on_compiled()
    with mock.patch.object(artifact, "NARROW_LIMIT", 0) if case.seed % 4 == 3 else nullcontext():  # 64-bit indices
        _compare(case, program, kernel, inputs, sizes, expected)
    return directives, expected is None


def _compare(case, program, kernel, inputs, sizes, expected):
    shapes = [[_extent(n, program, sizes) for n in array.shape] for array in program.outputs]
    rng = np.random.default_rng(case.seed)
    for at_end in (True, False):
        given = [Guarded.holding(x, at_end, case.views, rng.integers(2)) for x in inputs]
        pairs = zip(shapes, program.outputs, strict=True)
        outputs = [Guarded(shape, array.dtype, at_end, case.views, rng.integers(2)) for shape, array in pairs]
        updated = {} if at_end else _updated_inputs(program)
        for result, source in updated.items():
            if given[source].array.flags.writeable and not overlaps_itself(given[source].array):
                outputs[result] = given[source]
        out = tuple(each.array for each in outputs)
        try:
            kernel(*[each.array for each in given], out=out if program.returns_tuple else out[0], sizes=sizes)
        except tw.Error:
            if expected is None:
                continue
            raise
        if expected is None and may_skip_checks(program, inputs, sizes):
            continue
        assert expected is not None, "the kernel passed over data that the definition refuses"
        for each, values in zip(given, inputs, strict=True):
            assert each in outputs or each.take().tobytes() == values.tobytes(), "an input was written"
        for output, want, tolerance in zip(outputs, *expected, strict=True):
            got = output.take()
            wrong = mismatches(got, want, tolerance)
            assert not wrong.any(), (
                f"wrong values: {wrong.sum()} of {wrong.size}, first at {np.argwhere(wrong)[:1].tolist()}: "
                f"{got[wrong][:4]} instead of {want[wrong][:4]}"
            )


def _extent(index, program, sizes):
    return evaluate_index(index, {var: sizes[var.name] for var in program.sizes})
