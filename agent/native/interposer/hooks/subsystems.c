/* Everything that keeps state of its own is listed here, for the lower layers to reach. */
#include "process/subsystems.h"

#include "hooks/contexts.h"
#include "memory/block_table.h"
#include "memory/graphs.h"
#include "memory/loans.h"
#include "memory/mempool.h"
#include "memory/vmm.h"
#include "process/allowance.h"
#include "process/calls.h"
#include "process/process.h"
#include "process/suspension.h"
#include "time/gate.h"

static bool start(int status_fd) {
    allowance_start();
    return gate_start(status_fd) && suspension_start();
}

static void stop(void) {
    suspension_stop();
    gate_stop();
}

/* Tables are abandoned, not freed, because another thread may have been changing them at the fork. */
static void after_fork(void) {
    gate_after_fork();
    allowance_after_fork();
    suspension_after_fork();
    loans_after_fork();
    block_table_after_fork();
    mempool_after_fork();
    graphs_after_fork();
    contexts_after_fork();
    vmm_after_fork();
}

static void refresh(int gpu) {
    mempool_refresh(gpu);
    graphs_refresh(gpu);
    vmm_refresh();
}

static void refresh_in_background(void) {
    vmm_refresh();
    if (!calls_try_enter(CALLER_QUERY))
        return;
    for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
        mempool_refresh(gpu);
    calls_leave();
}

static void trim(int gpu) {
    vmm_refresh();
    mempool_trim(gpu);
    graphs_trim(gpu);
}

const struct subsystems subsystems = {.start = start,
                                      .stop = stop,
                                      .after_fork = after_fork,
                                      .refresh = refresh,
                                      .refresh_in_background = refresh_in_background,
                                      .trim = trim,
                                      .is_drained = gate_is_drained,
                                      .report_memory = gate_report_memory};
