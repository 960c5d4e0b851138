/* Events of our own, recorded around a launch, that tell when it ends and how long it took.
 * Everything here calls the driver, which may block, so the caller holds no lock. */
#pragma once

#include "time/grid.h"

/* One launch, with those that went unmarked before it on its stream. */
struct work {
    uint64_t kernel; /* 0 if there are only unmarked launches */
    struct grid grid;
    int64_t cost_ns; /* of the marked launch, estimated */
    int64_t low_ns;  /* the least that it is likely to take */
    int unmarked;
    int64_t unmarked_ns, unmarked_since_ns; /* their estimated length, and a time before the first of them */
    bool unknown;                           /* the kernel has never been timed */
    bool doubted;                           /* it has lately run far longer than its estimate */
    bool timed;
    bool beside; /* it ran beside other tenants' kernels, so its time measures their interference */
};

struct marker {
    struct marker *next;
    CUevent begin, end; /* only timed markers have `begin` */
    CUcontext context;
    CUstream stream;
    struct work work;
    /* The host's clock when `begin` was recorded, when the launch returned, and when `end` was recorded. */
    int64_t opened_ns, launched_ns, closed_ns;
    /* Written by the thread that polls. */
    bool finished;
    int64_t span_ns;
};

/* Makes the context current and relaxes the capture mode, so that our events invalidate no capture. */
struct saved_context {
    bool pushed;
    CUstreamCaptureMode mode;
};
struct saved_context context_enter(CUcontext context);
void context_leave(struct saved_context before);

/* Returns NULL if the driver gives no events. */
struct marker *marker_create(CUcontext context, bool timed);

/* These two go either side of the launch. */
void marker_begin(struct marker *marker);
bool marker_end(struct marker *marker);

/* Call these after `context_enter`. An event whose query fails counts as finished. */
bool marker_has_started(const struct marker *marker);
bool marker_has_finished(const struct marker *marker);
/* From `begin` to `end`, or 0 if that is not known. */
int64_t marker_span_ns(const struct marker *marker);
