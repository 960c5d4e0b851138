/* Our threads that call the driver. Any such call may block for as long as the program holds a context's
 * lock, so each context has a thread of its own, and the keeper's thread makes no such call. */
#pragma once

#include "time/inflight.h"

/* Adds a site for the context, with its watcher. NULL if that fails. The lock is let go meanwhile. */
struct context_state *watcher_start(CUcontext context);
bool watcher_start_on_memory(void);
/* After the gate has stopped, and without its lock: waits a while for the watchers to leave the driver. */
void watchers_await(void);
void watchers_after_fork(void);
