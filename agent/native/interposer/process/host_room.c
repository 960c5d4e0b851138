#include "process/host_room.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TEXT_BYTES 4096

/* The names of cgroups of version 2, and of version 1. Files in memory are on neither list of cached files.
 */
static const struct hierarchy {
    const char *root, *controller, *limit, *use, *active_files, *inactive_files;
} hierarchies[] = {
    {"/sys/fs/cgroup", "0::", "memory.max", "memory.current", "\nactive_file ", "\ninactive_file "},
    {"/sys/fs/cgroup/memory", ":memory:", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "\ntotal_active_file ", "\ntotal_inactive_file "},
};

static const char *read_text(const char *folder, const char *name, char text[TEXT_BYTES]) {
    char path[PATH_MAX];
    int fd =
        snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t length = fd < 0 ? 0 : read(fd, text, TEXT_BYTES - 1);
    if (fd >= 0)
        close(fd);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

static uint64_t number_after(const char *text, const char *key) {
    const char *found = strstr(text, key);
    return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

static uint64_t room_in(const struct hierarchy *names, const char *folder) {
    char text[TEXT_BYTES];
    uint64_t limit_bytes = number_after(read_text(folder, names->limit, text), "");
    if (!limit_bytes) /* it says "max", or is not there */
        return UINT64_MAX;
    uint64_t used_bytes = number_after(read_text(folder, names->use, text), "");
    read_text(folder, "memory.stat", text);
    uint64_t cached_bytes =
        number_after(text, names->active_files) + number_after(text, names->inactive_files);
    return sub_sat(limit_bytes, sub_sat(used_bytes, cached_bytes));
}

/* A container may have its own cgroup mounted as the root, whatever its path says. We end there. */
uint64_t host_room_bytes(void) {
    char text[TEXT_BYTES], folder[PATH_MAX];
    uint64_t least_bytes = UINT64_MAX;
    read_text("/proc/self", "cgroup", text);
    for (const struct hierarchy *names = hierarchies; names < hierarchies + COUNT(hierarchies); names++) {
        const char *found = strstr(text, names->controller);
        const char *path = found ? found + strlen(names->controller) : "";
        snprintf(folder, sizeof folder, "%s%.*s", names->root, (int)strcspn(path, "\n"), path);
        for (char *end = strchr(folder, '\0'); end >= folder + strlen(names->root);
             end = strrchr(folder, '/')) {
            *end = '\0';
            uint64_t bytes = room_in(names, folder);
            least_bytes = bytes < least_bytes ? bytes : least_bytes;
        }
    }
    return least_bytes;
}
