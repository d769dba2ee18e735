/* The first GPU or else the first OpenCL device, a context and a queue. */
static cl_device_id device;
static cl_context context;
static cl_command_queue queue;

static void open_queue(void) {
    cl_platform_id platforms[16];
    cl_uint count = 0;
    CHECK(clGetPlatformIDs(16, platforms, &count) == CL_SUCCESS);
    for (cl_uint n = 0; n < count && n < 16 && !device; n++)
        if (clGetDeviceIDs(platforms[n], CL_DEVICE_TYPE_GPU, 1, &device, NULL) != CL_SUCCESS) device = NULL;
    if (!device) CHECK(clGetDeviceIDs(platforms[0], CL_DEVICE_TYPE_ALL, 1, &device, NULL) == CL_SUCCESS);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    CHECK(queue);
}

static cl_mem upload(void *data, size_t bytes) {
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR, bytes, data, NULL);
    CHECK(buffer);
    return buffer;
}

static void download(cl_mem buffer, void *data, size_t bytes) {
    CHECK(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, bytes, data, 0, NULL, NULL) == CL_SUCCESS);
}
