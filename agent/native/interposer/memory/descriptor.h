/* Tells whether an exported descriptor is still open. close() is not hooked, and all such descriptors may be
 * of one device file, so neither the number nor the inode says. The caller holds vmm.c's lock. */
#pragma once

#include "base/base.h"

#include <sys/types.h>

struct descriptor {
    int fd;
    dev_t device;
    ino_t inode;
    struct observer *observer; /* NULL if the file cannot be locked */
    off_t byte;
};

struct descriptor descriptor_watch(int fd);
/* A duplicate that is open, in this process or in another, also counts. */
bool descriptor_is_open(const struct descriptor *descriptor);
/* Whether `fd` is the descriptor or a duplicate of it. */
bool descriptor_is(const struct descriptor *descriptor, int fd);
void descriptor_unwatch(const struct descriptor *descriptor);
void descriptors_after_fork(void);
