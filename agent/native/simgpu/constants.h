/* Every figure that gives the simulated GPU its size and speed. "Guess" means that no card has measured it
 * yet; the GPU kit prints what a card says beside these names. The memory that a card reserves, and that a
 * context takes, are set for each card in sim/machine/cards.py. */
#pragma once

#include <stdint.h>

#define US UINT64_C(1000)
#define MS UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)

/* The card. */

enum {
    MULTIPROCESSORS = 100, /* chosen so that one is a percent; an H100 has 114 or 132 */
    CHANNELS = 8,          /* of each process: the documented default of CUDA_DEVICE_MAX_CONNECTIONS */
    QUEUE_DEPTH = 1024,    /* guess: the jobs that a channel holds before a launch blocks */
};

#define SLICE_NS (2 * MS)           /* guess: a process's time slice */
#define SWITCH_NS (25 * US)         /* guess: to switch to another process */
#define INTERFERENCE 0.1            /* guess: the most that kernels which run together cost each other */
#define SAMPLE_PERIOD_NS (200 * MS) /* nvml.h promises a period between 1/6 s and 1 s */

/* The model of an ordinary kernel: its length follows the threads of its grid. Both are guesses. */

#define KERNEL_THREAD_NS 1
#define SHORTEST_KERNEL_NS (2 * US)

/* Copies and sets. Bytes a nanosecond are GB/s. */

#define COPY_LATENCY_NS (2 * US) /* guess */
#define BUS_BYTES_PER_NS 25      /* guess: four fifths of the 31.5 GB/s of sixteen lanes of PCIe 4.0 */
#define CARD_BYTES_PER_NS 1000   /* guess: half of the 2 TB/s of an A100, as a copy both reads and writes */

/* The host's time in each call, which the calling thread spends on its processor. All are guesses. */

#define CALL_NS 100              /* any call that is not named below */
#define LAUNCH_CALL_NS (4 * US)  /* a kernel, a graph, a copy or a set */
#define RECORD_CALL_NS (1 * US)  /* recording an event; making a stream wait or write */
#define QUERY_CALL_NS 500        /* asking after an event or a stream */
#define MEMORY_CALL_NS (10 * US) /* an allocation or a free of device memory */

/* The host's time in loading code, during which it holds the context's lock. Both are guesses. */

#define MODULE_LOAD_NS (1 * MS)
#define KERNEL_LOAD_NS (2 * MS) /* at its first launch in each context */

/* Checkpoints. The speeds are those reported for 23 GB on an RTX 4090; the times, for an RTX PRO 6000. */

#define CHECKPOINT_LATENCY_NS (300 * MS) /* each way */
#define CHECKPOINT_BYTES_PER_US 4600
#define RESTORE_BYTES_PER_US 7000
#define CHECKPOINT_NVML_LAG_NS SECOND /* for which NVML still lists a checkpointed process */
