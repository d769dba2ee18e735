"""Exported kernels of every operator family, run from C and compared with the reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.c_programs import FOREIGN, build_and_run
from tilewright import ops
from tilewright.export import export
from tilewright.runtime.kernel import artifact_of
from tilewright.runtime.sizes import solve_sizes

random = np.random.default_rng(7)


def floats(*shape):
    return random.standard_normal(shape).astype(np.float32)


@tw.op
def recurrences(x):
    """A scan, and a sum whose length is loaded."""
    smooth = tw.scan(x.shape, lambda prev, n, c, y, i: prev[n, c, y] / 2 + x[n, c, y, i])

    def total(*at):
        return tw.sum(lambda r: smooth.get((*at[:3], r)), tw.abs(3 * x[at]).astype("int32"))

    return tw.compute(x.shape, total)


# An op, its inputs, its constants and its attributes. Axes 0, 2 and 3 of the inputs can be symbolic.
CASES = [
    (
        ops.deconv2d,
        [floats(2, 5, 6, 19)],
        [floats(5, 7, 3, 3), floats(7)],
        {"stride": 2, "padding": 1, "activation": "relu"},
    ),
    (ops.max_pool2d, [floats(2, 3, 9, 21)], [], {"kernel": 3, "stride": 2, "return_indices": True}),
    (ops.avg_pool2d, [floats(2, 3, 9, 21).astype(np.float16)], [], {"kernel": 2, "stride": 2}),
    (
        ops.max_unpool2d,
        list(ops.max_pool2d.reference(floats(1, 2, 8, 18), kernel=2, stride=2, return_indices=True)),
        [],
        {"kernel": 2, "stride": 2},
    ),
    (ops.images2neibs, [floats(1, 3, 7, 20)], [], {"kernel": 3, "padding": 1}),
    (ops.upsample2d, [random.integers(0, 256, (1, 3, 5, 37), np.uint8)], [], {"scale": 2}),
    (ops.upsample2d, [floats(1, 2, 5, 18)], [], {"scale": 2, "mode": "bilinear"}),
    (recurrences, [floats(1, 2, 5, 18)], [], {}),
]

PRELUDE = """
static void *contents(const char *path, size_t bytes) {
    void *data = malloc(bytes);
    FILE *file = fopen(path, "rb");
    CHECK(fread(data, 1, bytes, file) == bytes && !fclose(file));
    return data;
}

static void keep(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    CHECK(fwrite(data, 1, bytes, file) == bytes && !fclose(file));
}
"""


def listed(*groups):
    return ", ".join(str(item) for group in groups for item in group)


def widened(array):
    """`array` in rows that are longer than it needs, and its strides there."""
    wide = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 3)])
    return wide, f"(const int64_t[]){{{listed(stride // array.itemsize for stride in wide.strides)}}}"


def calls_in_c(folder, name, inputs, outputs, sizes, opencl):
    """Statements that read `inputs` from files, run the kernel, and write its outputs to NAME.dense.N.

    On a CPU they also run it on views of the inputs, and write NAME.views.N.
    """
    lines, arrays = [], [f"a{n}" for n in range(len(inputs) + len(outputs))]
    for n, array in enumerate([*inputs, *(np.full_like(out, 77) for out in outputs)]):
        array.tofile(folder / f"{name}.{n}")
        lines.append(f'void *a{n} = contents("{name}.{n}", {array.nbytes});')
    shapes = [f"shape{n}" for n in range(len(outputs))]
    lines += [f"int64_t {shape}[16];" for shape in shapes]
    lines.append(f"CHECK({name}_output_shapes({listed(shapes, sizes)}) == 0);")
    lines += [f"CHECK(shape{n}[{a}] == {e});" for n, out in enumerate(outputs) for a, e in enumerate(out.shape)]
    written = list(enumerate(outputs, len(inputs)))
    if opencl:
        lines += [f"cl_mem b{n} = upload(a{n}, {array.nbytes});" for n, array in enumerate([*inputs, *outputs])]
        lines += [f"{name}_program *program;", f"CHECK({name}_create(context, device, &program) == 0);"]
        lines.append(f"CHECK({name}(program, queue, {listed((f'b{n}' for n in range(len(arrays))), sizes)}) == 0);")
        lines += [f"download(b{n}, a{n}, {out.nbytes});" for n, out in written] + [f"{name}_release(program);"]
        return lines + [f'keep("{name}.dense.{n}", a{n}, {out.nbytes});' for n, out in written]
    lines.append(f"CHECK({name}({listed(arrays, sizes)}) == 0);")
    lines += [f'keep("{name}.dense.{n}", a{n}, {out.nbytes}); memset(a{n}, 77, {out.nbytes});' for n, out in written]
    views = []
    for n, (wide, strides) in enumerate(map(widened, inputs)):
        wide.tofile(folder / f"{name}.wide.{n}")
        views += [f'contents("{name}.wide.{n}", {wide.nbytes})', strides]
    views += [f"a{n}, NULL" for n, _ in written]
    lines.append(f"CHECK({name}_strided({listed(views, sizes)}, NULL) == 0);")
    return lines + [f'keep("{name}.views.{n}", a{n}, {out.nbytes});' for n, out in written]


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("name", ["cpu", FOREIGN, "opencl"])
def test_all_families_in_one_c_program(tmp_path, request, name, symbolic):
    opencl = name == "opencl" and request.getfixturevalue("opencl")
    includes, body, expected = ['#include "check.h"'], ["open_queue();"] * bool(opencl), {}
    for number, (op, inputs, constants, attributes) in enumerate(CASES):
        specs = [tw.spec(("N", x.shape[1], "H", "W") if symbolic else x.shape, x.dtype) for x in inputs]
        kernel = tw.compile(op, *specs, *map(tw.const, constants), target=name, **attributes)
        function = f"{kernel.name}_{number}"
        kernel.save(tmp_path / "kernel.twk")
        export(tmp_path / "kernel.twk", tmp_path, function)
        outputs = op.reference(*inputs, *constants, **attributes)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        shapes = [x.shape for x in (*inputs, *outputs)]
        sizes = solve_sizes(artifact_of(kernel).signature, shapes, ()).values.values()
        includes.append(f'#include "{function}.h"')
        body += ["{", *calls_in_c(tmp_path, function, inputs, outputs, sizes, opencl), "}"]
        for kind in ["dense"] if opencl else ["dense", "views"]:
            expected |= {f"{function}.{kind}.{n}": out for n, out in enumerate(outputs, len(inputs))}
    includes += ['#include "opencl_queue.h"'] * bool(opencl)
    (tmp_path / "main.c").write_text("\n".join([*includes, PRELUDE, "int main(void) {", *body, "return 0;", "}", ""]))
    build_and_run(tmp_path, tmp_path / "main.c", name)
    for file, want in expected.items():
        got = np.fromfile(tmp_path / file, want.dtype).reshape(want.shape)
        if want.dtype.kind == "f":
            tolerance = 1e-3 if want.dtype == np.float16 else 1e-5
            assert_allclose(got, want, tolerance, tolerance, err_msg=file)
        else:
            assert_array_equal(got, want, err_msg=file)
