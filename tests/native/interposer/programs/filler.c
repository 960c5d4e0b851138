/* Finds the driver's allocator by the route that its argument names, and prints how many MiB it gets. */
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define BLOCK_MIB 4

static void *look_up(void *driver, const char *symbol, int version) {
    void *getter = dlsym(driver, symbol), *function = NULL;
    /* As the CUDA runtime does, it first asks the look-up function for the look-up function. */
    for (int round = 0; round < 2; round++, getter = function) {
        const char *name = round == 0 ? "cuGetProcAddress" : "cuMemAlloc";
        if (version < 12000)
            ((CUresult (*)(const char *, void **, int, cuuint64_t))getter)(name, &function, version, 0);
        else
            ((PFN_cuGetProcAddress_v12000)getter)(name, &function, version, 0, NULL);
    }
    return function;
}

static PFN_cuMemAlloc_v3020 find(const char *route) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (strcmp(route, "dlsym") == 0)
        return dlsym(driver, "cuMemAlloc_v2");
    if (strcmp(route, "dlsym-default") == 0)
        return dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    if (strcmp(route, "dlsym-next") == 0)
        return dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    if (strcmp(route, "cuGetProcAddress") == 0)
        return look_up(driver, route, 11080);
    if (strcmp(route, "cuGetProcAddress_v2") == 0)
        return look_up(driver, route, 13000);
    return cuMemAlloc;
}

int main(int count, char **arguments) {
    CUcontext context;
    if (count != 2 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 1;
    PFN_cuMemAlloc_v3020 allocate = find(arguments[1]);
    CUdeviceptr pointer;
    CUresult result;
    int mib = 0;
    while ((result = allocate(&pointer, BLOCK_MIB << 20)) == CUDA_SUCCESS)
        mib += BLOCK_MIB;
    printf("%d\n", mib);
    return result != CUDA_ERROR_OUT_OF_MEMORY;
}
