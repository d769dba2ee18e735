/* Exported host code, on a device that says it has the embedded profile and EXTENSIONS. */
#include "check.h"
#include "extensions.h"
#include "mirror.h"
#include "opencl_queue.h"

static cl_int embedded_info(cl_device_id asked, cl_device_info what, size_t room, void *answer, size_t *bytes) {
    const char *text = what == CL_DEVICE_PROFILE ? "EMBEDDED_PROFILE" : what == CL_DEVICE_EXTENSIONS ? EXTENSIONS : NULL;
    if (!text) return clGetDeviceInfo(asked, what, room, answer, bytes);
    CHECK(!answer || room > strlen(text));
    if (answer) strcpy(answer, text);
    if (bytes) *bytes = strlen(text) + 1;
    return CL_SUCCESS;
}

#define clGetDeviceInfo embedded_info
#include "mirror.inc"

int main(void) {
    mirror_program *program;
    (void)upload, (void)download;
    open_queue();
    const int status = mirror_create(context, device, &program);
    return puts(status == CL_INVALID_DEVICE ? "refused" : status ? mirror_error(status) : "built") < 0;
}
