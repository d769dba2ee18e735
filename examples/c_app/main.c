/* Blurs a picture of a cross with an exported kernel, and prints it. */
#include <stdio.h>
#include <stdlib.h>

#include "blur.h"

enum { HEIGHT = 9, WIDTH = 17 };

static void check(int status) {
    if (status == TILEWRIGHT_OK) return;
    fprintf(stderr, "blur: %s\n", blur_error(status));
    exit(EXIT_FAILURE);
}

int main(void) {
    float picture[HEIGHT * WIDTH];
    for (int i = 0; i < HEIGHT; i++)
        for (int j = 0; j < WIDTH; j++) picture[i * WIDTH + j] = i == HEIGHT / 2 || j == WIDTH / 2 ? 9.0f : 0.0f;

    int64_t shape[2];
    check(blur_output_shapes(shape, HEIGHT, WIDTH));
    float *blurred = malloc(shape[0] * shape[1] * sizeof *blurred);
    check(blur(picture, blurred, HEIGHT, WIDTH));

    for (int64_t i = 0; i < shape[0]; i++)
        for (int64_t j = 0; j < shape[1]; j++) printf("%.0f%c", blurred[i * shape[1] + j], j + 1 < shape[1] ? ' ' : '\n');
    free(blurred);
    return EXIT_SUCCESS;
}
