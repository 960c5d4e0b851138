/* Our threads that call the driver. Any such call may block for as long as the program holds a context's
 * lock, so each context has a watcher thread of its own. */
#pragma once

#include "time/inflight.h"

/* Starts to track the context, releasing the gate's lock meanwhile. Returns NULL if that fails. */
struct context_state *watcher_start(CUcontext context);
bool watcher_start_on_memory(void);
/* Waits a while for the watchers to leave the driver. Call it after the gate has stopped, without its
 * lock. */
void watchers_await(void);
void watchers_after_fork(void);
