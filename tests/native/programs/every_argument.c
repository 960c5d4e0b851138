/* With -DDRIVER, a libcuda whose calls check their arguments. Without, a program that makes those calls
 * through each way of finding them, and prints the name of the library in which each function lies. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

struct handle {
    char bytes[64];
};
#define WORDS                                                                                                \
    long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l, long m,  \
        long n
int cuTensorMapEncodeIm2col(WORDS);
int cuIpcOpenMemHandle_v2(void *address, struct handle handle, unsigned flags);
int cuTexRefSetMipmapLevelClamp(void *texture, float least, float most);
int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags);

#ifdef DRIVER
int cuInit(void) {
    return 0;
}
int cuTensorMapEncodeIm2col(WORDS) {
    return (int)(a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i + 10 * j + 11 * k +
                 12 * l + 13 * m + 14 * n);
}
int cuIpcOpenMemHandle_v2(void *address, struct handle handle, unsigned flags) {
    return !address + handle.bytes[0] + handle.bytes[63] + (int)flags;
}
int cuTexRefSetMipmapLevelClamp(void *texture, float least, float most) {
    return !texture + (int)(least * most);
}
int cuOfALaterDriver(int number) {
    return number + 1;
}
int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    *function = name && version && !flags ? (void *)cuOfALaterDriver : NULL;
    return 0;
}
#else
static void show(void *function, int result) {
    Dl_info info;
    dladdr(function, &info);
    printf("%s %d\n", strrchr(info.dli_fname, '/') + 1, result);
}

int main(void) {
    show(cuTensorMapEncodeIm2col, cuTensorMapEncodeIm2col(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14));
    show(cuIpcOpenMemHandle_v2, cuIpcOpenMemHandle_v2(NULL, (struct handle){{[0] = 10, [63] = 20}}, 300));
    show(cuTexRefSetMipmapLevelClamp, cuTexRefSetMipmapLevelClamp(NULL, 2.5f, 8));
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int (*later)(int) = dlsym(driver, "cuOfALaterDriver");
    show(later, later(41));
    cuGetProcAddress("cuOfALaterDriver", (void **)&later, 99000, 0);
    show(later, later(6));
    return dlsym(driver, "cuStreamQuery") != NULL;
}
#endif
