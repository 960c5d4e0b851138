/* Gives each text on its input, ended by a zero byte, to the interposer's parser of limits files, and prints
 * what it made of it as a line of JSON. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "process/limits.h"

static void print(const struct limits *limits) {
    printf("{\"time_limit_ppm\": %" PRIu32 ", \"gpus\": [", limits->time_limit_ppm);
    for (int gpu = 0; gpu < limits->gpu_count; gpu++) {
        printf("%s[\"", gpu ? ", " : "");
        for (const char *letter = limits->gpus[gpu].uuid; *letter; letter++)
            printf("\\u%04x", (unsigned char)*letter);
        printf("\", %" PRIu64 "]", limits->gpus[gpu].quota_bytes);
    }
    puts("]}");
}

int main(void) {
    char *input = NULL;
    for (size_t room = 0; getdelim(&input, &room, '\0', stdin) > 0;) {
        char *text = strdup(input); /* of the exact size, so that the sanitizer sees any read past its end */
        struct limits limits;
        if (limits_parse(text, &limits))
            print(&limits);
        else
            puts("null");
        free(text);
    }
    free(input);
    return 0;
}
