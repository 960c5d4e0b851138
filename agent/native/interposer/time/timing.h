/* The gate's constants that its model shares. A test holds fairslice/sim/gpu/timing.py to them. */
#pragma once

#include "base/base.h"

/* A kernel that is believed short may turn out long, so the number queued is bounded too. */
#define TURN_LAUNCHES 64
#define FREE_LAUNCHES 256
/* In company, a window of this size also allows as many as being alone. */
#define WIDE_WINDOW_NS (8 * MS)
/* However plain it seems that queued work is just long, past its estimate by this much a launch goes. */
#define PATIENCE_NS (1 * SECOND)
/* In a shared turn a launch may be this late just from waiting for the others' slices. */
#define OTHERS_SLICES_NS (8 * MS)
#define HEARTBEAT_NS (50 * MS) /* while busy; the arbiter dismisses a process after three are missed */
/* "Drained" is said this early, so that the next holder's first launch arrives as our last one ends. */
#define HAND_OVER_NS (150 * US)
/* Our last launch may then wait out a hardware slice of the next holder's. Beyond that, we were wrong. */
#define LATE_NS (3 * MS)
/* A step that no waiting launch can take lapses. */
#define STEP_NS (1 * MS)
#define STUCK_NS (100 * MS)
/* A stream has stalled when its work takes twice its estimate and this much more: several hardware slices. */
#define STALL_NS (10 * MS)
/* A wait for the GPU to come back to the process is a small part of a kernel of this length. */
#define LONG_KERNEL_NS (1 * MS)
#define MEAN_SAMPLES 16 /* an estimate is the mean of about so many */
#define GROWTH_PARTS 32 /* one that is only an upper bound rises by at most one of these with each sample */
