/* Another interposer, built as profilers are: it wraps the allocator and dlsym, and passes every call on. */
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <string.h>

#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

static PFN_cuMemAlloc_v3020 next_allocate;

static void *next_dlsym(void *handle, const char *symbol) {
    void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
    void *volatile found = next(handle, symbol); /* no tail call, so that RTLD_NEXT starts from here */
    return found;
}

static CUresult allocate(CUdeviceptr *pointer, size_t size) {
    if (!next_allocate)
        next_allocate = next_dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    return next_allocate(pointer, size);
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
    return allocate(pointer, size);
}

void *dlsym(void *handle, const char *symbol) {
    return strcmp(symbol, "cuMemAlloc_v2") == 0 ? (void *)allocate : next_dlsym(handle, symbol);
}
