/* Waiting for the quota to rise: to the guarantee, while borrowers give it back, or beyond it by a loan. */
#pragma once

#include "base/base.h"

/* Whether the limits let the quota rise at all. */
bool loans_may_come(int gpu);
/* Returns true once so many more bytes would fit, and false at once if they never will. The calls of one
 * allocation share `end_ns`, which starts at 0. The caller must hold no lock, as the process may be
 * suspended meanwhile; after a failure it may still be, so the caller must not call the driver. */
bool loans_await(int gpu, uint64_t bytes, int64_t *end_ns);
void loans_after_fork(void);
