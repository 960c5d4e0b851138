/* Programs that look the driver's functions up at run time, as nearly all do, get the hooks too. */
#include "driver.h"
#include "entries.h"
#include "loader.h"

#include <string.h>

/* The program's own handle stands for the global scope, as the two special ones do. */
static bool is_global(void *handle) {
    return handle == RTLD_DEFAULT || handle == RTLD_NEXT || !((struct link_map *)handle)->l_name[0];
}

static int route_for(const struct hook *hook, void *handle) {
    int route = LINKED_ROUTE;
    if (!is_global(handle))
        route = library_route_at(hook->library, loader_symbol(handle, hook->library->anchor))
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

/* Called by the stub below. A copy that passes its calls on to another has been through the hooks already,
 * so it gets the other's own functions. */
__attribute__((used)) dlsym_function dlsym_route(void *handle, const char *symbol, const void *caller) {
    (void)handle;
    const struct hook *hook = hook_for(symbol);
    return hook && !library_is_named_at(hook->library, caller) ? dlsym_hooked : real_dlsym();
}

/* glibc takes the meaning of RTLD_NEXT and RTLD_DEFAULT from dlsym's return address, so we must jump
 * to it, not call it. Only assembly promises that with every compiler and at every optimisation level. */
// clang-format off
__asm__(".pushsection .text\n"
        ".globl dlsym\n"
        ".type dlsym, %function\n"
        ".p2align 4\n"
        "dlsym:\n"
        ".Ldlsym:\n"
#if defined(__x86_64__)
        "  endbr64\n"
        "  mov (%rsp), %rdx\n"
        "  push %rdi\n"
        "  push %rsi\n"
        "  sub $8, %rsp\n"
        "  call dlsym_route\n"
        "  add $8, %rsp\n"
        "  pop %rsi\n"
        "  pop %rdi\n"
        "  jmp *%rax\n"
#elif defined(__aarch64__)
        "  hint #34\n" /* bti c */
        "  stp x29, x30, [sp, #-32]!\n"
        "  stp x0, x1, [sp, #16]\n"
        "  mov x2, x30\n"
        "  bl dlsym_route\n"
        "  mov x16, x0\n"
        "  ldp x0, x1, [sp, #16]\n"
        "  ldp x29, x30, [sp], #32\n"
        "  br x16\n"
#else
#error "dlsym needs a stub for this processor"
#endif
        ".size dlsym, . - dlsym\n"
        /* Another interposer, loaded before us, asks for the next dlsym by version. It must get ours.
         * This is no mere alias, since linkers would then drop the plain name, which stands for any version. */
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

static void *drivers_pointer(const struct hook *hook) {
    void *function = NULL;
    CUresult result =
        driver.cuGetProcAddress_v2
            ? driver.cuGetProcAddress_v2(hook->name, &function, hook->version, hook->flags, NULL)
            : driver.cuGetProcAddress(hook->name, &function, hook->version, hook->flags);
    return result == CUDA_SUCCESS ? function : NULL;
}

/* One name stands for several signatures. Rather than repeat the driver's rules for choosing among
 * them, ask it for each that we know and see which one it gave the caller. */
static CUresult substitute(CUresult result, const char *name, void **function) {
    if (result != CUDA_SUCCESS || !name || !function || !*function)
        return result;
    for (const struct hook *hook = hooks; hook->library; hook++) {
        if (hook->name && strcmp(hook->name, name) == 0 && drivers_pointer(hook) == *function) {
            *function = hook_entry(hook, driver_route());
            break;
        }
    }
    return result;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    REQUIRE(cuGetProcAddress);
    return substitute(driver.cuGetProcAddress(name, function, version, flags), name, function);
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    REQUIRE(cuGetProcAddress_v2);
    return substitute(driver.cuGetProcAddress_v2(name, function, version, flags, status), name, function);
}
