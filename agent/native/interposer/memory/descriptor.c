/* We put a read lock on one byte of the file, through the descriptor. Such a lock belongs to the open file
 * description, so the kernel drops it when the last duplicate is closed, which is also when the driver lets
 * go of the memory. It is observed through a descriptor of our own, which keeps nothing of theirs alive.
 *
 * Where a file cannot be locked or opened again, a descriptor counts as open for as long as its number
 * stands for the same file. */
#include "memory/descriptor.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef F_OFD_GETLK /* Linux 3.15 has them, and glibc 2.17 does not name them */
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

/* Our own descriptor of a file, shared by all the watched descriptors of that file. */
static struct observer {
    struct observer *next;
    int fd;
    dev_t device;
    ino_t inode;
    size_t users;
} *observers;

/* These use raw system calls because open and close can cancel the thread, which holds a lock. */

static int open_again(int fd) {
    char path[sizeof "/proc/self/fd/-2147483648"];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return (int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
}

static void close_own(int fd) {
    syscall(SYS_close, fd);
}

static bool is_of_file(int fd, dev_t device, ino_t inode) {
    struct stat file;
    return fstat(fd, &file) == 0 && file.st_dev == device && file.st_ino == inode;
}

/* The program may have closed our descriptor along with its own. */
static bool is_intact(const struct observer *observer) {
    return is_of_file(observer->fd, observer->device, observer->inode);
}

static struct observer *observer_for(const struct descriptor *descriptor) {
    struct observer *observer = observers;
    while (observer && !(observer->device == descriptor->device && observer->inode == descriptor->inode &&
                         observer->fd != descriptor->fd && is_intact(observer)))
        observer = observer->next;
    if (!observer) {
        int fd = open_again(descriptor->fd);
        if (fd < 0)
            return NULL;
        if (!(observer = malloc(sizeof *observer))) {
            close_own(fd);
            return NULL;
        }
        *observer = (struct observer){observers, fd, descriptor->device, descriptor->inode, 0};
        observers = observer;
    }
    observer->users++;
    return observer;
}

/* Every process on the node may be locking bytes of the same file. */
static off_t unused_byte(void) {
    static uint64_t state;
    state = hash_bits(state + (uint64_t)now_ns(), 64) ^ (uint64_t)getpid() ^ (uintptr_t)&state;
    return (off_t)(UINT64_C(1) << 61 | hash_bits(state, 61));
}

struct descriptor descriptor_watch(int fd) {
    struct stat file;
    if (fstat(fd, &file) != 0)
        return (struct descriptor){.fd = -1};
    struct descriptor descriptor = {fd, file.st_dev, file.st_ino, NULL, unused_byte()};
    struct flock lock = {.l_type = F_RDLCK, .l_start = descriptor.byte, .l_len = 1};
    if (fcntl(fd, F_OFD_SETLK, &lock) == 0)
        descriptor.observer = observer_for(&descriptor);
    return descriptor;
}

/* Whether any description but that of `fd` has the byte locked. True also if the kernel will not say. */
static bool is_locked_by_another(int fd, off_t byte) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

static bool is_observed(const struct descriptor *descriptor) {
    return descriptor->observer && is_intact(descriptor->observer);
}

bool descriptor_is_open(const struct descriptor *descriptor) {
    return is_observed(descriptor) ? is_locked_by_another(descriptor->observer->fd, descriptor->byte)
                                   : is_of_file(descriptor->fd, descriptor->device, descriptor->inode);
}

bool descriptor_is(const struct descriptor *descriptor, int fd) {
    if (!is_of_file(fd, descriptor->device, descriptor->inode))
        return false;
    return is_observed(descriptor)
               ? !is_locked_by_another(fd, descriptor->byte) && descriptor_is_open(descriptor)
               : fd == descriptor->fd;
}

void descriptor_unwatch(const struct descriptor *descriptor) {
    struct observer *observer = descriptor->observer, **link = &observers;
    if (!observer || --observer->users)
        return;
    while (*link != observer)
        link = &(*link)->next;
    *link = observer->next;
    if (is_intact(observer))
        close_own(observer->fd);
    free(observer);
}

void descriptors_after_fork(void) {
    observers = NULL;
}
