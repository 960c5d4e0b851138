/* A library that opens others, along its own search path. */
#include <dlfcn.h>

void *open_library(const char *name, int flags) {
    void *volatile handle = dlopen(name, flags); /* no tail call, so that this library is the caller */
    return handle;
}
