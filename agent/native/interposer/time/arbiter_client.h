/* The interposer's side of the link to the arbiter. Its thread obeys orders and never calls the driver, so it
 * is heard whatever the driver is doing. The process reports when it has fallen idle or drained. */
#pragma once

#include "base/base.h"

/* Starts the thread and connects. */
bool keeper_start(int status_fd);
void keeper_forget(void);

/* Tells the arbiter that a launch is waiting, unless it knows. */
void keeper_ask_for_turn(int64_t now);
/* Turns a permit into a turn, and tells the arbiter. */
void keeper_use_permit(int64_t now);
/* Tells the arbiter if the process has fallen idle or drained. Returns when to call it next. */
int64_t keeper_watch(void);
