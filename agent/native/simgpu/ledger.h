/* The file that is a simulated machine: its cards, their timelines and the faults asked of them.
 * Every process maps it. Most of it is never touched, and so takes no disk. */
#pragma once

#include <fcntl.h>

#include "timeline.h"

/* Linux 3.15 has them, but the headers of glibc 2.17 do not. */
#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

#define LEDGER_MAGIC UINT64_C(0x5550474d49535346) /* "FSSIMGPU" */
#define LEDGER_VERSION 7                          /* of every struct in the file */
#define FIRST_DRIVER_VERSION "620.00"

enum {
    MAX_CARDS = 16, /* with their MIG instances */
    XID_HISTORY = 64,
    MAX_NVML_FAULTS = 16,
    MAX_CGROUP_LIMITS = 128,
    COMPUTE_MAJOR = 9,
    COMPUTE_MINOR = 0,
    UUID_TEXT_SIZE = sizeof "GPU-00000000-0000-0000-0000-000000000000",
};

/* Mirrored in sim/machine/ledger.py. A MIG instance is a card of its own, after all the whole ones. */
struct card_spec {
    uint64_t memory_bytes, reserved_bytes, context_bytes;
    uint8_t minor, numa_node;
    uint8_t nvlink_group; /* cards with the same one, but 0, are joined each to each */
    uint8_t clique;       /* not 0 if its links go to switches; the same for cards of one NVLink domain */
    uint16_t mig, cgroup_limits;
    uint16_t instance_id, parent, sevenths; /* all 0 unless it is a MIG instance */
    uint16_t capability;                    /* the minor number of its GPU instance's access file */
    uint8_t uuid[16];
    char name[64];
};

/* Mirrored in sim/machine/ledger.py. */
enum reading { READING_CELSIUS, READING_MILLIWATTS, READING_BUSY_PERCENT, READING_MEMORY_PERCENT, READINGS };

enum driver_state { DRIVER_LOADED, DRIVER_UNLOADED, DRIVER_MISMATCHED };

struct nvml_fault {
    char prefix[60]; /* of the names of the calls that fail */
    _Atomic uint32_t code;
};

struct cgroup_limit {
    _Atomic bool claimed;
    _Atomic uint64_t cgroup; /* written last; 0 while the entry limits nobody */
    _Atomic uint64_t soft_bytes, hard_bytes;
    char path[480];
};

/* These three are mirrored in sim/machine/ledger.py. */
enum checkpoint_call { CALL_LOCK, CALL_CHECKPOINT, CALL_RESTORE, CALL_UNLOCK, CHECKPOINT_CALLS };
enum checkpoint_fault { FAULT_NONE, FAULT_FAIL, FAULT_HANG, FAULT_CRASH, FAULT_CORRUPT };
struct checkpoint_costs {
    uint64_t latency_ns, out_bytes_per_us, in_bytes_per_us, nvml_lag_ns;
    uint64_t touches_pages; /* the copy takes real host memory */
};

/* Of the lane that has this serial. Only its own process writes it. */
struct checkpoint_record {
    _Atomic uint64_t serial, host_bytes, listed_until_ns, is_copying;
};

struct card {
    struct card_spec spec;

    _Atomic uint32_t lost;
    _Atomic uint32_t needs_reset, remap_failed;
    _Atomic uint64_t uncorrected_errors, slowdown_reasons;
    _Atomic uint64_t set_readings[READINGS]; /* one more than the value; 0 follows the load */
    _Atomic uint32_t failing_allocations;
    _Atomic uint64_t xid_count;
    _Atomic uint64_t xids[XID_HISTORY]; /* ordinal, from 1 << 32 | MIG instance << 16 | Xid */
    struct nvml_fault nvml_faults[MAX_NVML_FAULTS];
    struct cgroup_limit cgroup_limits[MAX_CGROUP_LIMITS];

    _Atomic uint32_t checkpoint_faults[CHECKPOINT_CALLS];
    _Atomic uint64_t bus_free_ns, failed_restores;
    struct checkpoint_record checkpoints[MAX_LANES]; /* by seat */

    _Atomic uint32_t meeting_seats; /* no seat from this one up has ever queued a kernel that waits */
    _Atomic uint64_t swept_ns;      /* when someone last looked for dead processes */
    _Atomic uint64_t head;          /* which draft is the card's timeline; see seat.h */
    struct journal journal;
    struct timeline drafts[2 * MAX_SEATS];
};

struct ledger_header {
    uint64_t magic;
    uint32_t version, card_count;
};

struct ledger_file {
    struct ledger_header header;
    _Atomic uint64_t last_serial;
    _Atomic uint64_t held_clock_ns; /* 0 while the machine follows CLOCK_MONOTONIC */
    _Atomic uint64_t allocation_delay_ns, nvml_delay_ns;
    _Atomic uint32_t xids_raised; /* on any card; a futex */
    _Atomic uint32_t driver_state;
    char driver_version[28]; /* empty for the first; changed only while the driver is unloaded */
    struct checkpoint_costs checkpoint_costs;
    struct card cards[];
};

struct ledger {
    struct ledger_file *file;
    int fd;
    uint32_t card_count;
};

static inline size_t ledger_size(uint32_t card_count) {
    return sizeof(struct ledger_file) + card_count * sizeof(struct card);
}

static inline uint64_t card_usable_bytes(const struct card *card) {
    return card->spec.memory_bytes - card->spec.reserved_bytes;
}

static inline uint32_t card_multiprocessors(const struct card *card) {
    return card->spec.instance_id ? card->spec.sevenths * (MULTIPROCESSORS / 7u) : MULTIPROCESSORS;
}

static inline struct checkpoint_record *lane_checkpoint(struct card *card, const struct lane *lane) {
    struct checkpoint_record *record = &card->checkpoints[lane->seat % MAX_LANES];
    return record->serial == lane->serial ? record : NULL;
}

/* A whole card is its own parent. */
static inline struct card *card_parent(const struct ledger *ledger, struct card *card) {
    return card->spec.instance_id ? &ledger->file->cards[card->spec.parent] : card;
}

static inline unsigned card_pci_bus(const struct ledger *ledger, struct card *card) {
    return 0x10 + (unsigned)(card_parent(ledger, card) - ledger->file->cards);
}

/* Returns 0 or an errno value; EPROTO means that the file is not a ledger of this version. */
int ledger_open(struct ledger *ledger, const char *path);
/* Closing any descriptor of a file drops all the process's POSIX locks on it, and so ends its lanes. */
void ledger_close(struct ledger *ledger);
/* Opens the machine that this library is installed in, and lists the cards whose device files are in view.
 * Returns their number, or -1 if there is no machine. */
int ledger_discover(struct ledger *ledger, struct card *visible[MAX_CARDS]);

/* A process that has the driver open holds a read lock on one byte, so a write lock proves that none has. */
bool ledger_lock_driver(const struct ledger *ledger, short type);

uint64_t ledger_now_ns(const struct ledger *ledger);
void card_uuid_text(const struct card *card, char text[UUID_TEXT_SIZE]);
uint64_t monotonic_ns(void);
void sleep_ns(uint64_t duration_ns);
