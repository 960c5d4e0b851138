/* What the benchmark's CUDA programs share. They take NAME=NUMBER arguments. */
#pragma once

#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static char **arguments;

static inline double option(const char *name, double otherwise) {
    size_t length = strlen(name);
    for (char **argument = arguments; *argument; argument++)
        if (strncmp(*argument, name, length) == 0 && (*argument)[length] == '=')
            return atof(*argument + length + 1);
    return otherwise;
}

static inline void check(CUresult result) {
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "CUDA error %d\n", result);
        exit(1);
    }
}

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}
