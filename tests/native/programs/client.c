/* A CUDA program small enough to build for any C library and processor. It finds the driver as frameworks do,
 * by dlopen and dlsym. Each line that it reads is a command, which it answers with a line of JSON. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <cuda.h>

#ifdef __GLIBC__
#include <gnu/libc-version.h>
#define C_LIBRARY gnu_get_libc_version()
#else
#define C_LIBRARY "musl"
#endif

#define BLOCK_BYTES ((size_t)32 << 20)
#define KERNEL_NS 1000000

#define CALL(function, ...) ((__typeof__(function) *)dlsym(driver, #function))(__VA_ARGS__)
#define MUST(function, ...) must(#function, ((__typeof__(function) *)dlsym(driver, #function))(__VA_ARGS__))

static void *driver;
static CUfunction spin;

static void must(const char *call, CUresult result) {
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "client: %s failed with %d\n", call, result);
        exit(1);
    }
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static const char *json(bool truth) {
    return truth ? "true" : "false";
}

static void launch(uint64_t duration_ns) {
    MUST(cuLaunchKernel, spin, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&duration_ns}, NULL);
}

/* Everything that a program does to get its first kernel run. */
static void open_gpu(void) {
    double began_s = now_s();
    if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) {
        puts("null");
        return;
    }
    CUcontext context;
    CUmodule module;
    size_t total_bytes;
    MUST(cuInit, 0);
    MUST(cuDevicePrimaryCtxRetain, &context, 0);
    MUST(cuCtxSetCurrent, context);
    MUST(cuModuleLoadData, &module, "any image");
    MUST(cuModuleGetFunction, &spin, module, "spin");
    MUST(cuDeviceTotalMem_v2, &total_bytes, 0);
    launch(1000);
    MUST(cuCtxSynchronize);
    printf("{\"total_bytes\": %zu, \"seconds\": %f}\n", total_bytes, now_s() - began_s);
}

static void fill(void) {
    CUdeviceptr block;
    size_t bytes = 0;
    CUresult result;
    while ((result = CALL(cuMemAlloc_v2, &block, BLOCK_BYTES)) == CUDA_SUCCESS)
        bytes += BLOCK_BYTES;
    printf("{\"allocated_bytes\": %zu, \"result\": %d}\n", bytes, result);
}

/* Answers first, and never returns. */
static void saturate(void) {
    puts("null");
    for (;;)
        launch(KERNEL_NS);
}

/* The interposer comes next after this program. A dlsym that took the interposer for its caller would look
 * past it, and find the C library's dlsym. */
static void describe_loader(void) {
    bool next_is_right = dlsym(RTLD_NEXT, "dlsym") == dlsym(RTLD_DEFAULT, "dlsym");
    bool miss_is_told = !dlsym(RTLD_DEFAULT, "cuNoSuchFunction") && dlerror();
    Dl_info origin = {.dli_fname = ""};
    dladdr(dlsym(RTLD_DEFAULT, "dlsym"), &origin);
    printf("{\"c_library\": \"%s\", \"interposed\": %s, \"next_is_right\": %s, \"miss_is_told\": %s}\n",
           C_LIBRARY, json(strstr(origin.dli_fname, "libfairslice")), json(next_is_right),
           json(miss_is_told));
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (char line[256], symbol[256]; fgets(line, sizeof line, stdin);) {
        if (strcmp(line, "open\n") == 0)
            open_gpu();
        else if (strcmp(line, "fill\n") == 0)
            fill();
        else if (strcmp(line, "saturate\n") == 0)
            saturate();
        else if (strcmp(line, "loader\n") == 0)
            describe_loader();
        else if (sscanf(line, "find %255s", symbol) == 1)
            puts(json(dlsym(driver ? driver : RTLD_DEFAULT, symbol)));
        else
            return 2;
    }
    return 0;
}
