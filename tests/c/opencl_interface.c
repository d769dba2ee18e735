/* Everything that an OpenCL header promises, on the kernel in handmade.py. */
#include "check.h"
#include "mirror.h"
#include "opencl_queue.h"

static cl_mem over_host(float *row) { return clCreateBuffer(context, CL_MEM_USE_HOST_PTR, 5 * sizeof *row, row, NULL); }

/* A write that is held back must still come before the call, and the read after it. */
static void check_order(mirror_program *program, cl_mem x, cl_mem out) {
    const float late[5] = {1, 2, 3, 4, 5};
    float results[5];
    cl_command_queue unordered = clCreateCommandQueue(context, device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
    if (!unordered) return;
    cl_mem large = clCreateBuffer(context, CL_MEM_READ_WRITE, 1 << 26, NULL, NULL);
    cl_event slow;
    CHECK(clEnqueueFillBuffer(unordered, large, late, 4, 0, 1 << 26, 0, NULL, &slow) == CL_SUCCESS);
    CHECK(clEnqueueWriteBuffer(unordered, x, CL_FALSE, 0, sizeof late, late, 1, &slow, NULL) == CL_SUCCESS);
    CHECK(mirror(program, unordered, x, out, 1, 5) == 0);
    CHECK(clEnqueueReadBuffer(unordered, out, CL_TRUE, 0, sizeof results, results, 0, NULL, NULL) == CL_SUCCESS);
    CHECK(results[0] == 15 && results[4] == 3);
}

int main(void) {
    float values[600], results[600];
    int64_t shape[2];
    mirror_program *program;
    for (int n = 0; n < 600; n++) values[n] = 100.0f + n;
    values[599] = 13;
    open_queue();
    cl_mem x = upload(values, sizeof values), out = upload(values, sizeof values);
    CHECK(mirror_create(context, device, &program) == 0);
    CHECK(strstr(mirror_error(mirror(program, queue, x, out, 2, 300)), "x holds a 13"));
    for (int rows = 1; rows < 100; rows *= 7) {
        CHECK(mirror(program, queue, x, out, rows, 5) == 0);
        download(out, results, sizeof results);
        for (int n = 0; n < rows * 5; n++) CHECK(results[n] == 3 * values[n / 5 * 5 + 4 - n % 5]);
    }
    CHECK(mirror_output_shapes(shape, 4, 9) == 0 && shape[0] == 4 && shape[1] == 9);
    CHECK(mirror(program, queue, NULL, NULL, 0, 5) == 0);
    CHECK(mirror(NULL, queue, x, out, 1, 5) == TILEWRIGHT_BAD_POINTER);
    CHECK(mirror(program, queue, x, NULL, 1, 5) == TILEWRIGHT_BAD_POINTER);
    CHECK(mirror(program, queue, x, out, -1, 5) == TILEWRIGHT_BAD_SIZE);
    CHECK(mirror(program, queue, x, out, (int64_t)1 << 48, 999999) == TILEWRIGHT_BAD_SIZE);
    CHECK(mirror(program, queue, x, out, 601, 1) == TILEWRIGHT_SMALL_BUFFER);
    CHECK(mirror(program, queue, x, x, 1, 5) == TILEWRIGHT_OVERLAP);
    CHECK(strstr(mirror_error(mirror(program, queue, x, out, 0, 1000000)), "rows are too long"));
    cl_mem constant = clCreateBuffer(context, CL_MEM_READ_ONLY, 20, NULL, NULL);
    CHECK(mirror(program, queue, x, constant, 1, 5) == TILEWRIGHT_BAD_POINTER);
    CHECK(mirror(program, queue, clCreateBuffer(context, CL_MEM_WRITE_ONLY, 20, NULL, NULL), out, 1, 5) == TILEWRIGHT_BAD_POINTER);
    float *aligned = values + -(uintptr_t)values % 16 / sizeof(float);
    CHECK(mirror(program, queue, over_host(aligned + 1), out, 1, 5) == TILEWRIGHT_BAD_POINTER);
    CHECK(mirror(program, queue, over_host(aligned), over_host(aligned + 4), 1, 5) == TILEWRIGHT_OVERLAP);
    CHECK(mirror(program, queue, over_host(aligned), over_host(aligned + 8), 1, 5) == 0);
    check_order(program, x, out);
    mirror_release(program);
    mirror_release(NULL);
    return puts("passed") < 0;
}
