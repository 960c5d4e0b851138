/* The interposer's side of the arbiter's protocol. Its thread applies orders and never calls the driver, so
 * it can answer even while the driver blocks. Except after a fork, the caller holds the gate's lock. */
#pragma once

#include "base/base.h"

/* Starts the thread and connects. */
bool arbiter_client_start(int status_fd);
void arbiter_client_after_fork(void);

/* Tells the arbiter that a launch is waiting, unless it knows. */
void arbiter_client_ask_for_turn(int64_t now);
/* Turns a permit into a turn, and tells the arbiter. */
void arbiter_client_use_permit(int64_t now);
/* Tells the arbiter if the process has fallen idle or drained. Returns when to call it next. */
int64_t arbiter_client_check_work(void);
void arbiter_client_report_memory(void);
