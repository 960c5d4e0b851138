/* The tenant's folder and the limits file in it.
 *
 * The folder is the one that this library was loaded from, so nothing depends on the environment. */
#pragma once

#include "base/protocol.h"

#include <linux/limits.h>

struct limits {
    uint32_t time_limit_ppm;
    uint32_t time_share_ppm; /* never 0, nor above the limit */
    uint32_t mps_percent;    /* 0 unless it is meant to be an MPS client */
    char mps_pipes[256];
    int gpu_count;
    struct {
        char uuid[48];
        uint64_t quota_bytes;
    } gpus[MAX_GPUS];
};

#define WHOLE_PPM 1000000

bool limits_parse(const char *text, struct limits *limits);
bool limits_read(struct limits *limits);

/* Opens a file of the tenant's folder for reading; "." is the folder itself. */
int tenant_open(const char *name);
bool tenant_path(const char *name, char path[PATH_MAX]);
