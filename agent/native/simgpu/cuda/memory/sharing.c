/* Physical memory shared through file descriptors.
 *
 * NVIDIA documents only that the handle is a descriptor. Here all that a process exports are descriptors of
 * one file, as they would be of one device file, so the inode does not tell them apart. Each is positioned at
 * a record that describes the memory, and has a lock on it that the kernel keeps for as long as any copy of
 * that descriptor is open, or on its way through a socket. An import keeps a copy. The memory stays on its
 * creator's account, which frees it once it finds the record unlocked. */
#include <fcntl.h>
#include <linux/memfd.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "virtual.h"

struct description {
    uint64_t magic, bytes;
    CUmemAllocationProp properties;
};

static LIST_HEAD(, physical) lingering;
static int records_fd = -1;

void sharing_let_go(struct physical *physical) {
    if (physical->imported) {
        close(physical->share_fd);
        object_destroy(&physical->object);
    } else {
        LIST_INSERT_HEAD(&lingering, physical, lingering_link);
    }
    sharing_collect();
}

void sharing_collect(void) {
    for (struct physical *physical = LIST_FIRST(&lingering), *next; physical; physical = next) {
        next = LIST_NEXT(physical, lingering_link);
        struct flock lock = {.l_type = F_WRLCK, .l_start = physical->record, .l_len = 1};
        if (fcntl(records_fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK)
            continue;
        LIST_REMOVE(physical, lingering_link);
        physical->exported = false;
        physical_end_if_unused(physical);
    }
}

static CUresult describe(struct physical *physical) {
    struct description description = {LEDGER_MAGIC, physical->bytes, physical->properties};
    if (records_fd < 0)
        records_fd = (int)syscall(SYS_memfd_create, "simgpu-shared", MFD_CLOEXEC);
    physical->record = lseek(records_fd, 0, SEEK_END);
    REQUIRE_OR(write(records_fd, &description, sizeof description) == sizeof description,
               CUDA_ERROR_OPERATING_SYSTEM);
    physical->exported = true;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER();
    FIND_PHYSICAL(handle);
    REQUIRE(shared && flags == 0 && !physical->imported && physical->properties.requestedHandleTypes & type);
    REQUIRE_OR(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    if (!physical->exported)
        TRY(describe(physical));
    char path[sizeof "/proc/self/fd/-2147483648"];
    snprintf(path, sizeof path, "/proc/self/fd/%d", records_fd);
    int fd = open(path, O_RDONLY | O_CLOEXEC); /* a duplicate would share its locks with ours */
    REQUIRE_OR(fd >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    lseek(fd, physical->record, SEEK_SET);
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = physical->record, .l_len = 1});
    memcpy(shared, &fd, sizeof fd);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type) {
    ENTER();
    REQUIRE_OR(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    int fd = (int)(intptr_t)shared;
    struct description description;
    REQUIRE(handle &&
            pread(fd, &description, sizeof description, lseek(fd, 0, SEEK_CUR)) == sizeof description &&
            description.magic == LEDGER_MAGIC);
    struct device *device;
    TRY(device_at(&description.properties.location, &device));
    CREATE(physical, KIND_PHYSICAL, NULL);
    if ((physical->share_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        object_destroy(&physical->object);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    physical->device = device;
    physical->properties = description.properties;
    physical->bytes = description.bytes;
    physical->references = 1;
    physical->imported = true;
    *handle = (uintptr_t)physical->object.handle;
    return CUDA_SUCCESS;
}
