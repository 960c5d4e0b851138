/* An OCI createContainer hook. The mount of our /etc/ld.so.preload hides the image's own file, and any that
 * the pod mounts there, such as a tracer's. This puts a file on top that lists the libraries of them all.
 *
 * It runs as root in the container's mount namespace, while the host's root is still in place. So it follows
 * no link in the image. Where it cannot look, it leaves our file on top, and the container is enforced. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <mntent.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#define FOLDER ".fairslice"
#define PRELOAD "ld.so.preload"
#define SELINUX_LABEL "security.selinux"
#define MOST_BYTES 65536

struct list {
    size_t length;
    bool has_others;
    bool is_too_long;
    char text[MOST_BYTES];
};

static _Noreturn void fail(const char *what) {
    fprintf(stderr, "fairslice cannot add to the container's own /etc/" PRELOAD ": %s: %s\n", what,
            strerror(errno));
    exit(1);
}

/* Runtimes differ in a hook's working folder, but only this container has the tenant's folder mounted. */
static bool enter_root(void) {
    char root[PATH_MAX] = "";
    FILE *mounts = setmntent("/proc/self/mounts", "r");
    for (const struct mntent *each; mounts && (each = getmntent(mounts));) {
        const char *name = strrchr(each->mnt_dir, '/');
        if (name && strcmp(name + 1, FOLDER) == 0)
            snprintf(root, sizeof root, "%.*s", (int)(name - each->mnt_dir), each->mnt_dir);
    }
    return chdir(root) == 0;
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Returns whether the file had anything in it. */
static bool append(struct list *list, const char *path) {
    int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    size_t room = MOST_BYTES - list->length;
    ssize_t length = fd < 0 ? 0 : read(fd, list->text + list->length, room);
    close(fd);
    if (length <= 0)
        return false;
    list->is_too_long |= (size_t)length == room;
    if (!list->is_too_long) {
        list->length += (size_t)length;
        list->text[list->length++] = '\n';
    }
    return true;
}

/* Unmounts one file after another, in a copy of the namespace. The working folder is the container's /etc. */
static void read_hidden(struct list *list, const struct stat *ours) {
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        return;
    struct stat layer;
    while (umount2(PRELOAD, MNT_DETACH | UMOUNT_NOFOLLOW) == 0 && lstat(PRELOAD, &layer) == 0)
        if (S_ISREG(layer.st_mode) && !is_same_file(&layer, ours))
            list->has_others |= append(list, PRELOAD);
}

/* The file lives in a tmpfs of its own, which covers the tenant's folder for a moment. */
static void mount_list(const struct list *list, int etc) {
    char label[256], target[64];
    ssize_t label_length = getxattr(FOLDER "/" PRELOAD, SELINUX_LABEL, label, sizeof label);
    if (mount("tmpfs", FOLDER, "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, "size=128k") != 0)
        fail("mounting a tmpfs");
    int fd = open(FOLDER "/" PRELOAD, O_WRONLY | O_CREAT, 0);
    if (fd < 0 || write(fd, list->text, list->length) != (ssize_t)list->length || fchmod(fd, 0444) != 0)
        fail("writing the list");
    if (label_length > 0 && fsetxattr(fd, SELINUX_LABEL, label, (size_t)label_length, 0) != 0)
        fail("labelling the list");
    close(fd);
    snprintf(target, sizeof target, "/proc/self/fd/%d", openat(etc, PRELOAD, O_PATH | O_NOFOLLOW));
    if (mount(NULL, FOLDER, NULL, MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) != 0 ||
        mount(FOLDER "/" PRELOAD, target, NULL, MS_BIND, NULL) != 0 || umount2(FOLDER, MNT_DETACH) != 0)
        fail("mounting the list");
}

int main(void) {
    struct stat ours, top;
    if (!enter_root() || stat(FOLDER "/" PRELOAD, &ours) != 0)
        return 0;
    int etc = open("etc", O_PATH | O_DIRECTORY | O_NOFOLLOW);
    if (fstatat(etc, PRELOAD, &top, AT_SYMLINK_NOFOLLOW) != 0 || !is_same_file(&top, &ours))
        return 0;

    struct list *list = mmap(NULL, sizeof *list, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (list == MAP_FAILED)
        fail("mmap");
    append(list, FOLDER "/" PRELOAD);
    pid_t child = fork();
    if (child == 0) {
        if (fchdir(etc) == 0)
            read_hidden(list, &ours);
        _exit(0);
    }
    if (child < 0 || waitpid(child, NULL, 0) != child)
        fail("fork");
    errno = EFBIG;
    if (list->is_too_long)
        fail("it may have 64 KiB");
    if (list->has_others)
        mount_list(list, etc);
    return 0;
}
