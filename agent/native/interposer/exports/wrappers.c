#include "exports/wrappers.h"

#include "base/driver.h"
#include "base/loader.h"
#include "process/allowance.h"
#include "process/calls.h"
#include "process/suspension.h"

#include <string.h>

enum kind { UNSORTED, ORDINARY, UNCOUNTED, MAKES_CONTEXT, BEGINS_CAPTURE, ENDS_CAPTURE, UNSUSPENDABLE };

/* By the start of the name. The hooks of the size queries count themselves. */
static const struct {
    const char *prefix;
    enum kind kind;
} kinds[] = {
    {"cuGetProcAddress", UNCOUNTED},
    {"cuGetError", UNCOUNTED},
    {"cuDriverGetVersion", UNCOUNTED},
    {"cuMemGetInfo_v2", UNCOUNTED},
    {"cuDeviceTotalMem_v2", UNCOUNTED},
    {"cuCtxCreate", MAKES_CONTEXT},
    {"cuDevicePrimaryCtxRetain", MAKES_CONTEXT},
    {"cuGreenCtxCreate", MAKES_CONTEXT},
    {"cuStreamBeginCapture", BEGINS_CAPTURE},
    {"cuStreamBeginRecapture", BEGINS_CAPTURE},
    {"cuStreamEndCapture", ENDS_CAPTURE},
    {"cuMemAllocManaged", UNSUSPENDABLE},
    {"cuIpcGet", UNSUSPENDABLE},
    {"cuIpcOpen", UNSUSPENDABLE},
    {"cuMemExport", UNSUSPENDABLE},
    {"cuMemImport", UNSUSPENDABLE},
    {"cuMemPoolExport", UNSUSPENDABLE},
    {"cuMemPoolImport", UNSUSPENDABLE},
    {"cuMemGetHandleForAddressRange", UNSUSPENDABLE},
    {"cuImportExternal", UNSUSPENDABLE},
    {"cuMulticastCreate", UNSUSPENDABLE},
    {"cuMulticastAddDevice", UNSUSPENDABLE},
    {"cuGraphicsGLRegister", UNSUSPENDABLE},
    {"cuGraphicsEGLRegister", UNSUSPENDABLE},
    {"cuGraphicsVDPAURegister", UNSUSPENDABLE},
};

/* More words than any call takes, which a test checks. A struct that is passed by value lies among them, and
 * those that the caller did not pass are read from its frame and never used. */
#define PARAMETERS                                                                                           \
    uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f, uint64_t g, uint64_t h,          \
        uint64_t i, uint64_t j, uint64_t k, uint64_t l, uint64_t m, uint64_t n, uint64_t o, uint64_t p,      \
        double x, double y
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, x, y
typedef CUresult (*any_call)(PARAMETERS);

__attribute__((used)) THREAD_LOCAL struct wrapper *wrapper_selected;

/* The field is not _Atomic, as clang would then refuse a function's address as its initializer. */
static any_call function_of(const struct wrapper *wrapper) {
    return __atomic_load_n(&wrapper->function, __ATOMIC_ACQUIRE);
}

/* Finds the function behind an exported symbol, whose copy of the driver then stays loaded. */
static void *linked_function(const char *symbol) {
    struct link_map *copy =
        loader_object_at(cuda_library.copies[library_linked_route(&cuda_library)].address);
    void *handle = copy ? loader_open(copy) : NULL;
    return handle ? loader_symbol(handle, symbol) : NULL;
}

static enum kind sort(struct wrapper *wrapper) {
    void *function = (void *)function_of(wrapper) ?: linked_function(wrapper->symbol);
    if (!function)
        return UNSORTED;
    __atomic_store_n(&wrapper->function, function, __ATOMIC_RELEASE);
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (strncmp(wrapper->symbol, kinds[i].prefix, strlen(kinds[i].prefix)) == 0)
            return wrapper->kind = kinds[i].kind;
    return wrapper->kind = ORDINARY;
}

static bool ends_capture(CUresult result) {
    return result == CUDA_SUCCESS || result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ||
           result == CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
}

static __attribute__((noinline)) CUresult call_with_care(PARAMETERS) {
    struct wrapper *wrapper = wrapper_selected;
    struct driver_copy *copy = driver_current();
    enum kind kind = wrapper->kind;
    if (kind == UNSORTED)
        kind = sort(wrapper);
    if (kind == UNSORTED)
        return CUDA_ERROR_NOT_FOUND;
    if (kind == UNCOUNTED || calls_depth)
        return function_of(wrapper)(ARGUMENTS);
    CUresult result = calls_try_enter(CALLER_PROGRAM) ? CUDA_SUCCESS : suspension_await_wake(wrapper->symbol);
    if (result != CUDA_SUCCESS)
        return result;
    driver_select(copy);
    bool is_refused = kind == UNSUSPENDABLE && !allowance_admit_unsuspendable();
    result = is_refused ? CUDA_ERROR_NOT_SUPPORTED : function_of(wrapper)(ARGUMENTS);
    if (kind == BEGINS_CAPTURE && result == CUDA_SUCCESS)
        calls_open_captures++;
    if (kind == ENDS_CAPTURE && ends_capture(result) && calls_open_captures-- <= 0)
        calls_open_captures++;
    calls_leave();
    if (kind == MAKES_CONTEXT && result == CUDA_SUCCESS)
        suspension_rehearse();
    return result;
}

__attribute__((used)) CUresult wrapper_call(PARAMETERS) {
    const struct wrapper *wrapper = wrapper_selected;
    if (__builtin_expect(wrapper->kind != ORDINARY || !calls_try_enter(CALLER_PROGRAM), 0))
        return call_with_care(ARGUMENTS);
    CUresult result = function_of(wrapper)(ARGUMENTS);
    calls_leave();
    return result;
}

#if WRAPS_EVERY_CALL
/* The build lists the symbols that NVIDIA's headers declare and that have no hook. */
#define CALL(name)                                                                                           \
    __asm__(".globl " #name);                                                                                \
    WRAPPER(#name, name, NULL)
#include <unhooked_calls.def>
#define SPARE_WRAPPERS 4096
#else
#define SPARE_WRAPPERS 1
#endif

#define TEXT(value) #value
#define NUMBER(macro) TEXT(macro)

__attribute__((used)) struct wrapper spare_records[SPARE_WRAPPERS];
extern char spare_stubs[] __attribute__((visibility("hidden")));
// clang-format off
__asm__(".pushsection .text\n"
        ".p2align 5\n"
        ".globl spare_stubs\n"
        ".hidden spare_stubs\n"
        "spare_stubs:\n"
        ".set .Lspare, 0\n"
        ".rept " NUMBER(SPARE_WRAPPERS) "\n"
        WRAPPER_CODE("spare_records+.Lspare")
        ".p2align 5\n"
        ".set .Lspare, .Lspare + " NUMBER(WRAPPER_BYTES) "\n"
        ".endr\n"
        ".popsection\n");
// clang-format on

/* Two threads may make a wrapper each for one function. A record is found only once it is complete. */
void *wrapper_around(void *function, const char *symbol) {
    static atomic_int used;
    int count = used < SPARE_WRAPPERS ? used : SPARE_WRAPPERS, index = 0;
    while (index < count && function_of(&spare_records[index]) != (any_call)function)
        index++;
    if (index == count) {
        if (count == SPARE_WRAPPERS || (index = used++) >= SPARE_WRAPPERS ||
            !(spare_records[index].symbol = strdup(symbol))) {
            allowance_bar(OBSTACLE_NOT_WRAPPED);
            return function;
        }
        __atomic_store_n(&spare_records[index].function, function, __ATOMIC_RELEASE);
    }
    return spare_stubs + index * WRAPPER_BYTES;
}

void *wrapper_if_drivers(void *address, const char *symbol) {
    return address && library_route_at(&cuda_library, address) ? wrapper_around(address, symbol) : address;
}
