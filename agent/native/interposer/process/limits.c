#include "process/limits.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LEAST_SHARE_PPM (WHOLE_PPM / 100)

bool tenant_path(const char *name, char path[PATH_MAX]) {
    Dl_info self;
    if (!dladdr((void *)tenant_path, &self) || !self.dli_fname)
        return false;
    const char *slash = strrchr(self.dli_fname, '/');
    return slash && snprintf(path, PATH_MAX, "%.*s/%s", (int)(slash - self.dli_fname), self.dli_fname, name) <
                        PATH_MAX;
}

int tenant_open(const char *name) {
    char path[PATH_MAX];
    return tenant_path(name, path) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}

/* Lines that this version does not know are skipped, so that later agents can add some. The last line
 * is "end": a file cut short must not read as a file with fewer limits. */
bool limits_parse(const char *text, struct limits *limits) {
    static const char header[] = "fairslice-limits 1\n";
    if (strncmp(text, header, strlen(header)) != 0)
        return false;
    *limits = (struct limits){0};
    for (const char *end = strchr(text, '\n'); end; end = strchr(end + 1, '\n')) {
        const char *line = end + 1;
        if (strcmp(line, "end\n") == 0) {
            limits->time_share_ppm =
                (uint32_t)min64(max64(limits->time_share_ppm, LEAST_SHARE_PPM), limits->time_limit_ppm);
            return limits->gpu_count > 0 && limits->time_limit_ppm > 0 && limits->time_limit_ppm <= WHOLE_PPM;
        }
        sscanf(line, "time-share-ppm %7" SCNu32, &limits->time_share_ppm);
        sscanf(line, "time-limit-ppm %7" SCNu32, &limits->time_limit_ppm);
        sscanf(line, "mps %3" SCNu32 " %255[^\n]", &limits->mps_percent, limits->mps_pipes);
        sscanf(line, "revision %18" SCNu64, &limits->revision);
        sscanf(line, "ceiling %18" SCNu64, &limits->ceiling_bytes);
        sscanf(line, "shown %18" SCNu64, &limits->shown_bytes);
        sscanf(line, "suspended %1" SCNu32, &limits->suspended);
        sscanf(line, "rehearsal %1" SCNu32, &limits->rehearsal);
        sscanf(line, "waits-ms %9" SCNu32 " %9" SCNu32, &limits->allocation_wait_ms, &limits->wake_wait_ms);
        int gpu = limits->gpu_count;
        char digits[19]; /* read as a number, "-1" would be the largest quota of all */
        if (gpu < MAX_GPUS && sscanf(line, "gpu %47s %18[0-9]", limits->gpus[gpu].uuid, digits) == 2)
            limits->gpus[limits->gpu_count++].guarantee_bytes = limits->gpus[gpu].quota_bytes =
                strtoull(digits, NULL, 10);
        if (gpu > 0 && sscanf(line, "guarantee %18[0-9]", digits) == 1) /* of the GPU above it */
            limits->gpus[gpu - 1].guarantee_bytes = strtoull(digits, NULL, 10);
    }
    return false;
}

bool limits_read(struct limits *limits) {
    char text[4096];
    int fd = tenant_open("limits");
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    if (length < 0)
        return false;
    text[length] = '\0';
    return limits_parse(text, limits);
}
