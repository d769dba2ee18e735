"""OpenCL kernels on pyopencl arrays."""

import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal
from pyopencl.array import Array

import tilewright as tw
from tests.handmade import data, mirror, mirror_artifact, mirrored
from tilewright.runtime import cache
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.memory import empty_aligned
from tilewright.runtime.opencl import devices, programs
from tilewright.runtime.opencl.arrays import Allocator, to_device

pytestmark = pytest.mark.usefixtures("opencl")

# The shape of a whole array, and the view of it that has shape (6, 5).
VIEWS = [
    ((6, 5), lambda a: a),
    ((8, 5), lambda a: a[2:]),
    ((8, 9), lambda a: a[1:7, 2:7]),
    ((6, 5), lambda a: a[::-1, ::-1]),
    ((5, 6), lambda a: a.T),
]


def changed_code(**fields):
    artifact = mirror_artifact("opencl")
    return Kernel(dataclasses.replace(artifact, code=dataclasses.replace(artifact.code, **fields)))


def test_device_arrays_give_device_arrays_that_chain():
    kernel, x = mirror("opencl"), to_device(data(5, 6).T.astype(">f4"))
    y = kernel(kernel(x))
    assert isinstance(y, Array) and y.queue == x.queue
    assert_array_equal((y + 1).get(), data(5, 6).T * 9 + 1)


def test_every_view_works_as_input_and_as_out():
    kernel = mirror("opencl")
    for source_shape, source in VIEWS:
        for sink_shape, sink in VIEWS:
            expected = np.zeros(sink_shape, np.float32)
            whole = to_device(expected)
            sink(expected)[...] = mirrored(source(data(*source_shape)))
            kernel(source(to_device(data(*source_shape))), out=sink(whole))
            assert_array_equal(whole.get(), expected)


def test_unaligned_and_broadcast_views():
    raw = to_device(np.concatenate([np.zeros(1, np.uint8), data(5).view(np.uint8)]))
    x = Array(raw.queue, (3, 5), np.float32, data=raw.base_data, offset=1, strides=(0, 4))
    assert_array_equal(mirror("opencl")(x).get(), mirrored(np.tile(data(5), (3, 1))))
    with pytest.raises(tw.Error, match="elements of out share their memory"):
        mirror("opencl")(data(3, 5), out=x)


def test_out_may_overlap_an_input():
    direct = "__kernel void flip(__global const float *x, __global float *out, long H, long W) {"
    direct += "if (!get_global_id(0)) for (long n = 0; n < H * W; n++) out[n] = 3 * x[n / W * W + W - 1 - n % W]; }"
    launch = dataclasses.replace(mirror_artifact("opencl").code.launches[0], buffers=(0, 1), checks=False)
    kernel, queue = changed_code(source=direct, launches=(launch,)), to_device(data(1)).queue
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 120)
    x = Array(queue, (6, 5), np.float32, data=buffer)
    kernel(x, out=to_device(data(6, 5)))  # the same layouts, apart
    for out in x, Array(queue, (6, 5), np.float32, data=buffer.get_sub_region(0, 120)):
        x.set(data(6, 5))
        assert_array_equal(kernel(x, out=out).get(), mirrored(data(6, 5)))


def test_buffers_over_host_memory_may_be_misaligned_and_overlap():
    @tw.op
    def double(x):
        return tw.compute(x.shape, lambda i: 2 * x[i])

    def over_host(first_byte):
        host = memory[first_byte : first_byte + 256]
        buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        return Array(queue, (64,), np.float32, data=buffer)

    wide = tw.Schedule().split("i", 4, into=["block", "lane"]).vectorize("lane")
    kernel, queue = tw.compile(double, data(64), target="opencl", schedule=wide), to_device(data(1)).queue
    memory = empty_aligned((1024,), np.dtype(np.uint8))
    for source, sink in (0, 512), (4, 512), (0, 513), (0, 16):  # the first call leaves a plan for the others
        x, out = over_host(source), over_host(sink)
        x.set(data(64))
        assert_array_equal(kernel(x, out=out).get(), 2 * data(64))


def test_buffer_flags_are_respected():
    kernel, x = mirror("opencl"), to_device(data(6, 5))
    read_only, write_only = (
        Array(x.queue, x.shape, x.dtype, data=cl.Buffer(x.context, flag | cl.mem_flags.COPY_HOST_PTR, hostbuf=x.get()))
        for flag in (cl.mem_flags.READ_ONLY, cl.mem_flags.WRITE_ONLY)
    )
    assert_array_equal(kernel(read_only, out=write_only).get(), mirrored(data(6, 5)))
    with pytest.raises(tw.Error, match="x is in a buffer that is WRITE_ONLY"):
        kernel(write_only, out=x)
    with pytest.raises(tw.Error, match="out is in a buffer that is READ_ONLY"):
        kernel(x, out=read_only)


def test_rounding_up_never_takes_an_allocation_past_the_limit():
    allocator = Allocator(to_device(data(1)).queue)
    allocator._limit = 4096
    assert allocator.buffer(4096).size == 4096


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"endian_little": False}, "big-endian"),
        ({"single_fp_config": cl.device_fp_config.INF_NAN}, "to nearest"),
        ({"extensions": "cl_khr_int64_base_atomics"}, "64-bit integers"),
        ({"platform": SimpleNamespace(name="Portable Computing Language"), "version": "x86_64-gnu-generic"}, "older"),
    ],
)
def test_a_device_that_would_compute_otherwise_is_refused(changes, message):
    sound = {"name": "chip", "endian_little": True, "single_fp_config": 0xFF, "profile": "EMBEDDED_PROFILE"}
    sound |= {"extensions": "cl_khr_icd cles_khr_int64", "platform": SimpleNamespace(name="maker")}
    devices.require_usable(SimpleNamespace(**sound))
    with pytest.raises(tw.Error, match=message):
        devices.require_usable(SimpleNamespace(**sound | changes))


def test_host_and_device_arrays_mix():
    kernel, x = mirror("opencl"), data(6, 5)
    assert_array_equal(kernel(to_device(x), out=np.empty_like(x)), mirrored(x))
    assert_array_equal(kernel(x, out=to_device(x)).get(), mirrored(x))


def test_empty_device_arrays():
    kernel, x = mirror("opencl"), to_device(data(0, 5))
    assert kernel(x).shape == kernel(x, out=x).shape == (0, 5)


@pytest.mark.parametrize("properties", [0, cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE])
def test_it_runs_on_the_arrays_own_queue_and_context(properties):
    queue = cl.CommandQueue(cl.Context([devices.find_device()]), properties=properties)
    kernel, x = mirror("opencl"), cl.array.to_device(queue, data(60, 50))
    y = kernel(kernel(x))
    assert y.queue == queue
    assert_array_equal(y.get(), data(60, 50) * 9)
    with pytest.raises(tw.Error, match="out is in another OpenCL context"):
        kernel(x, out=to_device(data(60, 50)))


def test_calls_do_not_wait_for_the_device():
    code = mirror_artifact("opencl").code
    kernel = changed_code(
        source=code.source.replace("__global int *failed, ", "").replace("*failed = 1", ""),
        launches=(dataclasses.replace(code.launches[0], checks=False), code.launches[1]),
    )
    x, out = to_device(data(6, 5)), to_device(data(6, 5))
    gate = cl.UserEvent(x.context)
    x.events.append(gate)
    caller = threading.Thread(target=lambda: [kernel(x, out=out) for _ in range(30)])
    caller.start()
    caller.join(60)
    returned = not caller.is_alive()
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert returned
    assert_array_equal(out.get(), mirrored(data(6, 5)))


def test_constants_in_images():
    assert_array_equal(Kernel(mirror_artifact("opencl", image=True))(data(6, 5)), mirrored(data(6, 5)))


def test_refusals():
    x = to_device(data(6, 5))
    with pytest.raises(tw.Error, match="x is on an OpenCL device"):
        mirror("cpu")(x)
    kernel = mirror("opencl")
    kernel(to_device(data(600, 5)))
    with pytest.raises(tw.Error, match="x reaches outside its buffer"):
        kernel(Array(x.queue, (600, 5), np.float32, data=x.base_data))
    with pytest.raises(tw.Error, match="unsupported dtype 'complex64'"):
        to_device(np.zeros(3, np.complex64))
    with pytest.raises(tw.Error, match="not an OpenCL device"):
        to_device(data(1), "cpu")


def test_code_beyond_the_device_is_refused():
    launch = dataclasses.replace(mirror_artifact("opencl").code.launches[0], group_size=2**20)
    with pytest.raises(tw.Error, match="work-groups of 1048576 are more than"):
        changed_code(launches=(launch,))(data(2, 2))
    with pytest.raises(tw.Error, match="cannot build this kernel"):
        changed_code(source="__kernel void flip(unknown_type x) {}")(data(2, 2))


@pytest.mark.slow
def test_binaries_are_cached_and_damaged_ones_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(programs, "is_pocl", lambda device: False)
    stored, store = [], cache.store_bytes
    monkeypatch.setattr(cache, "store_bytes", lambda key, binary: stored.append(store(key, binary)))
    for damage, builds in (False, 1), (True, 1), (False, 2):
        programs.build_program.cache_clear()
        assert_array_equal(mirror("opencl")(data(6, 5)), mirrored(data(6, 5)))
        assert len(stored) == builds
        if damage:
            (entry,) = (tmp_path / "kernels").iterdir()
            entry.write_bytes(entry.read_bytes()[:-100])
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-fast-relaxed-math")
    programs.build_program.cache_clear()
    mirror("opencl")(data(6, 5))
    programs.build_program.cache_clear()
    assert len(stored) == 3


def test_an_empty_host_result_still_waits_for_the_work_before_it():
    empty = to_device(np.zeros(0, np.float32))
    work = cl.UserEvent(empty.context)
    threading.Timer(0.1, work.set_status, [cl.command_execution_status.COMPLETE]).start()
    Allocator(empty.queue).download(empty, np.zeros(0, np.float32), [work])
    assert work.command_execution_status == cl.command_execution_status.COMPLETE
