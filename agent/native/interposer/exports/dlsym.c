/* Programs that look the driver's functions up at run time, as nearly all do, get the hooks too. */
#include "base/driver.h"
#include "base/loader.h"
#include "exports/entry_points.h"
#include "exports/rebind.h"
#include "exports/trampoline.h"
#include "exports/wrappers.h"

/* The program's own handle stands for the global scope, as the two special ones do. */
static bool is_global(void *handle) {
    return handle == RTLD_DEFAULT || handle == RTLD_NEXT || !((struct link_map *)handle)->l_name[0];
}

static int route_for(const struct hook *hook, void *handle) {
    int route = LINKED_ROUTE;
    if (!is_global(handle))
        route = library_route_at(hook->library, loader_symbol(handle, hook->library->common_symbol))
                    ?: library_route_at(hook->library, loader_symbol(handle, hook->symbol));
    return route ?: library_linked_route(hook->library);
}

static void *dlsym_hooked(void *handle, const char *symbol) {
    const struct hook *hook = hook_for(symbol);
    int route = route_for(hook, handle);
    void *drivers = library_function(hook->library, route, symbol);
    if (handle == RTLD_NEXT && drivers)
        return hook_entry(hook, route);
    /* The real look-up comes last, so that dlerror tells of it. Our export must not stand in for a
     * function that the driver lacks: look past it. `volatile` forbids a tail call, which would make
     * RTLD_NEXT start from our caller. */
    void *volatile found = real_dlsym()(handle, symbol);
    if (found == hook_entry(hook, LINKED_ROUTE))
        found = drivers ?: real_dlsym()(RTLD_NEXT, symbol);
    return found && (found == drivers || route == REFUSED_ROUTE) ? hook_entry(hook, route) : found;
}

static void *dlsym_wrapped(void *handle, const char *symbol) {
    return wrapper_if_drivers(real_dlsym()(handle, symbol), symbol);
}

/* Finds the entry point for a caller in another namespace, whose global scope is not ours. Returns NULL if no
 * copy has the symbol. */
static void *entry_in(Lmid_t namespace, void *handle, const struct hook *hook) {
    bool is_special = handle == RTLD_DEFAULT || handle == RTLD_NEXT;
    void *scope = is_special ? loader_open_named(namespace, hook->library->soname) : handle;
    if (!scope)
        return NULL;
    int route = library_route_at(hook->library, loader_symbol(scope, hook->symbol));
    if (is_special)
        dlclose(scope);
    return route ? hook_entry(hook, route) : NULL;
}

static void *dlsym_hooked_in_namespace(void *handle, const char *symbol) {
    return entry_in(loader_namespace_of(loader_object_at(__builtin_return_address(0))), handle,
                    hook_for(symbol));
}

/* When one copy of the driver forwards a call to another, the call has been through the hooks already. Such a
 * caller therefore gets the real function. */
__attribute__((used)) dlsym_function dlsym_route(void *handle, const char *symbol, void *unused,
                                                 const void *caller) {
    (void)unused;
    if (!is_global(handle))
        rebind_if_isolated(handle);
    const struct hook *hook = hook_for(symbol);
    bool hooked = hook && !library_is_named_at(hook->library, caller);
    /* In the global scope, the loader finds our exported wrapper by itself. */
    if (!hook && wrapper_is_due(symbol) && !is_global(handle) && !library_is_named_at(&cuda_library, caller))
        return dlsym_wrapped;
    Lmid_t namespace = rebind_namespace_of(caller);
    if (namespace == LM_ID_BASE)
        return hooked ? dlsym_hooked : real_dlsym();
    return hooked && entry_in(namespace, handle, hook) ? dlsym_hooked_in_namespace
                                                       : loader_dlsym_in(namespace) ?: real_dlsym();
}

TRAMPOLINE(dlsym, dlsym_route)

/* An interposer that is loaded before us asks for the next dlsym by version, and must get ours. An alias
 * would not do, because linkers would then drop the unversioned name, which matches any version. */
// clang-format off
__asm__(".pushsection .text\n"
        ".globl versioned_dlsym\n"
        ".type versioned_dlsym, %function\n"
        ".symver versioned_dlsym, dlsym@" FIRST_GLIBC "\n"
        "versioned_dlsym:\n"
#if defined(__x86_64__)
        "  endbr64\n"
        "  jmp .Ldlsym\n"
#else
        "  hint #34\n"
        "  b .Ldlsym\n"
#endif
        ".popsection\n");
// clang-format on
