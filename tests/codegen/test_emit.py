"""Hand-built loop IR through `legalise` and both emitters, against NumPy."""

import ctypes
import dataclasses
import itertools
import math

import numpy as np
import pytest

from tilewright.codegen import ir
from tilewright.codegen.ir_printer import print_module
from tilewright.codegen.legalise import legalise
from tilewright.codegen.llvm.emit import emit_llvm
from tilewright.codegen.opencl.emit import emit_opencl
from tilewright.codegen.unwritten import arrays_to_clear
from tilewright.codegen.vector_math import ULP_BOUNDS
from tilewright.dsl.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT32, INT64, float_limits, is_float, is_narrow_float
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import Call, Cast, cast, const
from tilewright.dsl.index import ZERO, as_index
from tilewright.runtime.cpus import why_not_runnable
from tilewright.runtime.llvm import compile_ir, load_object
from tilewright.runtime.target_names import resolve_target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

serials = itertools.count()
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_void_p, ctypes.c_int64)
def two_workers(pool, task, closure, count):
    task(closure, count // 2, count, 1)
    task(closure, 0, count // 2, 0)


@pytest.fixture(params=["cpu", "x86-64-v2", pytest.param("x86-64-v3", marks=pytest.mark.slow), "opencl"])
def machine(request):
    if request.param == "opencl":
        return resolve_target(request.getfixturevalue("opencl"))
    if problem := why_not_runnable(resolve_target(request.param)):
        pytest.skip(problem)
    return resolve_target(request.param)


def temp(dtype, lanes=1, name="t"):
    return ir.Temp(name, next(serials), dtype, lanes)


def number(value):
    return const(value, INT32)


def buffers_for(arrays, memory, first=0):
    return [ir.Buffer("float", a.dtype, as_index(a.size), memory, as_index(first + n)) for n, a in enumerate(arrays)]


def module_of(*bodies, worker_scratch=0):
    steps = tuple(ir.Step('a "step"\n', tuple(body)) for body in bodies)
    return ir.Module("größe */", steps, (), (), ZERO, as_index(worker_scratch), ())


def build(module, machine):
    """A function of the module's arrays, which returns the number of the check that failed."""
    assert print_module(module).startswith("def ")
    module = legalise(module, machine)
    if machine.name.startswith("opencl"):
        return lambda arrays: launch(emit_opencl(module, machine), arrays)
    library = load_object(compile_ir(emit_llvm(module, machine), machine), ["tw_entry"])

    def call(arrays):
        pointers, scratch = np.array([array.ctypes.data for array in arrays]), np.zeros(1024, np.uint8)
        run_tasks = ctypes.cast(two_workers, ctypes.c_void_p).value
        frame = np.array([pointers.ctypes.data, 0, 0, scratch.ctypes.data, run_tasks, 0])
        return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library["tw_entry"])(frame.ctypes.data)

    return call


def launch(code, arrays):
    import pyopencl as cl
    import pyopencl.array

    from tilewright.runtime.opencl.devices import default_queue, device_for

    queue = default_queue(device_for(code.target))
    program = cl.Program(queue.context, code.source).build("-cl-fp32-correctly-rounded-divide-sqrt")
    *held, failure = [cl.array.to_device(queue, array) for array in (*arrays, np.zeros(1, np.int32))]
    for step in code.launches:
        arguments = [held[position].data for position in step.buffers] + [failure.data] * step.checks
        cl.Kernel(program, step.kernel)(queue, (1,), (1,), *arguments)
    for array, on_device in zip(arrays, held, strict=True):
        array[...] = on_device.get()
    return failure.get()[0]


def elementwise(function, inputs, lanes):
    """The module that stores each value of `function(*inputs)`, and its outputs."""
    i = temp(INT32)
    place = ir.apply("offset_mul", i, lanes)
    loaded = [temp(array.dtype, lanes) for array in inputs]
    values = function(*loaded)
    outputs = [np.zeros(inputs[0].size, value.dtype) for value in values]
    sources, targets = buffers_for(inputs, "input"), buffers_for(outputs, "output", len(inputs))
    body = [ir.Load(t, ir.Address(buffer, place)) for t, buffer in zip(loaded, sources, strict=True)]
    body += [ir.Store(ir.Address(buffer, place), value) for value, buffer in zip(values, targets, strict=True)]
    return module_of([ir.For(i, number(0), number(inputs[0].size // lanes), tuple(body))]), outputs


def evaluate(function, inputs, machine, lanes=None):
    lanes = lanes or (1 if machine.name.startswith("opencl") else 4)
    padded = [np.resize(array, -(-array.size // lanes) * lanes) for array in inputs]
    module, outputs = elementwise(function, padded, lanes)
    assert build(module, machine)(padded + outputs) == 0
    return [output[: inputs[0].size] for output in outputs]


def edge_values(dtype):
    if is_float(dtype):
        info = float_limits(dtype)
        sizes = [0, 0.1, 0.5, 1, 2.5, 7, 127.9, 255.5, 65519, 65520, 2**31, 2**32, 2**63, 2**64, np.inf]
        sizes += [info.max, info.smallest_subnormal, 1 + 2**-11 + 2**-40, 2**-25 + 2**-60]
        return np.array([np.nan, *sizes, *[-float(size) for size in sizes]]).astype(dtype)
    if dtype == BOOL:
        return np.array([False, True])
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, 100, -1, -2, -7, info.bits - 1, info.bits]).astype(dtype)
    return np.concatenate([small, np.array([info.min, info.min + 1, info.max], dtype)])


def assert_identical(actual, expected, label):
    np.testing.assert_array_equal(actual, expected, err_msg=str(label), strict=True)
    if is_float(actual.dtype):
        assert (np.isnan(actual) | (np.signbit(actual) == np.signbit(expected))).all(), label


BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "maximum": lambda a, b: np.where((b > a) | (b != b), b, a),
    "minimum": lambda a, b: np.where((b < a) | (b != b), b, a),
}
SHIFTS = {"shl": np.left_shift, "shr": np.right_shift}
ON_FLOATS = {"floor": np.floor, "ceil": np.ceil, "rint": np.rint, "sqrt": np.sqrt}
COMMON_DTYPES = ("int8", "int32", "uint16", "float16", "bfloat16", "float32")


def dtypes(names):
    return [pytest.param(DTYPES[n], id=n, marks=() if n in COMMON_DTYPES else pytest.mark.slow) for n in names]


@pytest.mark.parametrize("dtype", dtypes(name for name in DTYPES if name != "bool"))
def test_operations_have_numpys_meaning(dtype, machine):
    a, b = (grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    floats = is_float(dtype)
    binary = BINARY | ({"div": np.divide} if floats else SHIFTS)
    unary = {"neg": np.negative, "abs": np.abs} | (ON_FLOATS if floats else {"not": np.invert})
    cases = [(op, "ab") for op in binary] + [(op, "a") for op in unary]
    cases += [(op, args) for op in ("maximum", "minimum") for args in (("a", 0), (0, "a"), (3, "a"))]
    cases += [(op, ("a", k)) for op in ("floordiv", "mod", *(() if floats else SHIFTS)) for k in (0, 4, 7)]

    def apply_all(x, y):
        return [ir.apply(op, *[{"a": x, "b": y}.get(arg, arg) for arg in args]) for op, args in cases]

    for (op, args), actual in zip(cases, evaluate(apply_all, [a, b], machine), strict=True):
        operands = [a if arg == "a" else b if arg == "b" else np.full_like(a, arg) for arg in args]
        expected = (binary | unary)[op](*operands)
        if is_narrow_float(dtype) and op in ("floordiv", "mod"):
            expected = binary[op](*[operand.astype(np.float32) for operand in operands]).astype(dtype)
        assert_identical(actual, expected, (op, args))


@pytest.mark.parametrize("dtype", dtypes(DTYPES))
def test_casts_wrap_saturate_and_round_once(dtype, machine):
    x = edge_values(dtype)
    results = evaluate(lambda value: [cast(value, other) for other in DTYPES.values()], [x], machine)
    for other, actual in zip(DTYPES.values(), results, strict=True):
        expected = x.astype(other)
        if is_float(dtype) and other.kind in "iu":
            info = np.iinfo(other)
            clamped = [0 if math.isnan(v) else int(min(max(v, info.min), info.max)) for v in x.tolist()]
            expected = np.array(clamped, other)
        assert_identical(actual, expected, other)


def test_every_float16_converts_and_every_tie_rounds_to_even(machine):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    assert_identical(evaluate(lambda x: [Cast(x, FLOAT32)], [halves], machine)[0], halves.astype(np.float32), "widen")
    ties = (halves[:-1].astype(np.float64) + halves[1:]) / 2
    for wide in (ties.astype(np.float32), ties):
        near = np.concatenate([wide, np.nextafter(wide, np.inf), np.nextafter(wide, -np.inf)])
        (actual,) = evaluate(lambda x: [Cast(x, halves.dtype)], [near], machine)
        assert_identical(actual, near.astype(np.float16), wide.dtype)


def exact(op, *operands):
    function = np.vectorize(getattr(math, op)) if op.startswith("erf") else getattr(np, op)
    return function(*[x.astype(np.float64) for x in operands])


@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("op", ULP_BOUNDS)
@pytest.mark.parametrize("machine", ["cpu", "x86-64-v2"], indirect=True)
def test_vector_functions_keep_their_error_bounds(op, lanes, machine):
    spread = np.arange(0, 1 << 32, 40009).astype(np.uint32).view(np.float32)
    x = np.concatenate([edge_values(FLOAT32), spread, np.linspace(-110, 90, 50001, dtype=np.float32)])
    operands = [x, np.random.default_rng(0).permutation(x)] if op == "atan2" else [x]
    (actual,) = evaluate(lambda *values: [Call(op, values)], operands, machine, lanes)
    expected = exact(op, *operands)
    rounded = expected.astype(np.float32)
    special = ~np.isfinite(rounded) | (expected == 0) | np.isinf(x)
    assert_identical(actual[special], rounded[special], op)
    assert (abs(actual - expected) / np.spacing(abs(rounded)))[~special].max() <= ULP_BOUNDS[op]


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_library_functions(dtype, machine):
    x = np.array([0.1, 0.5, 1, 2, 30, 77.5], dtype)
    ops = ("exp", "log", "tanh", "erf", "sin", "cos")
    *results, power = evaluate(lambda v: [*[Call(op, (v,)) for op in ops], Call("pow", (v, v))], [x / 4], machine, 3)
    for op, actual in zip(ops, results, strict=True):
        np.testing.assert_allclose(actual, exact(op, x / 4), rtol=16 * np.finfo(dtype).eps)
    np.testing.assert_allclose(power, (x / 4) ** (x / 4), rtol=16 * np.finfo(dtype).eps)


def moves(dtype, random):
    """Masked and indexed loads and stores of many widths: the module, its arrays, and the expected output."""
    x, flags = np.arange(1, 101).astype(dtype), random.random(32) < 0.7
    flags[:3] = True, False, True
    places = random.permutation(32).astype(np.int32)
    cases = list(itertools.product((1, 3, 8, 13, 16), ("none", "off", "on", "constant", "vector", "indexed")))
    out, expected = np.full((2, len(cases), 2, 32), 99, dtype)
    source, flag_source, place_source = buffers_for([x, flags, places], "input")
    (result,) = buffers_for([out], "output", 3)
    body = []
    for row, (lanes, kind) in enumerate(cases):
        on = {"none": [True], "off": [False], "on": [True]}.get(kind, flags[:lanes]) * np.ones(lanes, bool)
        mask, base, where = temp(BOOL, 1 if kind in ("on", "off") else lanes), number(0), np.arange(lanes)
        body.append(ir.Load(mask, ir.Address(flag_source, number(kind == "off"))))
        if kind in ("none", "constant"):
            mask = None if kind == "none" else ir.Vector(tuple(const(flag, BOOL) for flag in on))
        if kind == "indexed":
            base, where = temp(INT32, lanes), places[:lanes]
            body.append(ir.Load(base, ir.Address(place_source, number(0))))
        value, start = temp(dtype, lanes), 16 + lanes % 2
        body.append(ir.Load(value, ir.Address(source, base, start, math.gcd(start, 16)), mask))
        body.append(ir.Store(ir.Address(result, number(64 * row), 0, 16), value))
        body.append(ir.Store(ir.Address(result, base, 64 * row + 32, 16), value, mask))
        expected[row, 0, :lanes] = np.where(on, x[start + where], 0)
        expected[row, 1, where[on]] = x[start + where[on]]
    return module_of(body), [x, flags, places, out], expected


@pytest.mark.parametrize("dtype", dtypes(["int8", "float16", "float32", "float64"]))
def test_masked_lanes_read_zero_and_write_nothing(dtype, machine):
    module, arrays, expected = moves(dtype, np.random.default_rng(0))
    build(module, machine)(arrays)
    np.testing.assert_array_equal(arrays[-1], expected)


@pytest.mark.parametrize("name", ["aarch64", "x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_other_cpus_need_no_helper_functions(name):
    machine = resolve_target(name)
    x = np.zeros(8)

    def conversions(value):
        half = Cast(value, DTYPES["float16"])
        return [Call("exp", (half,)), Call("maximum", (half, half)), Cast(half, FLOAT64), Cast(half, INT64)]

    for module in (elementwise(conversions, [x], 8)[0], moves(DTYPES["float16"], np.random.default_rng(0))[0]):
        assembly = compile_ir(emit_llvm(legalise(module, machine), machine), machine, assembly=True)
        assert "tw_entry" in assembly and "__trunc" not in assembly and "__extend" not in assembly


def test_shuffles_pick_from_any_mix_of_sources(machine):
    random = np.random.default_rng(1)
    x, out = np.arange(64, dtype=np.float32), np.zeros((30, 16), np.float32)
    (source,), (result,) = buffers_for([x], "input"), buffers_for([out], "output", 1)
    body, expected = [], np.zeros_like(out)
    for row in range(len(out)):
        parts = [temp(FLOAT32, int(lanes)) for lanes in random.choice([1, 1, 3, 8, 8], random.integers(1, 7))]
        starts = np.cumsum([0] + [part.lanes for part in parts]).tolist()
        picks = random.integers(starts[-1], size=random.choice([1, 5, 8, 16])).tolist()
        body += [ir.Load(part, ir.Address(source, number(start))) for part, start in zip(parts, starts, strict=False)]
        body.append(ir.Store(ir.Address(result, number(16 * row)), ir.Shuffle(tuple(parts), tuple(picks))))
        expected[row, : len(picks)] = picks
    build(module_of(body), machine)([x, out])
    np.testing.assert_array_equal(out, expected)


def test_parallel_loops_capture_values_scratch_and_checks():
    x, out = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    (source,), (result,) = buffers_for([x], "input"), buffers_for([out], "output", 1)
    own = ir.Buffer("own", INT32, as_index(1), "worker", ZERO)
    i, last, value, previous = (temp(INT32) for _ in range(4))
    body = (
        ir.Load(value, ir.Address(source, i)),
        ir.Check(ir.apply("lt", value, 0), 3),
        ir.Load(previous, ir.Address(own, number(0))),
        ir.Store(ir.Address(own, number(0)), value),
        ir.Store(ir.Address(result, i), ir.apply("add", previous, last)),
    )
    step = [ir.Load(last, ir.Address(source, number(7))), ir.For(i, number(0), number(8), body, parallel=True)]
    call = build(module_of(step, worker_scratch=64), resolve_target("cpu"))
    assert call([x, out]) == 0
    assert out.tolist() == [7, 7, 8, 9, 7, 11, 12, 13]
    assert call([-x, out]) == 3


def test_equal_steps_share_their_code(machine):
    arrays = [np.full(1, n, np.int32) for n in (5, 0, 0, 0)]
    steps = []
    for source, result in itertools.pairwise(buffers_for(arrays, "output")):
        value = temp(INT32, name=f"stage {len(steps)}")
        load = ir.Load(value, ir.Address(source, number(0)))
        check = ir.Check(ir.apply("eq", value, 20), 1)
        steps.append([load, check, ir.Store(ir.Address(result, number(0)), ir.apply("add", value, value))])
    module = module_of(*steps)
    assert build(module, machine)(arrays) == 1
    assert arrays[2] == 20
    if machine.name.startswith("opencl"):
        assert emit_opencl(module, machine).source.count("__kernel") == 1
    else:
        assert emit_llvm(module, machine).count("define internal") == 1


def test_an_unwritten_lane_that_becomes_an_index_or_a_divisor_reads_zero(machine):
    table, out = np.int32([40, 50]), np.zeros((2, 4), np.int32)
    (source,), (result,) = buffers_for([table], "input"), buffers_for([out], "output", 1)
    first, copy, moved = (ir.Buffer(name, INT32, as_index(4), "private", ZERO) for name in ("first", "copy", "moved"))
    held, index, found = (temp(INT32, 4) for _ in range(3))
    inside = ir.apply("and", ir.apply("le", 0, index), ir.apply("lt", index, 2))
    body = (
        *map(ir.Allocate, (first, copy, moved)),
        ir.Store(ir.Address(first, number(0)), number(1)),
        ir.Load(held, ir.Address(first, number(0))),
        ir.Store(ir.Address(copy, number(0)), held),
        ir.Load(index, ir.Address(copy, number(0))),
        ir.Load(found, ir.Address(source, index), inside),
        ir.Store(ir.Address(moved, number(0)), found),
        ir.Store(ir.Address(result, number(0)), found),
        ir.Store(ir.Address(result, number(4)), ir.apply("floordiv", 7, index)),
    )
    assert arrays_to_clear(body) == {first, copy}
    build(module_of(body), machine)([table, out])
    assert out.tolist() == [[50, 40, 40, 40], [7, 0, 0, 0]]


def test_literals_keep_their_digits_whatever_numpy_prints(opencl):
    module, _ = elementwise(lambda x: [ir.apply("mul", x, math.pi)], [np.zeros(1)], 1)
    with np.printoptions(legacy="1.13"):
        assert "3.141592653589793" in emit_opencl(module, resolve_target(opencl)).source


def test_float64_is_refused_on_a_device_without_it(opencl):
    device = dataclasses.replace(resolve_target(opencl), has_fp64=False)
    with pytest.raises(Error, match="has no float64"):
        emit_opencl(elementwise(lambda x: [x], [np.zeros(4)], 1)[0], device)
