"""Kernels written by hand to the runtime's contract, so that it is tested apart from the compiler."""

import functools

import numpy as np

from tilewright.dsl.conditions import less
from tilewright.dsl.index import ZERO, as_index, ceil_div, size_var
from tilewright.dsl.spec import spec
from tilewright.dsl.tensors import Requirement
from tilewright.runtime.artifact import Artifact, CpuCode, Launch, OpenClCode, Signature
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.llvm import compile_ir
from tilewright.runtime.target_names import resolve_target
from tilewright.runtime.targets import CpuTarget

H, W = size_var("H").index, size_var("W").index
GAIN = 3
FAILURE = "x holds a 13"

# out[i, j] = x[i, W - 1 - j] * gain. Each row passes through the worker's scratch, and a 13 in x fails the call.
MIRROR_IR = """
define internal void @rows(ptr %closure, i64 %begin, i64 %end, i64 %worker) {
entry:
  %pair = load [2 x ptr], ptr %closure
  %frame.at = extractvalue [2 x ptr] %pair, 0
  %status = extractvalue [2 x ptr] %pair, 1
  %frame = load [6 x ptr], ptr %frame.at
  %buffers.at = extractvalue [6 x ptr] %frame, 0
  %sizes.at = extractvalue [6 x ptr] %frame, 1
  %strides.at = extractvalue [6 x ptr] %frame, 2
  %scratch = extractvalue [6 x ptr] %frame, 3
  %buffers = load [3 x ptr], ptr %buffers.at
  %x = extractvalue [3 x ptr] %buffers, 0
  %out = extractvalue [3 x ptr] %buffers, 1
  %gain.at = extractvalue [3 x ptr] %buffers, 2
  %gain = load float, ptr %gain.at
  %sizes = load [2 x i64], ptr %sizes.at
  %w = extractvalue [2 x i64] %sizes, 1
  STRIDES
  %slot = mul i64 %worker, %w
  %row = getelementptr [16 x float], ptr %scratch, i64 %slot
  br label %next
next:
  %i = phi i64 [%begin, %entry], [%i.next, %drain]
  %i.next = add i64 %i, 1
  %from = mul i64 %i, %x.stride
  %to = mul i64 %i, %out.stride
  %more = icmp slt i64 %i, %end
  br i1 %more, label %fill, label %done
fill:
  %j = phi i64 [0, %next], [%j.next, %keep]
  %j.next = add i64 %j, 1
  %filling = icmp slt i64 %j, %w
  br i1 %filling, label %read, label %drain
read:
  %source = add i64 %from, %j
  %source.at = getelementptr float, ptr %x, i64 %source
  %value = load float, ptr %source.at
  %unlucky = fcmp oeq float %value, 13.0
  br i1 %unlucky, label %fail, label %keep
keep:
  %mirrored = sub i64 %w, %j.next
  %kept.at = getelementptr float, ptr %row, i64 %mirrored
  store float %value, ptr %kept.at
  br label %fill
drain:
  %k = phi i64 [0, %fill], [%k.next, %write]
  %k.next = add i64 %k, 1
  %draining = icmp slt i64 %k, %w
  br i1 %draining, label %write, label %next
write:
  %held.at = getelementptr float, ptr %row, i64 %k
  %held = load float, ptr %held.at
  %scaled = fmul float %held, %gain
  %sink = add i64 %to, %k
  %sink.at = getelementptr float, ptr %out, i64 %sink
  store float %scaled, ptr %sink.at
  br label %drain
fail:
  store atomic i32 1, ptr %status monotonic, align 4
  br label %done
done:
  ret void
}

define i32 @tw_entry(ptr %frame.at) {
  %status = alloca i32
  %closure = alloca [2 x ptr]
  store i32 0, ptr %status
  store ptr %frame.at, ptr %closure
  %second = getelementptr ptr, ptr %closure, i64 1
  store ptr %status, ptr %second
  %frame = load [6 x ptr], ptr %frame.at
  %sizes.at = extractvalue [6 x ptr] %frame, 1
  %parallel_for = extractvalue [6 x ptr] %frame, 4
  %pool = extractvalue [6 x ptr] %frame, 5
  %h = load i64, ptr %sizes.at
  call void %parallel_for(ptr %pool, ptr @rows, ptr %closure, i64 %h)
  %result = load i32, ptr %status
  ret i32 %result
}
"""
DENSE_STRIDES = "%x.stride = add i64 %w, 0\n%out.stride = add i64 %w, 0"
GIVEN_STRIDES = """%strides = load [4 x i64], ptr %strides.at
%x.stride = extractvalue [4 x i64] %strides, 0
%out.stride = extractvalue [4 x i64] %strides, 2"""

MIRROR_OPENCL = """
__kernel void flip(__global const float *x, __global float *flipped, __global int *failed, long H, long W) {
    long n = get_global_id(0);
    if (n >= H * W) return;
    if (x[n] == 13.0f) *failed = 1;
    flipped[n / W * W + W - 1 - n % W] = x[n];
}
__kernel void scale(__global const float *flipped, GAIN_TYPE gain, __global float *out, long H, long W) {
    long n = get_global_id(0);
    if (n < H * W) out[n] = flipped[n] * GAIN_VALUE;
}
"""


def data(*shape):
    return np.arange(100, 100 + np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def mirrored(x):
    return x[:, ::-1] * np.float32(GAIN)


def _opencl_code(target, image):
    source = MIRROR_OPENCL.replace("GAIN_TYPE", "__read_only image2d_t" if image else "__global const float *")
    source = source.replace("GAIN_VALUE", "read_imagef(gain, (int2)(0, 0)).x" if image else "gain[0]")
    groups = ceil_div(H * W, 32)
    launches = Launch("flip", (0, 3), True, groups, 32), Launch("scale", (3, 2, 1), False, groups, 32)
    return OpenClCode(target, source, launches, (H * W * 4,), frozenset({0} if image else ()))


@functools.cache
def mirror_artifact(target_name="cpu", *, strided=False, image=False):
    target = resolve_target(target_name)
    if isinstance(target, CpuTarget):
        text = MIRROR_IR.replace("STRIDES", GIVEN_STRIDES if strided else DENSE_STRIDES)
        code = CpuCode(target, strided, compile_ir(text, target), ZERO, W * 64, text)
    else:
        code = _opencl_code(target, image)
    signature = Signature(
        name="mirror",
        input_names=("x",),
        inputs=(spec((H, W)),),
        output_names=("out",),
        outputs=(spec((H, W)),),
        returns_tuple=False,
        sizes=(H.atom, W.atom),
        requirements=(Requirement(less(W, as_index(1_000_000)), "rows are too long"),),
        attributes={"stride": (2, 1), "activation": None, "layout": "NCHW", "alpha": 0.5},
    )
    gain = np.full((1, 1, 4), GAIN, np.float32)
    return Artifact(signature, code, (gain,), (FAILURE,), "version = 1\n", "written by hand", {"loops": "for i in H"})


def mirror(target="cpu"):
    return Kernel(mirror_artifact(target), strided=lambda: mirror_artifact(target, strided=True))
