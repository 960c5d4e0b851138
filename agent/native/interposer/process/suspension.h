/* Moves the process's GPU memory to the host while its limits say so, and back when they no longer do.
 * A thread of its own makes the driver's checkpoint calls, so that the arbiter is still answered. */
#pragma once

#include "base/driver.h"

/* Like the rest, this does nothing unless the build wraps every call. */
bool suspension_start(void);
void suspension_stop(void);
void suspension_after_fork(void);

/* For a thread that `calls_try_enter` has turned away. On success it has entered. */
CUresult suspension_await_wake(const char *symbol);
/* Sleeps and wakes once, while the process has nothing to lose. The thread must be outside the driver. */
void suspension_rehearse(void);
/* Whether the host has room for so many bytes of a checkpoint. The status tells if it has not. */
bool suspension_has_room(uint64_t bytes);
/* Whether NVML's figure may be of a moment in which the process was off the GPU. */
bool suspension_is_recent(void);
