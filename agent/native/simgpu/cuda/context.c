/* Contexts: each thread's stack of them, their creation and their end. */
#include "context.h"

#include "graphs/capture.h"
#include "memory/heap.h"
#include "memory/pool.h"

#define DEFAULT_STACK_BYTES KIB
#define MAX_STACK_BYTES (512 * KIB) /* the most local memory that a thread can have */

enum { MAX_STACK_DEPTH = 64 };

/* It holds handles, which go stale when another thread destroys the context. */
static __thread struct {
    CUcontext handles[MAX_STACK_DEPTH];
    unsigned depth;
} stack;

static CUcontext top(void) {
    return stack.depth ? stack.handles[stack.depth - 1] : NULL;
}

static struct context *resolve(CUcontext handle) {
    struct context *context = object_find(KIND_CONTEXT, handle);
    return context && context->green ? context->device->primary : context;
}

CUresult context_current(struct context **context) {
    CUcontext handle = top();
    REQUIRE_OR(handle, CUDA_ERROR_INVALID_CONTEXT);
    *context = resolve(handle);
    REQUIRE_OR(*context && (*context)->active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return device_check((*context)->device);
}

static struct context *context_of(const void *handle) {
    struct object *object = object_find_any(handle);
    while (object && object->kind != KIND_CONTEXT)
        object = object->owner;
    return resolve(object ? object->handle : top());
}

static pthread_cond_t unlocked = PTHREAD_COND_INITIALIZER;

CUresult context_await_lock(const void *handle) {
    for (struct context *context; (context = context_of(handle)) && context->locked;)
        TRY(driver_wait(&unlocked));
    return CUDA_SUCCESS;
}

CUresult context_block(struct context *context, struct tickets tickets, uint64_t duration_ns) {
    CUcontext handle = context->object.handle;
    TRY(context_await_lock(handle));
    REQUIRE_OR(resolve(handle) && context->active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    context->locked = true; /* nobody can end it now */
    CUresult result = queue_wait(context->device->queue, tickets);
    if (result == CUDA_SUCCESS)
        result = driver_sleep(duration_ns);
    context->locked = false;
    pthread_cond_broadcast(&unlocked);
    return result;
}

/* For calls that take NULL to mean the current context. */
static CUresult given_or_current(CUcontext handle, struct context **context) {
    if (!handle)
        return context_current(context);
    *context = resolve(handle);
    REQUIRE_OR(*context, CUDA_ERROR_INVALID_CONTEXT);
    return (*context)->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

/* Every thread that the card can hold has a stack. A context's own size covers the default one. */
static uint64_t extra_stack_bytes(uint64_t stack_bytes) {
    uint64_t extra_bytes = max_u64(stack_bytes, DEFAULT_STACK_BYTES) - DEFAULT_STACK_BYTES;
    return round_up(extra_bytes * MULTIPROCESSORS * MAX_THREADS_PER_MULTIPROCESSOR, BLOCK_BYTES);
}

static CUresult resize_stacks(struct context *context, uint64_t stack_bytes) {
    REQUIRE(stack_bytes <= MAX_STACK_BYTES);
    uint64_t held_bytes = extra_stack_bytes(context->limits[CU_LIMIT_STACK_SIZE]);
    uint64_t needed_bytes = extra_stack_bytes(stack_bytes);
    if (needed_bytes > held_bytes)
        return device_take(context->device, needed_bytes - held_bytes);
    device_give_back(context->device, held_bytes - needed_bytes);
    return CUDA_SUCCESS;
}

static CUresult activate(struct context *context) {
    static uint64_t last_id;
    TRY(device_open_context(context->device));
    context->active = true;
    context->id = ++last_id;
    context->limits[CU_LIMIT_STACK_SIZE] = DEFAULT_STACK_BYTES;
    context->limits[CU_LIMIT_PRINTF_FIFO_SIZE] = MIB;
    context->limits[CU_LIMIT_MALLOC_HEAP_SIZE] = 8 * MIB;
    return CUDA_SUCCESS;
}

static void deactivate(struct context *context) {
    if (!context->active)
        return;
    object_destroy_children(&context->object);
    heap_destroy(context->heap);
    resize_stacks(context, DEFAULT_STACK_BYTES);
    device_close_context(context->device);
    context->heap = NULL;
    context->legacy_stream = NULL;
    context->active = false;
}

/* A context's work finishes before its memory goes. If the card is lost, the context ends regardless. */
static CUresult drain(struct context *context) {
    CUresult result = context->active ? context_block(context, context->tickets, 0) : CUDA_SUCCESS;
    return result == CUDA_ERROR_DEINITIALIZED ? result : CUDA_SUCCESS;
}

static CUresult find_primary(CUdevice ordinal, struct context **primary) {
    FIND_DEVICE(ordinal);
    if (!device->primary) {
        CREATE(context, KIND_CONTEXT, NULL);
        context->device = device;
        device->primary = context;
    }
    *primary = device->primary;
    return CUDA_SUCCESS;
}

#define FIND_PRIMARY(ordinal)                                                                                \
    struct context *primary;                                                                                 \
    TRY(find_primary(ordinal, &primary))

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice ordinal) {
    ENTER();
    REQUIRE(handle);
    FIND_PRIMARY(ordinal);
    if (!primary->active)
        TRY(activate(primary));
    primary->references++;
    *handle = primary->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice ordinal) {
    ENTER();
    FIND_PRIMARY(ordinal);
    if (primary->references == 1)
        TRY(drain(primary));
    REQUIRE_OR(primary->references > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--primary->references == 0)
        deactivate(primary);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice ordinal) {
    ENTER();
    FIND_PRIMARY(ordinal);
    TRY(drain(primary));
    deactivate(primary);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice ordinal, unsigned flags) {
    ENTER();
    REQUIRE(!(flags & ~(unsigned)CU_CTX_FLAGS_MASK));
    FIND_PRIMARY(ordinal);
    primary->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *active) {
    ENTER();
    REQUIRE(flags && active);
    FIND_PRIMARY(ordinal);
    *flags = primary->flags;
    *active = primary->active;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *handle, unsigned flags, CUdevice ordinal) {
    ENTER();
    REQUIRE(handle && !(flags & ~(unsigned)CU_CTX_FLAGS_MASK));
    REQUIRE_OR(stack.depth < MAX_STACK_DEPTH, CUDA_ERROR_OUT_OF_MEMORY);
    FIND_DEVICE(ordinal);
    CREATE(context, KIND_CONTEXT, NULL);
    context->device = device;
    context->flags = flags;
    CUresult result = activate(context);
    if (result == CUDA_SUCCESS)
        *handle = stack.handles[stack.depth++] = context->object.handle;
    else
        object_destroy(&context->object);
    return result;
}

CUresult cuCtxCreate_v3(CUcontext *handle, CUexecAffinityParam *affinities, int affinity_count,
                        unsigned flags, CUdevice ordinal) {
    REQUIRE_OR(!affinities || affinity_count == 0, CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY);
    return cuCtxCreate_v2(handle, flags, ordinal);
}

CUresult cuCtxCreate_v4(CUcontext *handle, CUctxCreateParams *options, unsigned flags, CUdevice ordinal) {
    if (!options)
        return cuCtxCreate_v2(handle, flags, ordinal);
    REQUIRE_OR(!options->cigParams, CUDA_ERROR_NOT_SUPPORTED);
    return cuCtxCreate_v3(handle, options->execAffinityParams, options->numExecAffinityParams, flags,
                          ordinal);
}

CUresult cuCtxDestroy_v2(CUcontext handle) {
    ENTER();
    REQUIRE(handle);
    FIND_OR(context, KIND_CONTEXT, handle, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE_OR(context != context->device->primary && !context->green, CUDA_ERROR_INVALID_CONTEXT);
    TRY(drain(context));
    REQUIRE_OR(object_find(KIND_CONTEXT, handle), CUDA_ERROR_INVALID_CONTEXT);
    deactivate(context);
    object_destroy(&context->object);
    if (top() == handle)
        stack.depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxAttach(CUcontext *handle, unsigned flags) {
    ENTER();
    REQUIRE(handle && flags == 0);
    CURRENT_CONTEXT();
    context->references++;
    *handle = top();
    return CUDA_SUCCESS;
}

static bool drop_attachment(void) {
    CUresult entered __attribute__((cleanup(driver_leave))) = driver_enter();
    struct context *context = entered == CUDA_SUCCESS ? resolve(top()) : NULL;
    if (!context || context->references <= (context == context->device->primary))
        return false;
    context->references--;
    return true;
}

CUresult cuCtxDetach(CUcontext handle) {
    REQUIRE_OR(handle == top(), CUDA_ERROR_INVALID_CONTEXT);
    return drop_attachment() ? CUDA_SUCCESS : cuCtxDestroy_v2(handle);
}

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
    ENTER_THREAD(CALL_NS);
    REQUIRE(handle);
    REQUIRE_OR(object_find(KIND_CONTEXT, handle), CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE_OR(stack.depth < MAX_STACK_DEPTH, CUDA_ERROR_OUT_OF_MEMORY);
    stack.handles[stack.depth++] = handle;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *handle) {
    ENTER_THREAD(CALL_NS);
    REQUIRE_OR(stack.depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (handle)
        *handle = top();
    stack.depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    ENTER_THREAD(CALL_NS);
    REQUIRE_OR(!handle || object_find(KIND_CONTEXT, handle), CUDA_ERROR_INVALID_CONTEXT);
    if (stack.depth > 0)
        stack.depth--;
    if (handle)
        stack.handles[stack.depth++] = handle;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *handle) {
    ENTER_THREAD(CALL_NS);
    REQUIRE(handle);
    *handle = top();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext handle) {
    ENTER_FOR(handle, QUERY_CALL_NS);
    struct context *context;
    TRY(given_or_current(handle, &context));
    TRY(device_check(context->device));
    TRY(capture_forbid_in(context));
    TRY(queue_wait(context->device->queue, context->tickets));
    pools_release_excess();
    return CUDA_SUCCESS;
}

#define CONTEXT_GETTER(name, given, value, ...)                                                              \
    CUresult name(__VA_ARGS__) {                                                                             \
        ENTER();                                                                                             \
        REQUIRE(out);                                                                                        \
        struct context *context;                                                                             \
        TRY(given_or_current(given, &context));                                                              \
        *out = value;                                                                                        \
        return CUDA_SUCCESS;                                                                                 \
    }
CONTEXT_GETTER(cuCtxGetDevice, NULL, context->device->ordinal, CUdevice *out)
CONTEXT_GETTER(cuCtxGetDevice_v2, handle, context->device->ordinal, CUdevice *out, CUcontext handle)
CONTEXT_GETTER(cuCtxGetFlags, NULL, context->flags, unsigned *out)
CONTEXT_GETTER(cuCtxGetId, handle, context->id, CUcontext handle, unsigned long long *out)
CONTEXT_GETTER(cuCtxGetApiVersion, handle, 3020, CUcontext handle, unsigned *out)

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    ENTER();
    REQUIRE(value);
    REQUIRE_OR((unsigned)limit < CU_LIMIT_MAX, CUDA_ERROR_UNSUPPORTED_LIMIT);
    CURRENT_CONTEXT();
    *value = context->limits[limit];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    ENTER();
    REQUIRE_OR((unsigned)limit < CU_LIMIT_MAX, CUDA_ERROR_UNSUPPORTED_LIMIT);
    CURRENT_CONTEXT();
    if (limit == CU_LIMIT_STACK_SIZE)
        TRY(resize_stacks(context, value));
    context->limits[limit] = value;
    return CUDA_SUCCESS;
}
