// Kernels that try what NVIDIA's driver does not advertise. Each leaves 1 in `right` for every item if it works.

#ifdef LOCAL_BYTES
__kernel void probe(__global int *right) {
    __local int cells[LOCAL_BYTES / 4];
    const int item = get_local_id(0), items = get_local_size(0), count = LOCAL_BYTES / 4;
    for (int n = item; n < count; n += items) cells[n] = n;
    barrier(CLK_LOCAL_MEM_FENCE);
    int agrees = 1;
    for (int n = count - 1 - item; n >= 0; n -= items) agrees &= cells[n] == n;
    right[item] = agrees;
}
#endif

#ifdef ASYNC_COPIES
// `right` starts as sevens. Odd items copy no byte, which has to give zeros.
__kernel void probe(__global int *right) {
    __local int cells[128];
    const int item = get_local_id(0);
    cells[item] = -1;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2; cp.async.commit_group; cp.async.wait_group 0;"
                 :: "r"((uint)(ulong)(cells + item)), "l"(right + item), "r"(item % 2 ? 0 : 4) : "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    right[item] = cells[item ^ 1] == (item % 2 ? 7 : 0);
}
#endif

#ifdef WGMMA
// Ones, times a swizzled matrix whose column n holds n + 1 in its first eight terms and zeros in the rest.
__kernel void probe(__global int *right) {
    __local float columns[8 * 32] __attribute__((aligned(1024)));
    const int item = get_local_id(0);
    for (int at = item; at < 8 * 32; at += 128) columns[at ^ (at >> 3 & 28)] = at % 32 < 8 ? at / 32 + 1 : 0;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    const ulong descriptor = ((ulong)columns & 0x3FFFF) >> 4 | 0x4000004000010000UL;
    float a = 0, b = 0, c = 0, d = 0;
    asm volatile("\n//sm_90a wgmma.fence.sync.aligned;"
                 "\n//sm_90a wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 "
                 "{%0, %1, %2, %3}, {%4, %4, %4, %4}, %5, 1, 1, 1;"
                 "\n//sm_90a wgmma.commit_group.sync.aligned;"
                 "\n//sm_90a wgmma.wait_group.sync.aligned 0;\n"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "r"(as_uint(1.0f)), "l"(descriptor) : "memory");
    const float first = 8 * (item % 4 * 2 + 1);
    right[item] = a == first && b == first + 8 && c == first && d == first + 8;
}
#endif
