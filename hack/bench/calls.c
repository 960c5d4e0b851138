/* Times calls into the driver. Prints, as JSON, the fastest of several rounds in ns a call: noise only
 * ever adds. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define ROUNDS 25
#define CALLS 200000

static void check(CUresult result) {
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "calls: CUDA error %d\n", result);
        exit(1);
    }
}

static void launch(void) {
    static char function;
    check(cuLaunchKernel((CUfunction)&function, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
}

static void allocate_and_free(void) {
    CUdeviceptr pointer;
    check(cuMemAlloc(&pointer, 1024));
    check(cuMemFree(pointer));
}

static double fastest_ns(void (*call)(void)) {
    double best_ns = 1e18;
    for (int round = 0; round < ROUNDS; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < CALLS; i++)
            call();
        clock_gettime(CLOCK_MONOTONIC, &end);
        double ns = ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / CALLS;
        best_ns = ns < best_ns ? ns : best_ns;
    }
    return best_ns;
}

int main(void) {
    CUcontext context;
    CUdeviceptr kept;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    printf("{\"launch\": %.1f", fastest_ns(launch));
    check(cuMemAlloc(&kept, 1024));
    printf(", \"pair\": %.1f", fastest_ns(allocate_and_free));
    for (int live = 1; live < 100000; live++)
        check(cuMemAlloc(&kept, 1024));
    printf(", \"crowded_pair\": %.1f}\n", fastest_ns(allocate_and_free));
}
