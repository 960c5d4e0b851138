/* The gate holds launches until the tenant has a turn. One gate serves all the process's threads and GPUs.
 * Our own threads open and close it as the arbiter orders (arbiter_client.h), and follow the work in each
 * context (watcher.h). */
#pragma once

#include "time/batch.h"
#include "time/marker.h"

bool gate_start(int status_fd);
void gate_stop(void);
void gate_after_fork(void);
/* process/subsystems.h describes these two. */
bool gate_is_drained(void);
void gate_report_memory(void);

/* These two go around a call that may destroy the context. The caller must hold no lock. */
void gate_suspend_context(CUcontext context);
void gate_resume_context(CUcontext context, bool ended);

struct admission {
    bool admitted; /* false for a launch that is only recorded in a graph, or that the driver will refuse */
    bool may_load; /* the kernel is new to us, so the driver may load it now */
    bool opens_batch; /* false behind late work, which may be a kernel that has grown longer */
    struct marker *marker;
};

/* Every launch that no batch takes goes between these two. */
struct admission gate_enter(uint64_t kernel, struct grid grid, CUstream stream);
CUresult gate_leave(struct admission admission, CUresult result);
