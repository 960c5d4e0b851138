/* Stream-ordered allocation. Pools belong to no context, and outlive them all. */
#pragma once

#include "../streams/stream.h"
#include "range.h"

/* With no stream, the caller vouches that no queued work uses the memory. */
void pool_free(struct range *range, const struct stream *stream);
/* At each synchronisation, pools give back what they hold above their release thresholds. */
void pools_release_excess(void);
