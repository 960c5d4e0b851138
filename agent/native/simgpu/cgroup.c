#include "cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

uint64_t own_cgroup(void) {
    FILE *memberships = fopen("/proc/self/cgroup", "re");
    if (!memberships)
        return 0;
    char line[PATH_MAX], folder[2 * PATH_MAX] = "";
    /* A host that still uses v1 keeps the v2 tree in a subfolder. */
    const char *root =
        access("/sys/fs/cgroup/unified", F_OK) == 0 ? "/sys/fs/cgroup/unified" : "/sys/fs/cgroup";
    while (fgets(line, sizeof line, memberships))
        if (strncmp(line, "0::", 3) == 0)
            snprintf(folder, sizeof folder, "%s%.*s", root, (int)strcspn(line + 3, "\n"), line + 3);
    fclose(memberships);
    struct stat status;
    return stat(folder, &status) == 0 ? status.st_ino : 0;
}

struct cgroup_limit *cgroup_find(struct card *card, uint64_t cgroup) {
    for (int i = 0; cgroup && i < MAX_CGROUP_LIMITS; i++)
        if (card->cgroup_limits[i].cgroup == cgroup)
            return &card->cgroup_limits[i];
    return NULL;
}

uint64_t cgroup_used_bytes(const struct timeline *view, uint64_t cgroup) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < view->lane_count; i++)
        bytes += view->lanes[i].cgroup == cgroup ? view->lanes[i].memory_bytes : 0;
    return bytes;
}

struct room cgroup_room(struct card *card, const struct timeline *view, uint64_t cgroup) {
    struct room room = {card_usable_bytes(card), card_usable_bytes(card) - view->used_bytes};
    const struct cgroup_limit *limit = cgroup_find(card, cgroup);
    if (limit) {
        room.total_bytes = min_u64(room.total_bytes, limit->hard_bytes);
        uint64_t used_bytes = min_u64(room.total_bytes, cgroup_used_bytes(view, cgroup));
        room.free_bytes = min_u64(room.free_bytes, room.total_bytes - used_bytes);
    }
    return room;
}
