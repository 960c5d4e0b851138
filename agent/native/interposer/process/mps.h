#pragma once

#include "base/base.h"

/* Whether this process was given its ceiling, and the driver says that it has reached the MPS server. */
bool mps_is_client(void);
