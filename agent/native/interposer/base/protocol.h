/* What the interposer shares with the arbiter; fairslice/arbiter/wire.py is the other end.
 * A container keeps its library for life, so a released layout only grows at its end: any other
 * change gets a new version.
 *
 * A message bears the version that brought its kind. The serial of a hello is the latest version that the
 * process speaks, or 0 for version 1, and the arbiter sends it nothing later. The process sends nothing of
 * version 2 until it has heard some. */
#pragma once

#include "base/base.h"

#define PROTOCOL_VERSION 2
#define MAX_GPUS 16

enum message_kind {
    MESSAGE_HELLO = 1,    /* to the arbiter, with the descriptor of a `struct status` */
    MESSAGE_REPORT = 2,   /* to the arbiter */
    MESSAGE_ORDER = 3,    /* from the arbiter */
    MESSAGE_ALIVE = 4,    /* from the arbiter, in answer to REPORT_PING */
    MESSAGE_OBSERVED = 5, /* from the arbiter: the memory that NVML sees this process hold */
    MESSAGE_REFUSED = 6,  /* to the arbiter: the status has new refusals */
    MESSAGE_LIMITS = 7,   /* version 2, from the arbiter: the limits file may have changed */
    MESSAGE_MEMORY = 8,   /* version 2, to the arbiter: `memory` in the status has changed */
};

static inline uint8_t version_of(enum message_kind kind) {
    return kind < MESSAGE_LIMITS ? 1 : 2;
}

/* fairslice/core/elastic/processes.py says what each of these means. */
enum memory_state {
    MEMORY_AWAKE,
    MEMORY_LOCKED,
    MEMORY_SUSPENDED,
    MEMORY_RESTORING,
    MEMORY_REFUSED,
    MEMORY_LOST
};
enum obstacle {
    OBSTACLE_NONE,
    OBSTACLE_NOT_YET_REHEARSED,
    OBSTACLE_HOST_MEMORY,
    OBSTACLE_NOT_WRAPPED, /* this and those after it are for good */
    OBSTACLE_REHEARSAL,
    OBSTACLE_SHARED_MEMORY,
    OBSTACLE_SECOND_DRIVER,
};

enum hello_flag { HELLO_MPS_CLIENT = 1 };
enum report_flag { REPORT_WANTS = 1, REPORT_BUSY = 2, REPORT_PING = 4, REPORT_STUCK = 8 };

/* fairslice/core/arbitration/protocol.py says what each means. */
enum gate_state { GATE_CLOSED = 0, GATE_TURN = 1, GATE_FREE = 2, GATE_PERMIT = 3, GATE_STEP = 4 };
#define ORDER_SHARED 0x100

struct message {
    uint8_t version;
    uint8_t kind;
    uint16_t state;  /* hello or report flags; an order's gate state and flag; the GPU observed */
    uint32_t serial; /* of the order, or of the last order obeyed */
    int64_t amount;  /* a report's remaining ns; an order's window in ns; the bytes observed */
    /* In an order: how long a turn lasts after its work ends, or how long a drain may go unreported. In a
     * report: how long the process was idle before it closed its own gate. */
    int64_t idle_ns;
};

/* Kernels are counted by length: up to 10 us, up to ten times that, and so on; the last has the rest. */
#define KERNEL_BUCKETS 8
#define SHORTEST_BUCKET_NS (10 * US)

struct sums {
    _Atomic uint64_t unarbitrated_ns; /* GPU time used outside turns: alone, or with no arbiter */
    _Atomic uint64_t kernel_ns, kernels[KERNEL_BUCKETS];
    _Atomic uint64_t sized_ns, filled_ns, pauses, paused_ns; /* `Traits` in fairslice/core/tenants/usage.py */
    _Atomic uint64_t refusals[MAX_GPUS];
};

/* One process's figures, which the arbiter reads when it likes, even after the process has died.
 * GPUs are in the order of the limits file. */
struct status {
    /* `Progress` and `KernelTotals` in fairslice/core/arbitration/protocol.py say what these are. */
    _Atomic int64_t work_ns, unused[3];
    _Atomic int64_t beside_ns, beside_alone_ns;
    _Atomic int64_t running_ns;
    /* The process raises `total`. The arbiter notes in `collected` how much of it has been counted, so
     * that its successor counts nothing twice. */
    struct sums total, collected;
    struct {
        _Atomic uint64_t used_bytes;
        _Atomic uint64_t context_bytes;                        /* the part of that which is for contexts */
        _Atomic uint64_t unseen_bytes;                         /* more, which no hooked call asked for */
        _Atomic uint64_t peak_bytes;                           /* of used and unseen together */
        _Atomic uint64_t refused_bytes, used_at_refusal_bytes; /* the latest refusal; the tenant's use then */
    } gpus[MAX_GPUS];
    /* A program that runs out of memory may release its context and end before it is next read. */
    _Atomic uint64_t peak_context_bytes[MAX_GPUS];
    /* The time in which its finished work ran on each, in turns and outside them. */
    _Atomic uint64_t worked_ns[MAX_GPUS];
    /* Whether the latest refusal was the driver's, of memory that the quota allowed. */
    _Atomic uint8_t refused_by_driver[MAX_GPUS];
    /* Since version 2. `ProcessMemory` in fairslice/core/elastic/processes.py says what these are. */
    struct {
        _Atomic uint64_t revision, wanted_bytes;
        _Atomic int64_t idle_ns;
        _Atomic uint32_t state, obstacle, waiting_calls;
        char woken_by[52];
    } memory;
};
