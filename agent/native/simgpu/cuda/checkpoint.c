/* The checkpoint calls, for the caller's own process. The states and most errors are those of cuda.h. That a
 * restore without room fails for good, and that an importer is never restored, are reports from users. */
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "memory/contents.h"
#include "memory/virtual.h"

#define FIRST_DRIVER 570
#define POLL_NS MS
#define BUS_TURN_NS (20 * MS) /* copies that overlap take the bus in turns of this length */

static CUprocessState state = CU_PROCESS_STATE_RUNNING;
static bool is_changing; /* a call has let go of the mutex, to sleep */
static pthread_cond_t unlocked = PTHREAD_COND_INITIALIZER;
static struct saved {
    uint64_t bytes;
    uint32_t contexts;
    void *pages;
} saved[MAX_CARDS];

#define EACH_USED_DEVICE(device)                                                                             \
    for (struct device *device = next_used(-1); device; device = next_used(device->ordinal))

static struct device *next_used(CUdevice ordinal) {
    for (struct device *device; device_find(++ordinal, &device) == CUDA_SUCCESS;)
        if (device->seat)
            return device;
    return NULL;
}

static const struct lane *own_lane(struct device *device) {
    seat_commit(device->seat, (struct change){.kind = CHANGE_NONE});
    return timeline_lane(&device->seat->view, device->seat->serial);
}

static struct checkpoint_record *own_record(struct device *device) {
    struct checkpoint_record *record = &device->card->checkpoints[device->seat->index];
    if (record->serial != device->seat->serial) {
        record->host_bytes = record->listed_until_ns = record->is_copying = 0;
        record->serial = device->seat->serial;
    }
    return record;
}

CUresult checkpoint_await_unlock(void) {
    while (state != CU_PROCESS_STATE_FAILED && (state != CU_PROCESS_STATE_RUNNING || is_changing))
        TRY(driver_wait(&unlocked));
    return state == CU_PROCESS_STATE_FAILED ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

static CUresult check_target(int pid) {
    const char *version = *ledger.file->driver_version ? ledger.file->driver_version : FIRST_DRIVER_VERSION;
    REQUIRE(pid > 0);
    return pid == getpid() && atoi(version) >= FIRST_DRIVER ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult suffer_faults(enum checkpoint_call call) {
    EACH_USED_DEVICE(device) {
        _Atomic uint32_t *fault = &device->card->checkpoint_faults[call];
        while (*fault == FAULT_HANG)
            TRY(driver_sleep(10 * POLL_NS));
        if (*fault == FAULT_CRASH)
            raise(SIGKILL);
        if (*fault == FAULT_CORRUPT)
            contents_corrupt();
        REQUIRE_OR(*fault != FAULT_FAIL && !device->card->lost, CUDA_ERROR_OPERATING_SYSTEM);
    }
    return CUDA_SUCCESS;
}

static CUresult change_state(int pid, enum checkpoint_call call, CUprocessState from, CUprocessState to,
                             CUresult (*work)(unsigned), unsigned timeout_ms) {
    CUresult entered __attribute__((cleanup(driver_leave))) = driver_enter();
    TRY(entered);
    TRY(check_target(pid));
    REQUIRE_OR(state != CU_PROCESS_STATE_FAILED, CUDA_ERROR_OPERATING_SYSTEM);
    REQUIRE_OR(state == from && !is_changing, CUDA_ERROR_ILLEGAL_STATE);
    is_changing = true;
    CUresult result = suffer_faults(call) ?: work ? work(timeout_ms) : CUDA_SUCCESS;
    is_changing = false;
    if (result == CUDA_SUCCESS) {
        state = to;
    } else if (call == CALL_RESTORE) {
        state = CU_PROCESS_STATE_FAILED;
        EACH_USED_DEVICE(device)
        device->card->failed_restores++;
    }
    pthread_cond_broadcast(&unlocked);
    return result;
}

static bool has_jobs(struct device *device) {
    const struct lane *lane = own_lane(device);
    for (int i = 0; lane && i < CHANNELS; i++)
        if (lane->channels[i].jobs_done < lane->channels[i].jobs_submitted)
            return true;
    return false;
}

static CUresult drain(unsigned timeout_ms) {
    uint64_t end_ns = timeout_ms ? monotonic_ns() + timeout_ms * MS : UINT64_MAX;
    EACH_USED_DEVICE(device) {
        while (has_jobs(device)) {
            REQUIRE_OR(monotonic_ns() < end_ns, CUDA_ERROR_NOT_READY);
            TRY(driver_sleep(POLL_NS));
        }
    }
    return CUDA_SUCCESS;
}

static CUresult copy_over_bus(struct device *device, uint64_t bytes, uint64_t bytes_per_us) {
    _Atomic uint64_t *bus_free_ns = &device->card->bus_free_ns;
    own_record(device)->is_copying = true;
    TRY(driver_sleep(ledger.file->checkpoint_costs.latency_ns));
    uint64_t end_ns = monotonic_ns();
    for (uint64_t left_ns = bytes / bytes_per_us * US, turn_ns; left_ns; left_ns -= turn_ns) {
        turn_ns = min_u64(left_ns, BUS_TURN_NS);
        uint64_t free_ns = *bus_free_ns;
        while (!atomic_compare_exchange_weak(bus_free_ns, &free_ns, max_u64(free_ns, end_ns) + turn_ns)) {
        }
        end_ns = max_u64(free_ns, end_ns) + turn_ns;
        TRY(driver_sleep(end_ns - min_u64(end_ns, monotonic_ns())));
    }
    own_record(device)->is_copying = false;
    return CUDA_SUCCESS;
}

static bool is_managed_or_exported(void *object) {
    const struct range *range = object;
    return range->use == RANGE_MANAGED || range->is_exported;
}

static bool is_opened(void *range) {
    return ((struct range *)range)->use == RANGE_IMPORTED;
}

static bool is_exported(void *physical) {
    return ((struct physical *)physical)->exported;
}

static bool is_imported(void *physical) {
    return ((struct physical *)physical)->imported;
}

static CUresult move_to_host(unsigned unused) {
    (void)unused;
    const struct checkpoint_costs *costs = &ledger.file->checkpoint_costs;
    REQUIRE_OR(!object_any(KIND_RANGE, is_managed_or_exported) && !object_any(KIND_PHYSICAL, is_exported),
               CUDA_ERROR_NOT_SUPPORTED);
    EACH_USED_DEVICE(device)
    REQUIRE_OR(!device->card->spec.instance_id && !device->mps.server, CUDA_ERROR_NOT_SUPPORTED);
    EACH_USED_DEVICE(device) {
        const struct lane *lane = own_lane(device);
        struct saved *own = &saved[device->ordinal];
        *own = (struct saved){lane->memory_bytes, lane->contexts, MAP_FAILED};
        if (costs->touches_pages)
            own->pages = mmap(NULL, own->bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        TRY(copy_over_bus(device, own->bytes, costs->out_bytes_per_us));
        own_record(device)->host_bytes = own->bytes;
        seat_commit(device->seat, (struct change){.kind = CHANGE_CONTEXT,
                                                  .serial = device->seat->serial,
                                                  .amount = -(int64_t)own->bytes,
                                                  .contexts = -(int)own->contexts});
        own_record(device)->listed_until_ns = monotonic_ns() + costs->nvml_lag_ns;
    }
    return CUDA_SUCCESS;
}

static CUresult move_to_cards(unsigned unused) {
    (void)unused;
    REQUIRE_OR(!object_any(KIND_RANGE, is_opened) && !object_any(KIND_PHYSICAL, is_imported),
               CUDA_ERROR_OPERATING_SYSTEM);
    EACH_USED_DEVICE(device) {
        const struct saved *own = &saved[device->ordinal];
        struct change change = {.kind = CHANGE_CONTEXT,
                                .serial = device->seat->serial,
                                .amount = (int64_t)own->bytes,
                                .contexts = (int)own->contexts};
        own_record(device)->listed_until_ns = 0;
        seat_sweep(device->seat);
        REQUIRE_OR(seat_commit(device->seat, change), CUDA_ERROR_OUT_OF_MEMORY);
        TRY(copy_over_bus(device, own->bytes, ledger.file->checkpoint_costs.in_bytes_per_us));
        own_record(device)->host_bytes = 0;
        if (own->pages != MAP_FAILED)
            munmap(own->pages, own->bytes);
    }
    return CUDA_SUCCESS;
}

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs *arguments) {
    return change_state(pid, CALL_LOCK, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED, drain,
                        arguments ? arguments->timeoutMs : 0);
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs *arguments) {
    (void)arguments;
    return change_state(pid, CALL_CHECKPOINT, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED,
                        move_to_host, 0);
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs *arguments) {
    REQUIRE_OR(!arguments || !arguments->gpuPairsCount, CUDA_ERROR_NOT_SUPPORTED);
    return change_state(pid, CALL_RESTORE, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED,
                        move_to_cards, 0);
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs *arguments) {
    (void)arguments;
    return change_state(pid, CALL_UNLOCK, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING, NULL, 0);
}

CUresult cuCheckpointProcessGetState(int pid, CUprocessState *answer) {
    CUresult entered __attribute__((cleanup(driver_leave))) = driver_enter();
    TRY(entered);
    TRY(check_target(pid));
    REQUIRE(answer);
    *answer = state;
    return CUDA_SUCCESS;
}

/* Any thread may restore here, so this names the caller. */
CUresult cuCheckpointProcessGetRestoreThreadId(int pid, int *thread) {
    CUprocessState unused;
    TRY(cuCheckpointProcessGetState(pid, &unused));
    REQUIRE(thread);
    *thread = (int)syscall(SYS_gettid);
    return CUDA_SUCCESS;
}
