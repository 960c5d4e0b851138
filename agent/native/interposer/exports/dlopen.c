/* dlopen and dlmopen. If they isolate a library (rebind.h) that is named by a plain path, we rebind it before
 * they return. A bare name or a path with $ORIGIN is resolved relative to the caller, so we cannot open it
 * ourselves, and we rebind it at the first dlsym on its handle instead. In both cases the library's
 * constructors have already run. */
#include "exports/rebind.h"
#include "exports/trampoline.h"

#include <string.h>

static void *rebound(void *handle) {
    if (handle)
        rebind_if_isolated(handle);
    return handle;
}

static void *dlopen_and_rebind(const char *path, int flags) {
    return rebound(real_dlopen()(path, flags));
}

static void *dlmopen_and_rebind(Lmid_t namespace, const char *path, int flags) {
    return rebound(real_dlmopen()(namespace, path, flags));
}

static bool rebinds_at_once(Lmid_t namespace, const char *name, int flags) {
    if (flags & RTLD_DEEPBIND)
        rebind_expect_deep_binding();
    bool isolates = (flags & RTLD_DEEPBIND || namespace != LM_ID_BASE) && !(flags & RTLD_NOLOAD);
    return isolates && name && strchr(name, '/') && !strchr(name, '$');
}

__attribute__((used)) dlopen_function dlopen_route(const char *name, int flags) {
    return rebinds_at_once(LM_ID_BASE, name, flags) ? dlopen_and_rebind : real_dlopen();
}

__attribute__((used)) dlmopen_function dlmopen_route(Lmid_t namespace, const char *name, int flags) {
    return rebinds_at_once(namespace, name, flags) ? dlmopen_and_rebind : real_dlmopen();
}

TRAMPOLINE(dlopen, dlopen_route)
TRAMPOLINE(dlmopen, dlmopen_route)
