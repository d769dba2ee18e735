/* Gives a fuzzed kernel its arguments from the command line. Each array lies in a file, between two guard pages. */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

enum { MOST_ARRAYS = 64, MOST_AXES = 16 };

static void *arrays[MOST_ARRAYS];
static int64_t strides[MOST_ARRAYS][MOST_AXES], sizes[MOST_ARRAYS];
static char **word;

static int64_t number(void) { return atoll(*++word); }

static char *mapped(const char *path) {
    int file = open(path, O_RDWR);
    size_t page = sysconf(_SC_PAGESIZE), bytes = lseek(file, 0, SEEK_END);
    char *room = mmap(NULL, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(room != MAP_FAILED);
    CHECK(mmap(room + page, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
    return room + page;
}

/* Returns whether all the arrays are dense. */
static int read_arguments(char **argv) {
    word = argv;
    for (int64_t n = 0, count = number(); n < count; n++) sizes[n] = number();
    for (int64_t n = 0, count = number(); n < count; n++) {
        int64_t first = number();  /* of the arguments that are this array */
        char *start = mapped(*++word);
        start += number();
        arrays[n] = first < n ? arrays[first] : start;
        for (int64_t axis = 0, rank = number(); axis < rank; axis++) strides[n][axis] = number();
    }
    return number();
}
