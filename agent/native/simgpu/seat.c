#include "seat.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cgroup.h"

/* `head` is a count of commits above the number of a draft. */
#define DRAFT_BITS 12
#define NO_HEAD UINT64_MAX
_Static_assert(2 * MAX_SEATS <= 1 << DRAFT_BITS, "every draft needs a number");

/* Locked bytes are only names: two for each seat, then one for each serial. */
#define FIRST_PRESENCE_BYTE ((off_t)2 * MAX_CARDS * MAX_SEATS)

static bool set_lock(const struct ledger *ledger, int command, short type, off_t byte) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(ledger->fd, command, &lock) == 0;
}

static off_t seat_byte(const struct seat *seat) {
    return 2 * ((seat->card - seat->ledger->file->cards) * MAX_SEATS + seat->index);
}

static void release(struct seat *seat) {
    set_lock(seat->ledger, F_OFD_SETLK, F_UNLCK, seat_byte(seat) + 1);
    set_lock(seat->ledger, F_SETLK, F_UNLCK, seat_byte(seat));
}

/* A seat takes both kinds of lock. The process's own keeps out a forked relative that shares the descriptor;
 * the descriptor's keeps out the other libraries of this process. */
static bool try_claim(struct seat *seat) {
    if (!set_lock(seat->ledger, F_SETLK, F_WRLCK, seat_byte(seat)))
        return false;
    if (set_lock(seat->ledger, F_OFD_SETLK, F_WRLCK, seat_byte(seat) + 1))
        return true;
    set_lock(seat->ledger, F_SETLK, F_UNLCK, seat_byte(seat));
    return false;
}

/* The lowest free seat, so that the pages in use follow the number of live processes. */
static bool claim(struct seat *seat, struct ledger *ledger, struct card *card, uint32_t first, uint32_t end) {
    seat->ledger = ledger;
    seat->card = card;
    seat->serial = 0;
    seat->view_head = NO_HEAD;
    for (seat->index = first; seat->index < end; seat->index++)
        if (try_claim(seat))
            return true;
    return false;
}

static uint32_t draft_of(uint64_t head) {
    return (head & ((1 << DRAFT_BITS) - 1)) % (2 * MAX_SEATS);
}

/* A draft is rewritten only after `head` has left it, so a copy is whole if `head` has not moved. */
static void refresh_view(struct seat *seat) {
    struct card *card = seat->card;
    for (uint64_t head; (head = card->head) != seat->view_head;) {
        seat->view_head = NO_HEAD;
        timeline_copy(&seat->view, &card->drafts[draft_of(head)]);
        atomic_thread_fence(memory_order_acquire);
        if (card->head == head) {
            timeline_settle(&seat->view, &card->journal);
            seat->view_head = head;
            return;
        }
    }
}

static bool has_room(const struct seat *seat, const struct change *change) {
    if (change->kind == CHANGE_JOIN)
        return seat->view.lane_count < MAX_LANES;
    if ((change->kind == CHANGE_MEMORY || change->kind == CHANGE_CONTEXT) && change->amount > 0)
        return (uint64_t)change->amount <= cgroup_room(seat->card, &seat->view, seat->cgroup).free_bytes;
    return true;
}

/* The change is published unsettled. Settling stamps jobs with their finishing times, and those are certain
 * only once no rival can commit a change at an earlier time. */
bool seat_commit(struct seat *seat, struct change change) {
    struct card *card = seat->card;
    for (;;) {
        refresh_view(seat);
        if (!has_room(seat, &change))
            return false;
        uint64_t head = seat->view_head;
        uint32_t draft = 2 * seat->index + (draft_of(head) == 2 * seat->index);
        uint64_t next_head = ((head >> DRAFT_BITS) + 1) << DRAFT_BITS | draft;
        change.at_ns = ledger_now_ns(seat->ledger);
        seat->view.pending = change;
        atomic_thread_fence(memory_order_release);
        timeline_copy(&card->drafts[draft], &seat->view);
        if (atomic_compare_exchange_strong(&card->head, &head, next_head)) {
            timeline_settle(&seat->view, &card->journal);
            seat->view_head = next_head;
            return true;
        }
    }
}

/* Presence is a POSIX lock, which a forked child does not inherit and which names its holder. Asking as a
 * descriptor, not as a process, also shows the locks that this process holds through another library. */
pid_t lane_pid(const struct ledger *ledger, const struct lane *lane) {
    struct flock lock = {.l_type = F_WRLCK,
                         .l_whence = SEEK_SET,
                         .l_start = FIRST_PRESENCE_BYTE + (off_t)lane->serial,
                         .l_len = 1};
    if (fcntl(ledger->fd, F_OFD_GETLK, &lock) != 0)
        return 0;
    return lock.l_type == F_UNLCK ? -1 : lock.l_pid;
}

uint32_t own_pid_namespace(void) {
    struct stat status;
    return stat("/proc/self/ns/pid", &status) == 0 ? (uint32_t)status.st_ino : 0;
}

void seat_sweep(struct seat *seat) {
    seat_commit(seat, (struct change){.kind = CHANGE_NONE});
    seat->card->swept_ns = seat->view.now_ns;
    /* Each commit renews the view, so the dead are listed before any is removed. */
    uint64_t dead[MAX_LANES];
    uint32_t count = 0;
    for (uint32_t i = 0; i < seat->view.lane_count; i++) {
        const struct lane *lane = &seat->view.lanes[i];
        if (lane->serial != seat->serial && lane_pid(seat->ledger, lane) < 0)
            dead[count++] = lane->serial;
    }
    for (uint32_t i = 0; i < count; i++)
        seat_commit(seat, (struct change){.kind = CHANGE_LEAVE, .serial = dead[i]});
}

void seat_sweep_if_due(struct seat *seat) {
    if (seat->view.now_ns - seat->card->swept_ns < SWEEP_INTERVAL_NS)
        return;
    for (uint32_t i = 0; i < seat->view.lane_count; i++) {
        const struct lane *lane = &seat->view.lanes[i];
        if (lane->serial != seat->serial && lane->runnable) {
            seat_sweep(seat);
            return;
        }
    }
}

bool seat_join(struct seat *seat, struct ledger *ledger, struct card *card, struct mps_client mps) {
    if (!claim(seat, ledger, card, 0, MAX_LANES))
        return false;
    /* The seat's last owner may still have a lane, which refers to the same rings of jobs. */
    seat_sweep(seat);
    seat->cgroup = card->spec.cgroup_limits ? own_cgroup() : 0;
    struct change join = {.kind = CHANGE_JOIN,
                          .serial = ++ledger->file->last_serial,
                          .seat = seat->index,
                          .pid = (uint32_t)getpid(),
                          .pid_namespace = own_pid_namespace(),
                          .multiprocessors = mps.server ? mps.ceiling : card_multiprocessors(card),
                          .cgroup = seat->cgroup,
                          .mps = mps};
    if (!set_lock(ledger, F_SETLK, F_WRLCK, FIRST_PRESENCE_BYTE + (off_t)join.serial) ||
        !seat_commit(seat, join)) {
        release(seat);
        return false;
    }
    seat->serial = join.serial;
    return true;
}

bool seat_observe(struct seat *seat, struct ledger *ledger, struct card *card) {
    if (!claim(seat, ledger, card, MAX_LANES, MAX_SEATS))
        return false;
    seat_sweep(seat);
    release(seat);
    return true;
}
