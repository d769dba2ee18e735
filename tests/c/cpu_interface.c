/* Everything that a CPU header promises, on two exports of the kernel in handmade.py. Needs TILEWRIGHT_NUM_THREADS=3. */
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "mirror.h"
#include "twin.h"

enum { ROWS = 40, COLUMNS = 7, WIDE = 16 };
static float x[ROWS * COLUMNS];

static int is_mirrored(const float *out) {
    for (int n = 0; n < ROWS * COLUMNS; n++)
        if (out[n] != 3 * x[n / COLUMNS * COLUMNS + COLUMNS - 1 - n % COLUMNS]) return 0;
    return 1;
}

static int threads(void) {
    int entries = 0;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) entries++;
    closedir(tasks);
    return entries - 2;
}

static void backwards(void *pool, tilewright_task task, void *closure, int64_t count) {
    for (int64_t n = count - 1; n >= 0; n--, ++*(int *)pool) task(closure, n, n + 1, n % 5);
}

static void own_threads_and_memory(void) {
    float out[ROWS * COLUMNS];
    int tasks = 0, before = threads();
    tilewright_context context = {backwards, &tasks, 5, NULL, 0};
    CHECK(mirror_scratch_bytes(&context.scratch_bytes, 5, ROWS, COLUMNS) == 0);
    char *memory = (char *)calloc(context.scratch_bytes + 1, 1);
    context.scratch = memory + 1;
    CHECK(mirror_strided(x, NULL, out, NULL, ROWS, COLUMNS, &context) == 0 && is_mirrored(out));
    CHECK(tasks == ROWS && threads() == before);
    int used = 0;
    for (size_t n = 0; n <= context.scratch_bytes; n++) used |= memory[n];
    CHECK(used);
    context.scratch_bytes--;
    CHECK(mirror_strided(x, NULL, out, NULL, ROWS, COLUMNS, &context) == TILEWRIGHT_BAD_CONTEXT);
    context.scratch = NULL;
    context.scratch_bytes = 0;
    context.workers = 0;
    CHECK(mirror_strided(x, NULL, out, NULL, ROWS, COLUMNS, &context) == TILEWRIGHT_BAD_CONTEXT);
    context.workers = (int64_t)1 << 50;
    CHECK(mirror_strided(x, NULL, out, NULL, ROWS, COLUMNS, &context) == TILEWRIGHT_NO_MEMORY);
    free(memory);
}

static void one_pool(void) {
    float out[ROWS * COLUMNS];
    CHECK(mirror(x, out, ROWS, COLUMNS) == 0 && is_mirrored(out));
    int before = threads(), status;
    memset(out, 0, sizeof out);
    CHECK(twin(x, out, ROWS, COLUMNS) == 0 && is_mirrored(out) && threads() == before && before >= 3);
    if (getenv("EMULATED")) return; /* qemu cannot start threads in the child of a threaded process */
    if (!fork()) _exit(!(twin(x, out, ROWS, COLUMNS) == 0 && is_mirrored(out) && threads() == 3));
    CHECK(wait(&status) > 0 && status == 0);
}

static void *call_often(void *unused) {
    for (int n = 0; n < 300; n++) {
        float out[ROWS * COLUMNS] = {0};
        CHECK((n % 2 ? mirror : twin)(x, out, ROWS, COLUMNS) == 0 && is_mirrored(out));
    }
    return unused;
}

static void many_callers(void) {
    pthread_t callers[8];
    for (int n = 0; n < 8; n++) CHECK(pthread_create(&callers[n], NULL, call_often, NULL) == 0);
    for (int n = 0; n < 8; n++) pthread_join(callers[n], NULL);
}

static void views(void) {
    static float whole[ROWS][WIDE];
    const int64_t down[] = {WIDE, 1}, up[] = {-WIDE, 1}, sparse[] = {WIDE, 2}, still[] = {0, 1};
    for (int i = 0; i < ROWS; i++) memcpy(whole[i], x + i * COLUMNS, sizeof(float) * COLUMNS);
    CHECK(mirror_strided(&whole[ROWS - 1][0], up, &whole[0][8], down, ROWS, COLUMNS, NULL) == 0);
    for (int i = 0; i < ROWS; i++)
        CHECK(whole[i][8] == 3 * whole[ROWS - 1 - i][COLUMNS - 1] && whole[i][7] == 0 && whole[i][15] == 0);
    CHECK(mirror_strided(x, still, &whole[0][8], down, ROWS, COLUMNS, NULL) == 0 && whole[9][14] == 3 * x[0]);
    CHECK(mirror_strided(x, NULL, &whole[0][0], sparse, ROWS, COLUMNS, NULL) == TILEWRIGHT_BAD_STRIDES);
    CHECK(mirror_strided(x, NULL, &whole[0][0], still, ROWS, COLUMNS, NULL) == TILEWRIGHT_BAD_STRIDES);
    CHECK(mirror_strided(&whole[0][0], down, &whole[0][3], down, ROWS, COLUMNS, NULL) == TILEWRIGHT_OVERLAP);
}

static void refusals(void) {
    float out[ROWS * COLUMNS] = {0};
    int64_t shape[2] = {0, 0};
    CHECK(mirror_output_shapes(shape, 5, 6) == 0 && shape[0] == 5 && shape[1] == 6);
    CHECK(mirror_output_shapes(NULL, 5, 6) == 0 && mirror_output_shapes(shape, -5, 6) == TILEWRIGHT_BAD_SIZE);
    CHECK(mirror_scratch_bytes(NULL, 1, 5, 6) == TILEWRIGHT_BAD_POINTER);
    CHECK(mirror(NULL, NULL, 0, COLUMNS) == 0);
    CHECK(mirror(NULL, out, ROWS, COLUMNS) == TILEWRIGHT_BAD_POINTER);
    CHECK(mirror((const float *)((const char *)x + 1), out, 1, 1) == TILEWRIGHT_BAD_POINTER);
    CHECK(mirror(x, out, ROWS, -1) == TILEWRIGHT_BAD_SIZE && mirror(x, out, INT64_MIN, 1) == TILEWRIGHT_BAD_SIZE);
    CHECK(mirror(x, out, (int64_t)1 << 48, 999999) == TILEWRIGHT_BAD_SIZE);
    CHECK(mirror(out, out + 1, 2, 2) == TILEWRIGHT_OVERLAP);
    CHECK(strstr(mirror_error(mirror(x, out, 0, 1000000)), "rows are too long"));
    for (int n = 0; n < ROWS * COLUMNS; n++) CHECK(out[n] == 0);
    x[100] = 13;
    CHECK(!strcmp(mirror_error(mirror(x, out, ROWS, COLUMNS)), "x holds a 13"));
    CHECK(!strcmp(mirror_error(-7), "unknown status"));
}

int main(void) {
    float out[1];
    for (int n = 0; n < ROWS * COLUMNS; n++) x[n] = 100.0f + n;
    if (mirror(x, out, 1, 1) == TILEWRIGHT_UNSUPPORTED_CPU) return puts(mirror_error(TILEWRIGHT_UNSUPPORTED_CPU)) < 0;
    own_threads_and_memory();
    one_pool();
    many_callers();
    views();
    refusals();
    return puts("passed") < 0;
}
