/* The machine's back door, for sim/machine/ledger.py: creates a ledger, reads it and injects faults.
 * It is never installed beside the driver. Callers check card numbers, and make one call at a time. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../seat.h"

#define EXPORT __attribute__((visibility("default")))

/* These two are mirrored in sim/machine/ledger.py. */
struct process_report {
    uint64_t serial, pid, alive;
    uint64_t memory_bytes, peak_memory_bytes;
    uint64_t busy_ns, kernels_done, queued_ns, longest_wait_ns, stalled_ns, calls;
    uint64_t host_bytes, is_copying;
};

struct card_report {
    uint64_t now_ns, busy_ns, used_bytes, failed_restores, process_count;
    struct process_report processes[REMEMBERED_DEPARTURES + MAX_LANES];
};

/* Makes an empty file a ledger. Returns 0 or an errno value. */
EXPORT int simgpu_format(int fd, const struct card_spec *specs, uint32_t count) {
    struct ledger_header header = {.magic = LEDGER_MAGIC, .version = LEDGER_VERSION, .card_count = count};
    if (ftruncate(fd, (off_t)ledger_size(count)) != 0 || pwrite(fd, &header, sizeof header, 0) < 0)
        return errno;
    struct checkpoint_costs costs = {CHECKPOINT_LATENCY_NS, CHECKPOINT_BYTES_PER_US, RESTORE_BYTES_PER_US,
                                     CHECKPOINT_NVML_LAG_NS, false};
    if (pwrite(fd, &costs, sizeof costs, offsetof(struct ledger_file, checkpoint_costs)) < 0)
        return errno;
    for (uint32_t i = 0; i < count; i++)
        if (pwrite(fd, &specs[i], sizeof specs[i], (off_t)ledger_size(i)) < 0)
            return errno;
    return 0;
}

/* Returns NULL and sets errno on failure. */
EXPORT struct ledger *simgpu_open(const char *path) {
    struct ledger *ledger = malloc(sizeof *ledger);
    int error = ledger ? ledger_open(ledger, path) : ENOMEM;
    if (!error)
        return ledger;
    free(ledger);
    errno = error;
    return NULL;
}

EXPORT void simgpu_close(struct ledger *ledger) {
    /* A process that also uses CUDA keeps the descriptor: closing it would end that process's lanes. */
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (cuda) {
        dlclose(cuda);
        ledger->fd = -1;
    }
    ledger_close(ledger);
    free(ledger);
}

EXPORT uint32_t simgpu_describe(const struct ledger *ledger, struct card_spec specs[MAX_CARDS]) {
    for (uint32_t i = 0; i < ledger->card_count; i++)
        specs[i] = ledger->file->cards[i].spec;
    return ledger->card_count;
}

static void report_lane(struct card_report *report, struct card *card, const struct lane *lane, pid_t pid,
                        bool alive) {
    const struct checkpoint_record *checkpoint = alive ? lane_checkpoint(card, lane) : NULL;
    report->processes[report->process_count++] = (struct process_report){
        .serial = lane->serial,
        .pid = pid > 0 ? (uint64_t)pid : 0,
        .alive = alive,
        .memory_bytes = alive ? lane->memory_bytes : 0,
        .peak_memory_bytes = lane->peak_memory_bytes,
        .busy_ns = lane->busy_ns,
        .kernels_done = lane->kernels_done,
        .queued_ns = alive ? lane->queued_ns : 0,
        .longest_wait_ns = lane->longest_wait_ns,
        .stalled_ns = lane->stalled_ns,
        .calls = lane->calls,
        .host_bytes = checkpoint ? checkpoint->host_bytes : 0,
        .is_copying = checkpoint && checkpoint->is_copying,
    };
}

/* The kernel forgets a dead process's PID. The one that it wrote down holds only in its own namespace. */
static pid_t remembered_pid(const struct lane *lane, uint32_t pid_namespace) {
    return pid_namespace != 0 && lane->pid_namespace == pid_namespace ? (pid_t)lane->pid : 0;
}

EXPORT bool simgpu_snapshot(struct ledger *ledger, uint32_t gpu, struct card_report *report) {
    static struct seat seat;
    struct card *card = &ledger->file->cards[gpu];
    if (!seat_observe(&seat, ledger, card))
        return false;
    const struct timeline *view = &seat.view;
    report->now_ns = view->now_ns;
    report->busy_ns = view->busy_ns;
    report->used_bytes = view->used_bytes;
    report->failed_restores = card->failed_restores;
    report->process_count = 0;

    uint32_t pid_namespace = own_pid_namespace();
    uint64_t forgotten = view->departures - min_u64(view->departures, REMEMBERED_DEPARTURES);
    for (uint64_t ordinal = forgotten + 1; ordinal <= view->departures; ordinal++) {
        const struct departure *record = &card->journal.departed[ordinal % REMEMBERED_DEPARTURES];
        if (record->ordinal == ordinal)
            report_lane(report, card, &record->lane, remembered_pid(&record->lane, pid_namespace), false);
    }
    for (uint32_t i = 0; i < view->lane_count; i++) {
        pid_t pid = lane_pid(ledger, &view->lanes[i]);
        report_lane(report, card, &view->lanes[i],
                    pid < 0 ? remembered_pid(&view->lanes[i], pid_namespace) : pid, true);
    }
    return true;
}

/* The path of the cgroup in one entry of the card's limits, with the soft and the hard limit; NULL if the
 * entry is unused. */
EXPORT const char *simgpu_cgroup_limit(struct ledger *ledger, uint32_t gpu, uint32_t index,
                                       uint64_t bytes[2]) {
    const struct cgroup_limit *limit = &ledger->file->cards[gpu].cgroup_limits[index];
    if (!limit->cgroup)
        return NULL;
    bytes[0] = limit->soft_bytes;
    bytes[1] = limit->hard_bytes;
    return limit->path;
}

/* Stops the clock if it is running, then moves it on. */
EXPORT void simgpu_advance_clock(struct ledger *ledger, uint64_t duration_ns) {
    ledger->file->held_clock_ns = ledger_now_ns(ledger) + duration_ns;
}

EXPORT void simgpu_release_clock(struct ledger *ledger) {
    ledger->file->held_clock_ns = 0;
}

EXPORT void simgpu_raise_xid(struct ledger *ledger, uint32_t gpu, uint32_t xid) {
    struct card *card = card_parent(ledger, &ledger->file->cards[gpu]);
    uint32_t event = (uint32_t)ledger->file->cards[gpu].spec.instance_id << 16 | (uint16_t)xid;
    /* The marks that these leave on a real card, until it is reset or replaced. */
    card->uncorrected_errors += xid == 48 || xid == 95;
    card->remap_failed |= xid == 64;
    card->needs_reset |=
        xid == 48 || xid == 64 || xid == 74 || xid == 79 || xid == 95 || xid == 119 || xid == 120;
    for (bool written = false; !written;) {
        uint64_t count = card->xid_count;
        _Atomic uint64_t *entry = &card->xids[count % XID_HISTORY];
        uint64_t old = *entry;
        written =
            old >> 32 <= count && atomic_compare_exchange_strong(entry, &old, (count + 1) << 32 | event);
        /* Whoever wrote the entry may have died before counting it. */
        atomic_compare_exchange_strong(&card->xid_count, &count, count + 1);
    }
    ledger->file->xids_raised++;
    syscall(SYS_futex, &ledger->file->xids_raised, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

EXPORT void simgpu_set_lost(struct ledger *ledger, uint32_t gpu, bool lost) {
    struct card *cards = ledger->file->cards;
    for (struct card *card = cards; card < cards + ledger->card_count; card++)
        if (card_parent(ledger, card) == card_parent(ledger, &cards[gpu]))
            card->lost = lost;
}

EXPORT void simgpu_set_ecc_errors(struct ledger *ledger, uint32_t gpu, uint64_t count) {
    ledger->file->cards[gpu].uncorrected_errors = count;
}

EXPORT void simgpu_repair(struct ledger *ledger, uint32_t gpu) {
    struct card *card = card_parent(ledger, &ledger->file->cards[gpu]);
    card->uncorrected_errors = 0;
    card->needs_reset = card->remap_failed = false;
    simgpu_set_lost(ledger, gpu, false);
}

EXPORT void simgpu_set_reading(struct ledger *ledger, uint32_t gpu, uint32_t reading,
                               uint64_t value_plus_one) {
    ledger->file->cards[gpu].set_readings[reading] = value_plus_one;
}

EXPORT void simgpu_set_slowdown(struct ledger *ledger, uint32_t gpu, uint64_t reasons) {
    ledger->file->cards[gpu].slowdown_reasons = reasons;
}

/* False while a process has the driver open. */
EXPORT bool simgpu_unload_driver(struct ledger *ledger) {
    if (!ledger_lock_driver(ledger, F_WRLCK))
        return false;
    ledger->file->driver_state = DRIVER_UNLOADED;
    ledger_lock_driver(ledger, F_UNLCK);
    return true;
}

/* False if a driver is loaded already. */
EXPORT bool simgpu_load_driver(struct ledger *ledger, const char *version, bool mismatched) {
    if (ledger->file->driver_state != DRIVER_UNLOADED)
        return false;
    snprintf(ledger->file->driver_version, sizeof ledger->file->driver_version, "%s", version);
    ledger->file->driver_state = mismatched ? DRIVER_MISMATCHED : DRIVER_LOADED;
    return true;
}

/* False if the card has no room for another fault. */
EXPORT bool simgpu_fail_nvml(struct ledger *ledger, uint32_t gpu, const char *prefix, uint32_t code) {
    struct nvml_fault *faults = ledger->file->cards[gpu].nvml_faults, *unused = NULL;
    for (struct nvml_fault *fault = faults; fault < faults + MAX_NVML_FAULTS; fault++) {
        if (strncmp(fault->prefix, prefix, sizeof fault->prefix - 1) == 0) {
            fault->code = code;
            return true;
        }
        if (fault->code == 0)
            unused = fault;
    }
    if (unused) {
        snprintf(unused->prefix, sizeof unused->prefix, "%s", prefix);
        unused->code = code;
    }
    return unused || code == 0;
}

EXPORT void simgpu_fail_allocations(struct ledger *ledger, uint32_t gpu, uint32_t count) {
    ledger->file->cards[gpu].failing_allocations = count;
}

EXPORT void simgpu_delay_allocations(struct ledger *ledger, uint64_t delay_ns) {
    ledger->file->allocation_delay_ns = delay_ns;
}

EXPORT void simgpu_delay_nvml(struct ledger *ledger, uint64_t delay_ns) {
    ledger->file->nvml_delay_ns = delay_ns;
}

EXPORT struct checkpoint_costs *simgpu_checkpoint_costs(struct ledger *ledger) {
    return &ledger->file->checkpoint_costs;
}

EXPORT void simgpu_fail_checkpoints(struct ledger *ledger, uint32_t gpu, uint32_t call, uint32_t fault) {
    ledger->file->cards[gpu].checkpoint_faults[call] = fault;
}
