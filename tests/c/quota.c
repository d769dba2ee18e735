/* How many workers exported code takes on a machine of 64 CPUs, whose /proc and /sys are in the current folder. */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <stdlib.h>

#include "check.h"
#include "mirror.h"

int sched_getaffinity(int process, size_t bytes, void *mask) {
    (void)process;
    memset(mask, 0, bytes);
    memset(mask, 255, 8);
    return 0;
}

FILE *fopen(const char *path, const char *mode) {
    const int file = open(path + 1, O_RDONLY);
    return file < 0 ? NULL : fdopen(file, mode);
}

int main(void) {
    size_t usual, bytes;
    unsetenv("TILEWRIGHT_NUM_THREADS");
    CHECK(mirror_scratch_bytes(&usual, 0, 4, 100) == 0);
    for (int workers = 1; workers <= 64; workers++)
        if (mirror_scratch_bytes(&bytes, workers, 4, 100) == 0 && bytes == usual) printf("%d workers\n", workers);
    return 0;
}
