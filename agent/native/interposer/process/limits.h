/* The tenant's folder and the limits file in it.
 *
 * The folder is the one that this library was loaded from, so nothing depends on the environment. */
#pragma once

#include "base/protocol.h"

#include <linux/limits.h>

enum rehearsal { REHEARSAL_NONE, REHEARSAL_DUE, REHEARSAL_AFTER_SELF_TEST };

/* fairslice/core/tenants/limits.py writes these. */
struct limits {
    uint32_t time_limit_ppm;
    uint32_t time_share_ppm; /* never 0, nor above the limit */
    uint32_t mps_percent;    /* 0 unless it is meant to be an MPS client */
    char mps_pipes[256];
    int gpu_count;
    struct {
        char uuid[48];
        uint64_t quota_bytes;     /* what it may hold now */
        uint64_t guarantee_bytes; /* an allocation within this waits for the quota to rise */
    } gpus[MAX_GPUS];

    uint64_t revision;
    uint64_t ceiling_bytes; /* an allocation within this asks for a loan */
    uint64_t shown_bytes;   /* unless it is 0, size queries show this in place of the guarantee */
    uint32_t suspended, rehearsal;
    uint32_t allocation_wait_ms, wake_wait_ms;
};

#define WHOLE_PPM 1000000

bool limits_parse(const char *text, struct limits *limits);
bool limits_read(struct limits *limits);

/* Opens a file of the tenant's folder for reading; "." is the folder itself. */
int tenant_open(const char *name);
bool tenant_path(const char *name, char path[PATH_MAX]);
