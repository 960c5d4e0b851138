/* The gate's constants that its model shares. A test holds fairslice/sim/gpu/timing.py to them. */
#pragma once

#include "base/base.h"

/* A kernel that is believed short may turn out long, so the number queued is bounded too. */
#define TURN_LAUNCHES 64
#define FREE_LAUNCHES 256
/* In a shared turn, a window of at least this size also allows FREE_LAUNCHES. */
#define WIDE_WINDOW_NS (8 * MS)
/* A queued kernel may depend on the launch that we are holding. To avoid deadlock, we release the launch once
 * the queue is this far past its estimated end. */
#define PATIENCE_NS (1 * SECOND)
/* In a shared turn a launch may be this late just from waiting for the others' slices. */
#define OTHERS_SLICES_NS (8 * MS)
#define HEARTBEAT_NS (50 * MS) /* while busy; the arbiter dismisses a process after three are missed */
/* We report "drained" this early, so that the next tenant's first launch arrives as our last one ends. */
#define HAND_OVER_NS (150 * US)
/* Our last launch may then wait for one hardware time slice of the next tenant's. If it is later than this,
 * we report that we are busy after all. */
#define LATE_NS (3 * MS)
/* An order to step expires after this long if no launch has used it. */
#define STEP_NS (1 * MS)
#define STUCK_NS (100 * MS)
/* A stream has stalled when its work takes twice its estimate and this much more: several hardware slices. */
#define STALL_NS (10 * MS)
/* For a kernel this long, a wait for the GPU to switch back to the process hardly affects its timing. */
#define LONG_KERNEL_NS (1 * MS)
#define MEAN_SAMPLES 16 /* an estimate is the mean of about this many samples */
/* An estimate that is only an upper bound grows by at most one part in this many with each sample. */
#define GROWTH_PARTS 32
