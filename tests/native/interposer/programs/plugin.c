/* A library that uses the driver on behalf of the program that loads it. */
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#define BLOCK_BYTES (4 << 20)

static PFN_cuMemAlloc_v3020 volatile in_data = cuMemAlloc;

static CUresult by_call(CUdeviceptr *pointer, size_t size) {
    return cuMemAlloc(pointer, size);
}

static PFN_cuMemAlloc_v3020 find(const char *route) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *function = NULL;
    if (strcmp(route, "dlsym") == 0)
        return dlsym(driver, "cuMemAlloc_v2");
    if (strcmp(route, "dlsym-default") == 0)
        return dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    if (strcmp(route, "cuGetProcAddress") == 0) {
        cuGetProcAddress("cuMemAlloc", &function, 13000, 0, NULL);
        return function;
    }
    return strcmp(route, "data") == 0 ? in_data : by_call;
}

/* Finds the allocator by the route that is named, and returns how many bytes it gets. */
int64_t fill(const char *route) {
    CUcontext context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return -1;
    PFN_cuMemAlloc_v3020 allocate = find(route);
    int64_t bytes = 0;
    for (CUdeviceptr pointer; allocate(&pointer, BLOCK_BYTES) == CUDA_SUCCESS;)
        bytes += BLOCK_BYTES;
    return bytes;
}

bool is_told_of_a_miss(const char *symbol) {
    return !dlsym(dlopen("libc.so.6", RTLD_NOW), symbol) && dlerror();
}

/* The C library has a function of this name too, and only isolation makes the call below reach this one. */
__attribute__((weak)) int getpagesize(void) {
    return 1;
}

bool is_isolated(void) {
    return getpagesize() == 1;
}
