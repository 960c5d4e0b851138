/* Programs that look the driver's functions up at run time, as nearly all do, get the hooks too. */
#include "driver.h"
#include "nvml_hooks.h"

#include <dlfcn.h>
#include <string.h>

struct hook {
    const char *soname;
    const char *symbol; /* as dlsym knows it */
    const char *name;   /* as cuGetProcAddress knows it, with the version and flags that select it */
    int version;
    cuuint64_t flags;
    void *wrapper;
};

/* The library is linked with -Bsymbolic, so these are our wrappers even under another interposer. */
static const struct hook hooks[] = {
#define HOOK(name, suffix, version)                                                                          \
    {"libcuda.so.1", #name #suffix, #name, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, name##suffix},
#define TWIN(name, suffix, version, twin)                                                                    \
    {"libcuda.so.1",    #name #suffix #twin, #name, version, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,  \
     name##suffix##twin},
#define USES(name, suffix, version)
#include "hooks.def"
#define NVML_HOOK(name) {NVML_SONAME, #name, NULL, 0, 0, name},
    NVML_HOOKS(NVML_HOOK)};

static const struct hook *hook_for(const char *symbol) {
    if (strncmp(symbol, "cu", 2) != 0 && strncmp(symbol, "nvml", 4) != 0)
        return NULL;
    for (const struct hook *hook = hooks; hook < hooks + COUNT(hooks); hook++)
        if (strcmp(hook->symbol, symbol) == 0)
            return hook;
    return NULL;
}

static void *dlsym_hooked(void *handle, const char *symbol) {
    const struct hook *hook = hook_for(symbol);
    void *drivers = loaded_symbol(hook->soname, symbol);
    if (handle == RTLD_NEXT && drivers)
        return hook->wrapper;
    /* The real look-up comes last, so that dlerror tells of it. Our export must not stand in for a
     * function that the driver lacks: look past it. `volatile` forbids a tail call, which would make
     * RTLD_NEXT start from our caller. */
    void *volatile found = real_dlsym()(handle, symbol);
    if (found == hook->wrapper && !drivers)
        found = real_dlsym()(RTLD_NEXT, symbol);
    return found && found == drivers ? hook->wrapper : found;
}

/* Called by the stub below. */
__attribute__((used)) dlsym_function dlsym_route(void *handle, const char *symbol) {
    (void)handle;
    return hook_for(symbol) ? dlsym_hooked : real_dlsym();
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
    for (const struct hook *hook = hooks; hook < hooks + COUNT(hooks); hook++) {
        if (hook->name && strcmp(hook->name, name) == 0 && drivers_pointer(hook) == *function) {
            *function = hook->wrapper;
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
