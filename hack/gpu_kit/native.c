/* What the kit cannot do from Python. It is handed the driver's functions, so it needs no header of CUDA. */
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

typedef uintptr_t word;
/* On x86-64 and arm64, a function that takes fewer integers and pointers ignores the rest. */
typedef int (*any_call)(word, word, word, word, word, word, word, word, word, word, word);
typedef int (*checkpoint_call)(int pid, void *arguments);

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* The nanoseconds that the calls took, or minus the first error. */
EXPORT int64_t time_calls(any_call call, const word *a, int count) {
    int64_t began_ns = now_ns();
    for (int done = 0; done < count; done++) {
        int result = call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
        if (result)
            return -result;
    }
    return now_ns() - began_ns;
}

enum { MOST_FRAMES = 64 };
EXPORT void *frames[MOST_FRAMES];
EXPORT atomic_int frame_count;

static void take_stack(int signal) {
    (void)signal;
    frame_count = backtrace(frames, MOST_FRAMES);
}

/* After a delay, takes a thread's stack into `frames`, and then wakes this process. That thread may be
 * blocked with Python's lock held, so none of this can be Python. Returns the driver's error, if any. */
EXPORT int take_stack_and_wake(pthread_t thread, unsigned delay_us, checkpoint_call restore,
                               checkpoint_call unlock) {
    backtrace(frames, 1); /* its first call loads a library, which a signal handler must not */
    frame_count = 0;
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = take_stack, .sa_flags = SA_RESTART}, NULL);
    usleep(delay_us);
    pthread_kill(thread, SIGUSR2);
    for (int waited_ms = 0; !frame_count && waited_ms < 1000; waited_ms++)
        usleep(1000);
    uint64_t arguments[8] = {0};
    int result = restore(getpid(), arguments);
    return result ? result : unlock(getpid(), arguments);
}
