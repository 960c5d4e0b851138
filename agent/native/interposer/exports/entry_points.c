/* Each hook has an entry point for each route, one after another, and the first is the exported symbol. An
 * entry point selects its route's functions for the thread and jumps to the hook, leaving the arguments
 * untouched. Only assembly can do that for every signature. */
#include "exports/entry_points.h"

#include "base/driver.h"
#include "base/nvml_library.h"
#include "exports/wrappers.h"

#include <string.h>

#define TEXT(value) #value
#define NUMBER(macro) TEXT(macro)

// clang-format off
#if defined(__x86_64__)
#define SELECT_AND_JUMP(routes, selected, hook)                                                              \
    "  endbr64\n"                                                                                            \
    "  mov " routes "+8*.Lroute(%rip), %r11\n"                                                               \
    "  mov " selected "@gottpoff(%rip), %rax\n"                                                              \
    "  mov %r11, %fs:(%rax)\n"                                                                               \
    "  jmp " hook "\n"
#elif defined(__aarch64__)
#define SELECT_AND_JUMP(routes, selected, hook)                                                              \
    "  hint #34\n" /* bti c */                                                                               \
    "  adrp x16, " routes "+8*.Lroute\n"                                                                     \
    "  ldr x16, [x16, :lo12:" routes "+8*.Lroute]\n"                                                         \
    "  adrp x17, :gottprel:" selected "\n"                                                                   \
    "  ldr x17, [x17, :gottprel_lo12:" selected "]\n"                                                        \
    "  mrs x9, tpidr_el0\n"                                                                                  \
    "  str x16, [x9, x17]\n"                                                                                 \
    "  b " hook "\n"
#else
#error "the hooks need entry points for this processor"
#endif

#define ENTRIES(symbol, library, selected, prefix)                                                                   \
    extern char entries_##symbol[] __attribute__((visibility("hidden")));                                    \
    __asm__(".pushsection .text\n"                                                                           \
            ".balign " NUMBER(ENTRY_BYTES) "\n"                                                              \
            ".globl " #symbol ", entries_" #symbol "\n"                                                      \
            ".hidden entries_" #symbol "\n"                                                                  \
            ".type " #symbol ", %function\n"                                                                 \
            #symbol ":\n"                                                                                    \
            "entries_" #symbol ":\n"                                                                         \
            ".set .Lroute, 0\n"                                                                              \
            ".rept " NUMBER(ROUTES) "\n"                                                                     \
            SELECT_AND_JUMP(#library, #selected, prefix #symbol)                                            \
            ".balign " NUMBER(ENTRY_BYTES) "\n"                                                              \
            ".set .Lroute, .Lroute + 1\n"                                                                    \
            ".endr\n"                                                                                        \
            ".size " #symbol ", . - " #symbol "\n"                                                           \
            ".popsection\n");
// clang-format on

#if WRAPS_EVERY_CALL
#define CUDA_ENTRIES(symbol)                                                                                 \
    WRAPPER("wrapped_" #symbol, symbol, symbol) ENTRIES(symbol, cuda_library, driver_selected, "wrapped_")
#else
#define CUDA_ENTRIES(symbol) ENTRIES(symbol, cuda_library, driver_selected, "hook_")
#endif
#define HOOK(name, suffix, version) CUDA_ENTRIES(name##suffix)
#define PER_THREAD(name, suffix, version, mode) CUDA_ENTRIES(name##suffix##mode)
#define USES(name, suffix, version)
#include "base/hooks.def"
#define NVML_ENTRIES(name) ENTRIES(name, nvml_library, nvml_selected, "hook_")
NVML_HOOKS(NVML_ENTRIES)

// clang-format off
const struct hook hooks[] = {
#define HOOK(name, suffix, version)                                                                          \
    {&cuda_library, #name #suffix, #name, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, entries_##name##suffix},
#define PER_THREAD(name, suffix, version, mode)                                                              \
    {&cuda_library, #name #suffix #mode, #name, version, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,      \
     entries_##name##suffix##mode},
#define USES(name, suffix, version)
#include "base/hooks.def"
#define NVML_HOOK(name) {&nvml_library, #name, NULL, 0, 0, entries_##name},
    NVML_HOOKS(NVML_HOOK)
    {0},
};
// clang-format on

const struct hook *hook_for(const char *symbol) {
    if (strncmp(symbol, "cu", 2) != 0 && strncmp(symbol, "nvml", 4) != 0)
        return NULL;
    for (const struct hook *hook = hooks; hook->library; hook++)
        if (strcmp(hook->symbol, symbol) == 0)
            return hook;
    return NULL;
}

/* cuGetProcAddress is hooked here because it both reads the table of hooks and is in it. */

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
            return result;
        }
    }
    if (WRAPS_EVERY_CALL)
        *function = wrapper_around(*function, name);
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
