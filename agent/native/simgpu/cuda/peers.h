#pragma once

#include "context.h"

bool devices_are_peers(const struct device *device, const struct device *other);
/* Whether the context's kernels may use the memory of `owner`. */
bool context_reaches(const struct context *context, const struct context *owner);
