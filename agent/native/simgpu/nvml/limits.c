/* Memory limits for cgroups. Any folder stands for a cgroup, so that tests need not make one. */
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../cgroup.h"
#include "session.h"

static nvmlReturn_t identify(const struct card *card, const char *path, uint64_t *cgroup) {
    if (!card->spec.cgroup_limits || card->spec.mig)
        return NVML_ERROR_NOT_SUPPORTED;
    struct stat status;
    if (!path || stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return NVML_ERROR_OPERATING_SYSTEM;
    *cgroup = status.st_ino;
    return NVML_SUCCESS;
}

static struct cgroup_limit *claim(struct card *card) {
    for (int i = 0; i < MAX_CGROUP_LIMITS; i++)
        if (!atomic_exchange(&card->cgroup_limits[i].claimed, true))
            return &card->cgroup_limits[i];
    return NULL;
}

nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t device, nvmlSetMemoryLimits_v1_t *limits) {
    ENTER(device);
    REQUIRE(limits);
    uint64_t cgroup;
    TRY(identify(card, limits->nameSpace, &cgroup));
    if (geteuid() != 0)
        return NVML_ERROR_NO_PERMISSION;
    bool unbounded = limits->hardLimit == NVML_DEVICE_MEMORY_LIMIT_MAX;
    REQUIRE(limits->softLimit <= min_u64(limits->hardLimit, card->spec.memory_bytes));
    REQUIRE(unbounded || limits->hardLimit <= card->spec.memory_bytes);

    struct cgroup_limit *entry = cgroup_find(card, cgroup);
    if (unbounded && limits->softLimit == 0) {
        if (entry) {
            entry->cgroup = 0;
            entry->claimed = false;
        }
        return NVML_SUCCESS;
    }
    if (!entry && !(entry = claim(card)))
        return NVML_ERROR_INSUFFICIENT_RESOURCES;
    snprintf(entry->path, sizeof entry->path, "%s", limits->nameSpace);
    entry->soft_bytes = limits->softLimit;
    entry->hard_bytes = limits->hardLimit;
    entry->cgroup = cgroup;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryLimits_v1(nvmlDevice_t device, nvmlGetMemoryLimits_v1_t *limits) {
    ENTER(device);
    REQUIRE(limits);
    uint64_t cgroup;
    TRY(identify(card, limits->nameSpace, &cgroup));
    const struct cgroup_limit *entry = cgroup_find(card, cgroup);
    if (!entry)
        return NVML_ERROR_NOT_FOUND;
    OBSERVE(card);
    limits->softLimit = entry->soft_bytes;
    limits->hardLimit = entry->hard_bytes;
    limits->currentUsed = cgroup_used_bytes(view, cgroup);
    return NVML_SUCCESS;
}
