#include "process/process.h"

#include "base/driver.h"
#include "process/ledger.h"
#include "process/subsystems.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

struct limits process_limits;
struct status *process_status;

enum stage { OUTSIDE, JOINED, STARTED };
static _Atomic enum stage stage;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t started_pid;
static int status_fd = -1;

/* The child has none of its parent's GPU memory or turns, and must not keep its connection open. */
static void after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    subsystems.after_fork();
    ledger_after_fork();
    if (process_status)
        munmap(process_status, sizeof *process_status);
    if (status_fd >= 0)
        close(status_fd);
    process_status = NULL;
    status_fd = -1;
    stage = OUTSIDE;
}

/* This is registered after the driver's own exit handlers, so it runs while the driver still works. */
static void stop_at_exit(void) {
    if (getpid() == started_pid) /* a child of clone() runs exit handlers but no fork handlers */
        subsystems.stop();
}

static bool join(void) {
    static bool watching_forks;
    watching_forks = watching_forks || pthread_atfork(NULL, NULL, after_fork) == 0;
    return watching_forks && limits_read(&process_limits) && ledger_open();
}

static bool make_status(void) {
    int fd = (int)syscall(SYS_memfd_create, "fairslice", MFD_CLOEXEC); /* glibc 2.17 has no wrapper */
    if (fd < 0)
        return false;
    void *page = ftruncate(fd, sizeof *process_status) == 0
                     ? mmap(NULL, sizeof *process_status, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                     : MAP_FAILED;
    if (page == MAP_FAILED) {
        close(fd);
        return false;
    }
    status_fd = fd;
    process_status = page;
    return true;
}

static bool start(void) {
    if ((!process_status && !make_status()) || !ledger_note_start() || !subsystems.start(status_fd))
        return false;
    started_pid = getpid();
    atexit(stop_at_exit);
    return true;
}

static bool reach(enum stage wanted) {
    if (atomic_load_explicit(&stage, memory_order_acquire) >= wanted)
        return true;
    pthread_mutex_lock(&lock);
    if (stage == OUTSIDE && join())
        stage = JOINED;
    if (stage == JOINED && wanted == STARTED && start())
        stage = STARTED;
    pthread_mutex_unlock(&lock);
    return stage >= wanted;
}

bool process_join(void) {
    return reach(JOINED);
}

/* A further copy of the driver has exit handlers of its own, and ours must run before those too. */
void process_pin_driver(void) {
    if (!driver_is_pinned() && library_pin(&cuda_library, driver_route()) && stage == STARTED)
        atexit(stop_at_exit);
}

bool process_has_several_drivers(void) {
    int pinned = 0;
    for (int route = 1; route <= MAX_COPIES; route++)
        pinned += cuda_library.copies[route].pinned;
    return pinned > 1;
}

bool process_start(void) {
    process_pin_driver();
    return reach(STARTED);
}
