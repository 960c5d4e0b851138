/* A context costs memory of its own, and destroying it also frees its blocks and our events. It therefore
 * concerns both memory/ and time/, so its accounts are kept here, above the two. */
#include "hooks/contexts.h"

#include "base/thread.h"
#include "memory/block_table.h"
#include "memory/quota.h"
#include "process/process.h"
#include "time/gate.h"

#include <string.h>

/* A context that the program created, or a green one. */
struct created {
    struct created *next;
    struct driver_copy *copy;
    CUcontext context; /* NULL once it has ended */
    CUdevice device;
    int gpu;
    uint64_t bytes;      /* 0 for a green context, whose memory is its primary context's */
    unsigned users;      /* the driver's usage count */
    unsigned destroyers; /* threads in a call that may end it */
};

/* The driver does not say which call created or destroyed a primary context. A call that may do either is
 * therefore exclusive, as it is inside the driver. Other calls on that device run concurrently. */
struct primary {
    CUcontext context; /* NULL if only a green context has retained it */
    uint64_t bytes;    /* 0 while it is inactive */
    unsigned users;    /* never more than the driver's count */
    unsigned shared_calls;
    bool has_exclusive_call;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct created *all_created;
static struct primary primaries[ROUTES][MAX_DEVICES];

/* The driver does not tell a context's size. Most of it is a stack for each thread that the GPU can
 * hold: 2 KiB a thread is within 5% of the sizes reported for four GPUs, from 107 to 555 MiB. */
uint64_t context_bytes(CUdevice device) {
    int processors = 0, threads = 0;
    driver.cuDeviceGetAttribute(&processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    driver.cuDeviceGetAttribute(&threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device);
    uint64_t bytes = (uint64_t)processors * (uint64_t)threads * 2048;
    return bytes > 100 * MIB ? bytes : 100 * MIB;
}

static CUresult reserve_context(CUdevice device) {
    int gpu = gpu_of_device(device);
    CUresult result = quota_reserve(gpu, context_bytes(device));
    if (result == CUDA_SUCCESS && gpu >= 0) {
        uint64_t bytes = process_status->gpus[gpu].context_bytes += context_bytes(device);
        if (bytes > LOAD_RELAXED(process_status->peak_context_bytes[gpu]))
            STORE_RELAXED(process_status->peak_context_bytes[gpu], bytes);
    }
    return result;
}

static void refund_context(int gpu, uint64_t bytes) {
    quota_refund(gpu, bytes);
    if (gpu >= 0)
        process_status->gpus[gpu].context_bytes -= bytes;
}

void contexts_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    all_created = NULL;
    memset(primaries, 0, sizeof primaries);
}

/* Contexts that the program creates. The next four functions need the lock held. */

static struct created *find(CUcontext context) {
    struct created *created = all_created;
    while (created && (!context || created->context != context || created->copy != driver_current()))
        created = created->next;
    return created;
}

static bool is_same(CUcontext context, void *ended) {
    return context == ended;
}

static void refund_created(struct created *created) {
    if (created->bytes)
        block_table_sweep(created->gpu, is_same, created->context);
    refund_context(created->gpu, created->bytes);
    created->context = NULL;
}

static void drop_if_ended(struct created *created) {
    if (created->context || created->destroyers)
        return;
    struct created **link = &all_created;
    while (*link != created)
        link = &(*link)->next;
    *link = created->next;
    free(created);
}

/* The driver has just returned this handle, so any context that had it before is gone. We wait for the thread
 * that destroyed that context to finish with its record before the program can use the handle. */
static void drop_stale(CUcontext context) {
    struct created *stale;
    pthread_mutex_lock(&lock);
    while ((stale = find(context)) && stale->destroyers)
        wait_for_change(&changed, &lock);
    if (stale) {
        refund_created(stale);
        drop_if_ended(stale);
    }
    pthread_mutex_unlock(&lock);
}

/* If the host is too short of memory to note the context, it stays charged. */
static void remember(CUcontext context, CUdevice device, uint64_t bytes) {
    int gpu = gpu_of_device(device);
    drop_stale(context);
    struct created *created = malloc(sizeof *created);
    if (!created)
        return;
    pthread_mutex_lock(&lock);
    *created = (struct created){all_created, driver_current(), context, device, gpu, bytes, .users = 1};
    all_created = created;
    pthread_mutex_unlock(&lock);
}

static CUresult created_context(CUresult result, const CUcontext *context, CUdevice device) {
    if (result == CUDA_SUCCESS)
        remember(*context, device, context_bytes(device));
    else
        refund_context(gpu_of_device(device), context_bytes(device));
    return quota_note_answer(result, gpu_of_device(device), context_bytes(device));
}

#define CREATE(call)                                                                                         \
    CUresult refusal = reserve_context(device);                                                              \
    return refusal != CUDA_SUCCESS ? refusal : created_context(call, context, device)

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    REQUIRE(cuCtxCreate_v2);
    CREATE(driver.cuCtxCreate_v2(context, flags, device));
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinity, int count, unsigned flags,
                        CUdevice device) {
    REQUIRE(cuCtxCreate_v3);
    CREATE(driver.cuCtxCreate_v3(context, affinity, count, flags, device));
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    REQUIRE(cuCtxCreate_v4);
    CREATE(driver.cuCtxCreate_v4(context, parameters, flags, device));
}

/* These two go around a call that may destroy the context. The first returns NULL for an unknown context. */

static struct created *begin_ending(CUcontext context) {
    pthread_mutex_lock(&lock);
    struct created *created = find(context);
    if (created)
        created->destroyers++;
    pthread_mutex_unlock(&lock);
    gate_suspend_context(context);
    return created;
}

static void finish_ending(struct created *created, CUcontext context, bool ended) {
    gate_resume_context(context, ended);
    if (!created)
        return;
    pthread_mutex_lock(&lock);
    if (ended && created->context)
        refund_created(created);
    created->destroyers--;
    drop_if_ended(created);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static CUresult end_created(CUresult (*call)(CUcontext), CUcontext context, bool detaching) {
    struct created *created = begin_ending(context);
    CUresult result = call(context);
    pthread_mutex_lock(&lock);
    bool ended = result == CUDA_SUCCESS && (!detaching || (created && --created->users == 0));
    pthread_mutex_unlock(&lock);
    finish_ending(created, context, ended);
    return result;
}

CUresult cuCtxDestroy(CUcontext context) {
    REQUIRE(cuCtxDestroy);
    return end_created(driver.cuCtxDestroy, context, false);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
    REQUIRE(cuCtxDestroy_v2);
    return end_created(driver.cuCtxDestroy_v2, context, false);
}

CUresult cuCtxDetach(CUcontext context) {
    REQUIRE(cuCtxDetach);
    return end_created(driver.cuCtxDetach, context, true);
}

CUresult cuCtxAttach(CUcontext *context, unsigned flags) {
    REQUIRE(cuCtxAttach);
    CUresult result = driver.cuCtxAttach(context, flags);
    pthread_mutex_lock(&lock);
    struct created *created = result == CUDA_SUCCESS ? find(*context) : NULL;
    if (created)
        created->users++;
    pthread_mutex_unlock(&lock);
    return result;
}

/* Primary contexts. The driver counts their users, so we ask it whether one is still active. */

enum change { RETAINING, RELEASING, RESETTING };

struct call {
    struct primary *primary; /* NULL for a device that the driver will refuse, or that is not the tenant's */
    CUdevice device;
    enum change change;
    bool exclusive;
};

static struct call begin_call(CUdevice device, enum change change) {
    if (gpu_of_device(device) < 0)
        return (struct call){0};
    struct primary *primary = &primaries[driver_route()][device];
    pthread_mutex_lock(&lock);
    while (primary->has_exclusive_call)
        wait_for_change(&changed, &lock);
    bool exclusive = change == RESETTING || !primary->bytes || primary->users < (change == RETAINING ? 1 : 2);
    if (change != RETAINING)
        primary->users = exclusive ? 0 : primary->users - 1;
    primary->has_exclusive_call = exclusive;
    primary->shared_calls += !exclusive;
    while (exclusive && primary->shared_calls)
        wait_for_change(&changed, &lock);
    pthread_mutex_unlock(&lock);
    if (exclusive && change != RETAINING)
        gate_suspend_context(primary->context);
    return (struct call){primary, device, change, exclusive};
}

static bool is_active(CUdevice device) {
    unsigned flags;
    int active;
    return driver.cuDevicePrimaryCtxGetState(device, &flags, &active) != CUDA_SUCCESS || active;
}

/* A green context's blocks are its primary context's. */
static bool is_of_primary(CUcontext context, void *unused) {
    (void)unused;
    const struct created *created = find(context);
    return !created || !created->bytes;
}

/* Updates the charges after an exclusive call. Returns whether the context's resources are gone. */
static bool settle_primary(struct call call, bool was_reset) {
    int gpu = gpu_of_device(call.device);
    if (!call.primary->bytes)
        return false;
    bool active = is_active(call.device);
    pthread_mutex_lock(&lock);
    if (!active || was_reset)
        block_table_sweep(gpu, is_of_primary, NULL);
    if (!active) {
        refund_context(gpu, call.primary->bytes);
        call.primary->bytes = 0;
    }
    pthread_mutex_unlock(&lock);
    return !active || was_reset;
}

/* `retained` is where a retain has put the context. */
static CUresult finish_call(struct call call, CUresult result, const CUcontext *retained) {
    bool succeeded = result == CUDA_SUCCESS;
    if (!call.primary)
        return result;
    if (call.exclusive && call.change != RETAINING)
        gate_resume_context(call.primary->context,
                            succeeded && settle_primary(call, call.change == RESETTING));
    else if (call.exclusive && !succeeded)
        settle_primary(call, false);
    if (succeeded && retained)
        drop_stale(*retained);
    pthread_mutex_lock(&lock);
    if (succeeded && retained)
        call.primary->context = *retained;
    call.primary->users += succeeded && call.change == RETAINING;
    if (call.exclusive)
        call.primary->has_exclusive_call = false;
    else
        call.primary->shared_calls--;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult charge_primary(struct call call, CUdevice device) {
    if (call.primary && (!call.exclusive || call.primary->bytes))
        return CUDA_SUCCESS;
    CUresult result = reserve_context(device); /* which refuses a GPU that is not the tenant's */
    if (result == CUDA_SUCCESS && call.primary)
        call.primary->bytes = context_bytes(device);
    return result;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    REQUIRE(cuDevicePrimaryCtxRetain);
    struct call call = begin_call(device, RETAINING);
    CUresult result = charge_primary(call, device);
    if (result == CUDA_SUCCESS && (result = driver.cuDevicePrimaryCtxRetain(context, device)) != CUDA_SUCCESS)
        quota_note_answer(result, gpu_of_device(device), context_bytes(device));
    return finish_call(call, result, context);
}

CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc resources, CUdevice device, unsigned flags) {
    REQUIRE(cuGreenCtxCreate);
    struct call call = begin_call(device, RETAINING);
    CUresult result =
        charge_primary(call, device) ?: driver.cuGreenCtxCreate(green, resources, device, flags);
    CUcontext context;
    if (finish_call(call, result, NULL) == CUDA_SUCCESS &&
        driver.cuCtxFromGreenCtx(&context, *green) == CUDA_SUCCESS)
        remember(context, device, 0);
    return result;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
    REQUIRE(cuGreenCtxDestroy);
    CUcontext context = NULL;
    driver.cuCtxFromGreenCtx(&context, green);
    struct created *created = begin_ending(context);
    struct call call = begin_call(created ? created->device : CU_DEVICE_INVALID, RELEASING);
    CUresult result = driver.cuGreenCtxDestroy(green);
    finish_ending(created, context, result == CUDA_SUCCESS);
    return finish_call(call, result, NULL);
}

static CUresult end_primary(CUresult (*end)(CUdevice), CUdevice device, enum change change) {
    struct call call = begin_call(device, change);
    return finish_call(call, end(device), NULL);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    REQUIRE(cuDevicePrimaryCtxRelease);
    return end_primary(driver.cuDevicePrimaryCtxRelease, device, RELEASING);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    REQUIRE(cuDevicePrimaryCtxRelease_v2);
    return end_primary(driver.cuDevicePrimaryCtxRelease_v2, device, RELEASING);
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    REQUIRE(cuDevicePrimaryCtxReset);
    return end_primary(driver.cuDevicePrimaryCtxReset, device, RESETTING);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    REQUIRE(cuDevicePrimaryCtxReset_v2);
    return end_primary(driver.cuDevicePrimaryCtxReset_v2, device, RESETTING);
}
