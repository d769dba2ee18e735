/* The first OpenCL device, a context and a queue. */
static cl_device_id device;
static cl_context context;
static cl_command_queue queue;

static void open_queue(void) {
    cl_platform_id platform;
    CHECK(clGetPlatformIDs(1, &platform, NULL) == CL_SUCCESS);
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL) == CL_SUCCESS);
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
