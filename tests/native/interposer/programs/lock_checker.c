/* Stands in for the driver, and passes each call that the interposer can make on to the copy that it is
 * linked to. It is preloaded, so it also counts the mutexes that the interposer holds in each thread.
 *
 * A function's first call with a mutex held, and its first with none, each add a line to $LOCK_LOG. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread const pthread_mutex_t *held[16];
static __thread int held_count;

#define NEXT(type, name)                                                                                     \
    static _Atomic(type) next;                                                                               \
    if (!next)                                                                                               \
    next = (type)dlsym(RTLD_NEXT, name)

static void note(atomic_bool *noted, const char *call, const char *state) {
    if (atomic_exchange(noted, true))
        return;
    char line[128];
    int fd = open(getenv("LOCK_LOG"), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (write(fd, line, (size_t)snprintf(line, sizeof line, "%s %s\n", call, state)) < 0)
        abort();
    close(fd);
}

/* The interposer's mutexes are told by its code, which takes them. */
static uintptr_t code_start, code_end;

__attribute__((constructor)) static void find_the_interposer(void) {
    char line[4096];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, " r-xp ") && strstr(line, "/libfairslice.so"))
            sscanf(line, "%lx-%lx", &code_start, &code_end);
    fclose(maps);
}

static int taken(int error, const pthread_mutex_t *mutex, const void *caller) {
    static atomic_bool noted;
    if (!error && (uintptr_t)caller >= code_start && (uintptr_t)caller < code_end) {
        held[held_count++] = mutex;
        note(&noted, "mutex", "seen");
    }
    return error;
}

typedef int (*mutex_call)(pthread_mutex_t *);
typedef int (*timed_mutex_call)(pthread_mutex_t *, const struct timespec *);

int pthread_mutex_lock(pthread_mutex_t *mutex) {
    NEXT(mutex_call, "pthread_mutex_lock");
    return taken(next(mutex), mutex, __builtin_return_address(0));
}

int pthread_mutex_trylock(pthread_mutex_t *mutex) {
    NEXT(mutex_call, "pthread_mutex_trylock");
    return taken(next(mutex), mutex, __builtin_return_address(0));
}

int pthread_mutex_timedlock(pthread_mutex_t *mutex, const struct timespec *deadline) {
    NEXT(timed_mutex_call, "pthread_mutex_timedlock");
    return taken(next(mutex, deadline), mutex, __builtin_return_address(0));
}

int pthread_mutex_unlock(pthread_mutex_t *mutex) {
    NEXT(mutex_call, "pthread_mutex_unlock");
    for (int i = 0; i < held_count; i++)
        if (held[i] == mutex)
            held[i] = held[--held_count];
    return next(mutex);
}

/* No call of the driver has more arguments than these, and each is an integer or a pointer. */
#define ARGUMENTS(X) X a, X b, X c, X d, X e, X f, X g, X h, X i, X j, X k, X l
typedef int (*driver_call)(ARGUMENTS(uintptr_t));

#define CHECKED(name)                                                                                        \
    int name(ARGUMENTS(uintptr_t)) {                                                                         \
        static atomic_bool noted[2];                                                                         \
        note(&noted[held_count > 0], #name, held_count ? "locked" : "unlocked");                             \
        NEXT(driver_call, #name);                                                                            \
        return next ? next(ARGUMENTS()) : 801; /* CUDA_ERROR_NOT_SUPPORTED */                                \
    }

#define HOOK(name, suffix, version) CHECKED(name##suffix)
#define PER_THREAD(name, suffix, version, mode) CHECKED(name##suffix##mode)
#define USES HOOK
#include "hooks.def"
