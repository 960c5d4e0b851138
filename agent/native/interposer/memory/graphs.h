/* Graph memory. A graph's allocations cost nothing until it is uploaded or launched. The driver then backs
 * them from a cache that all the process's graphs on that device share, and keeps the cache until it is
 * trimmed. A launch cannot be undone but an upload can, so we upload first and launch only what fits. */
#pragma once

#include "base/driver.h"

extern atomic_bool graphs_allocate; /* false until the process instantiates a graph with memory nodes */

/* Records how much memory a newly instantiated graph needs. Returns false if the host is out of memory. */
bool graph_register(CUgraphExec executable, CUgraph graph);
void graph_unregister(CUgraphExec executable);
/* Waits for the quota to rise, if the graph needs that. It comes before the gate, so that no turn is held. */
CUresult graph_await_room(CUgraphExec graph, CUstream stream);
CUresult graph_launch_within_quota(PFN_cuGraphLaunch_v10000 launch, CUgraphExec graph, CUstream stream);
CUresult graph_upload_within_quota(CUgraphExec graph, CUstream stream);
void graphs_note_trim(CUdevice device);

void graphs_refresh(int gpu);
void graphs_trim(int gpu);
void graphs_after_fork(void);
