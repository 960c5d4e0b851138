#pragma once

#include "base/base.h"

/* How much more host memory this process's cgroup and its parents allow, if they drop their cached files. */
uint64_t host_room_bytes(void);
