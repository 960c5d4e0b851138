/* The driver's life in a process: start-up, fork and exit. */
#include <unistd.h>

#include "mps.h"

struct ledger ledger;
uint64_t driver_calls;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static CUresult state = CUDA_ERROR_NOT_INITIALIZED;
static _Atomic pid_t initializer_pid;

static void lock(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

void driver_spend(uint64_t cost_ns) {
    for (uint64_t end_ns = monotonic_ns() + cost_ns; monotonic_ns() < end_ns;) {
    }
}

CUresult driver_enter(void) {
    lock();
    driver_calls++;
    return state;
}

void driver_leave(const CUresult *entered) {
    (void)entered;
    unlock();
}

CUresult driver_sleep(uint64_t duration_ns) {
    if (duration_ns > 0) {
        unlock();
        sleep_ns(duration_ns);
        lock();
    }
    return state;
}

CUresult driver_wait(pthread_cond_t *condition) {
    int cancellation;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation); /* it would end with the mutex held */
    pthread_cond_wait(condition, &mutex);
    pthread_setcancelstate(cancellation, NULL);
    return state;
}

uint64_t driver_thread_id(void) {
    static uint64_t last_id;
    static __thread uint64_t id;
    if (id == 0)
        id = ++last_id;
    return id;
}

/* The child lets go of the file, since its descriptor and mapping would keep the parent's seats taken. */
static void disown_in_child(void) {
    state = CUDA_ERROR_NOT_INITIALIZED;
    if (ledger.file)
        ledger_close(&ledger);
    mps_disconnect();
    unlock();
}

/* Others would notice the death in time. Leaving now drops the queue at the right moment. */
__attribute__((destructor)) static void leave_at_exit(void) {
    if (initializer_pid == 0 || initializer_pid != getpid() || pthread_mutex_trylock(&mutex) != 0)
        return;
    state = CUDA_ERROR_DEINITIALIZED;
    devices_leave();
    unlock();
}

static CUresult initialize(void) {
    struct card *cards[MAX_CARDS];
    int card_count = ledger_discover(&ledger, cards);
    REQUIRE_OR(card_count >= 0, CUDA_ERROR_NO_DEVICE);
    bool loaded = ledger_lock_driver(&ledger, F_RDLCK) && ledger.file->driver_state != DRIVER_UNLOADED;
    CUresult result = loaded ? mps_connect(cards, &card_count) : CUDA_ERROR_NO_DEVICE;
    if (result == CUDA_SUCCESS)
        result = devices_choose(cards, card_count);
    if (result != CUDA_SUCCESS) {
        mps_disconnect();
        ledger_close(&ledger);
        return result;
    }
    initializer_pid = getpid();
    pthread_atfork(lock, unlock, disown_in_child);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(flags == 0);
    CUresult entered __attribute__((cleanup(driver_leave))) = driver_enter();
    if (initializer_pid != 0)
        return entered;
    TRY(initialize());
    return state = CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    REQUIRE(version);
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

/* The CUDA runtime starts only with these tables, which are undocumented. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    REQUIRE(table && id);
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}
