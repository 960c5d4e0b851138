/* The ledger is a System V shared memory segment, not a file: a writable file on the host would let a
 * tenant fill the disk, and one in /dev/shm could be deleted. The segment is marked for removal as soon
 * as it is made, so it ends with its last process, and Linux still lets others attach to it by its ID.
 *
 * Processes find the segment and watch each other through read locks on an empty, read-only file. The
 * kernel drops such a lock when its process dies or execs, and a child does not inherit it.
 *
 *     byte SLOT_LOCKS + i       the process in slot i is alive
 *     byte START_LOCKS + i      it may hold GPU memory, so the agent waits for it to confirm a lower quota
 *     byte SEGMENT_LOCKS + id   a live process uses segment `id`
 *
 * Each process writes only its own slot, one word at a time, and the total is always summed afresh.
 * So there is no instant at which a death, or a stop, leaves the account wrong or locked. */
#include "process/ledger.h"

#include "base/coverage.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_PROCESSES 1024
#define SLOT_LOCKS 1024 /* lower bytes belong to `fairslice run` */
#define START_LOCKS 2048
#define COVERAGE_LOCK_NS (20 * US) /* a holder that takes longer has been preempted, or has died */
#define SEGMENT_LOCKS (INT64_C(1) << 32)

struct ledger {
    uint64_t inode; /* of the locks file: tells our segment from a stranger's with the same ID */
    _Atomic int64_t paced_until_ns;
    _Atomic uint64_t epoch; /* counts successful reservations */
    _Atomic uint32_t slot_count;
    _Atomic uint32_t launcher; /* one more than the slot of the process that launched last */
    bool taken[MAX_PROCESSES]; /* guarded by `slots_lock` */
    _Atomic uint64_t bytes[MAX_GPUS][MAX_PROCESSES];
    struct {
        atomic_uint locked;
        struct coverage coverage;
    } work[MAX_GPUS];
};

static struct ledger *ledger;
static uint32_t own_slot;
static int locks_fd = -1;
static pthread_mutex_t slots_mutex = PTHREAD_MUTEX_INITIALIZER;

static bool lock_byte(off_t byte) {
    struct flock lock = {.l_type = F_RDLCK, .l_start = byte, .l_len = 1};
    return fcntl(locks_fd, F_SETLK, &lock) == 0;
}

/* Returns a byte of the range that another process has locked, 0 if there is none, or -1 on an error. */
static off_t find_locked_byte(off_t start, off_t length) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    if (fcntl(locks_fd, F_GETLK, &lock) != 0)
        return -1;
    return lock.l_type == F_UNLCK ? 0 : lock.l_start;
}

/* This guards joining and reaping, never an allocation that fits. The wait has a timeout because the holder
 * may be a stopped process. */
static bool slots_lock(int64_t timeout_ns) {
    int64_t deadline_ns = now_ns() + timeout_ns;
    pthread_mutex_lock(&slots_mutex);
    while (flock(locks_fd, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK || now_ns() > deadline_ns) {
            pthread_mutex_unlock(&slots_mutex);
            return false;
        }
        usleep(200);
    }
    return true;
}

static void slots_unlock(void) {
    flock(locks_fd, LOCK_UN);
    pthread_mutex_unlock(&slots_mutex);
}

static uint32_t slot_count(void) {
    uint32_t count = ledger->slot_count;
    return count < MAX_PROCESSES ? count : MAX_PROCESSES; /* the program can scribble on the segment */
}

static void reap_locked(void) {
    for (uint32_t slot = 0; slot < slot_count(); slot++) {
        if (slot == own_slot || !ledger->taken[slot] || find_locked_byte(SLOT_LOCKS + slot, 1) != 0)
            continue;
        for (int gpu = 0; gpu < MAX_GPUS; gpu++)
            ledger->bytes[gpu][slot] = 0;
        ledger->taken[slot] = false;
    }
    /* Every allocation sums the slots, so we shorten the list when processes have left. */
    while (slot_count() > 0 && !ledger->taken[slot_count() - 1])
        ledger->slot_count = slot_count() - 1;
}

static struct ledger *attach(int id, uint64_t inode, bool fresh) {
    struct ledger *segment = shmat(id, NULL, 0);
    if (fresh)
        shmctl(id, IPC_RMID, NULL);
    if (segment == (void *)-1)
        return NULL;
    if (fresh) {
        segment->inode = inode;
        segment->paced_until_ns = now_ns(); /* or each new ledger would allow a fresh burst of GPU time */
    }
    if (segment->inode == inode && lock_byte(SEGMENT_LOCKS + id))
        return segment;
    shmdt(segment);
    return NULL;
}

static struct ledger *find_or_make(uint64_t inode) {
    /* A dying process loses its memory an instant before its locks, so a locked segment may be gone. */
    for (int attempt = 0; attempt < 1000; attempt++, usleep(1000)) {
        off_t byte = find_locked_byte(SEGMENT_LOCKS, SEGMENT_LOCKS);
        if (byte < 0)
            return NULL;
        /* Open to every user: a container's processes may run as several. */
        if (byte == 0)
            return attach(shmget(IPC_PRIVATE, sizeof(struct ledger), 0666), inode, true);
        struct ledger *segment = attach((int)(byte - SEGMENT_LOCKS), inode, false);
        if (segment)
            return segment;
    }
    return NULL;
}

static bool take_slot(void) {
    own_slot = MAX_PROCESSES;
    reap_locked();
    for (own_slot = 0; own_slot < MAX_PROCESSES && ledger->taken[own_slot];)
        own_slot++;
    if (own_slot == MAX_PROCESSES || !lock_byte(SLOT_LOCKS + own_slot))
        return false;
    if (own_slot >= slot_count())
        ledger->slot_count = own_slot + 1;
    ledger->taken[own_slot] = true;
    return true;
}

static void detach(void) {
    if (ledger)
        shmdt(ledger);
    if (locks_fd >= 0)
        close(locks_fd);
    ledger = NULL;
    locks_fd = -1;
}

bool ledger_open(void) {
    struct stat file;
    bool joined = false;
    locks_fd = tenant_open("locks");
    if (locks_fd >= 0 && fstat(locks_fd, &file) == 0 && slots_lock(10 * SECOND)) {
        ledger = find_or_make(file.st_ino);
        joined = ledger && take_slot();
        slots_unlock();
    }
    if (!joined)
        detach();
    return joined;
}

bool ledger_note_start(void) {
    return lock_byte(START_LOCKS + own_slot);
}

void ledger_after_fork(void) {
    slots_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    detach();
}

void ledger_reap(void) {
    if (slots_lock(100 * MS)) {
        reap_locked();
        slots_unlock();
    }
}

uint64_t ledger_used_bytes(int gpu) {
    uint64_t bytes = 0;
    for (uint32_t slot = 0, count = slot_count(); slot < count; slot++)
        bytes = add_sat(bytes, ledger->bytes[gpu][slot]);
    return bytes;
}

/* A claim is published before the epoch is advanced, and the epoch is read before the sum. So a claim
 * that wins has counted every claim that won before it. */
bool ledger_reserve(int gpu, uint64_t bytes, uint64_t quota_bytes) {
    for (;;) {
        uint64_t epoch = ledger->epoch;
        if (add_sat(ledger_used_bytes(gpu), bytes) > quota_bytes)
            return false;
        ledger_charge(gpu, bytes);
        if (atomic_compare_exchange_strong(&ledger->epoch, &epoch, epoch + 1))
            return true;
        ledger_refund(gpu, bytes);
    }
}

void ledger_charge(int gpu, uint64_t bytes) {
    ledger->bytes[gpu][own_slot] += bytes;
}

void ledger_refund(int gpu, uint64_t bytes) {
    ledger->bytes[gpu][own_slot] -= bytes;
}

bool ledger_note_launch(void) {
    uint32_t last = LOAD_RELAXED(ledger->launcher);
    if (last != own_slot + 1)
        STORE_RELAXED(ledger->launcher, own_slot + 1);
    return last && last != own_slot + 1;
}

/* Any of the tenant's processes can write here, so we work on a copy. At worst some time counts twice. */
int64_t ledger_cover(int gpu, int64_t from_ns, int64_t to_ns) {
    atomic_uint *locked = &ledger->work[gpu].locked;
    int64_t now = now_ns();
    for (int64_t last_ns = now + COVERAGE_LOCK_NS; atomic_exchange(locked, 1) && now < last_ns;)
        now = now_ns();
    struct coverage coverage = ledger->work[gpu].coverage;
    if (!coverage_is_sound(&coverage, now))
        coverage.count = 0;
    int64_t fresh_ns = coverage_add(&coverage, from_ns, to_ns);
    ledger->work[gpu].coverage = coverage;
    *locked = 0;
    return fresh_ns;
}

_Atomic int64_t *ledger_paced_until_ns(void) {
    return &ledger->paced_until_ns;
}
