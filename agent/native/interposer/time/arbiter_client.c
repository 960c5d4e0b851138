#include "time/arbiter_client.h"

#include "base/thread.h"
#include "process/mps.h"
#include "process/process.h"
#include "process/unseen.h"
#include "time/connection.h"
#include "time/gate_state.h"
#include "time/timing.h"

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#define RECONNECT_NS (100 * MS) /* while there is no arbiter */
#define SILENCE_NS (1 * SECOND) /* an arbiter that leaves a ping unanswered this long is frozen */
#define UNKEPT_WINDOW_NS (20 * MS)
/* A first launch that is still in the driver after this long is loading its kernel, which needs no turn. */
#define LOADING_NS (100 * US)
/* If the watchers have not done what was due by this much later, they are blocked, and the keeper does it. */
#define STAND_IN_NS (1 * MS)
#define TURN_CHECK_NS (10 * MS) /* how often it looks, in a turn, whether they are */
#define PROGRESS_NS (2 * MS)    /* alone in a turn, the status is no older than this */

static struct keeper {
    int fd, status_fd;
    uint32_t serial;
    int64_t idle_ns;
    int64_t gap_ns; /* after which it has closed its own gate; the next report tells of it */
    bool said_wants, said_busy, said_stuck;
    uint64_t said_refusals;
    int64_t ordered_ns, reported_ns, dialled_ns;
    int64_t answer_ns; /* when an order to close or step must be answered, drained or not; 0 once it is */
    int64_t pinged_ns; /* of the oldest unanswered ping, or 0 */
} keeper = {.fd = -1};

/* Since when an arbiter that lives has hung up on us without giving any order, or 0. */
static int64_t unserved_since_ns;

/* A ceiling of multiprocessors is never above the limit, so a client that has one need not pace itself. */
static uint32_t limit_to_keep_ppm(const struct limits *limits) {
    return mps_is_client() && process_limits.mps_percent < 100 ? WHOLE_PPM : limits->time_limit_ppm;
}

/* An arbiter that lives holds the others to their shares, so then we keep to ours. */
static void go_unkept(bool arbiter_lives) {
    struct limits latest; /* they may have changed since the process began */
    if (limits_read(&latest)) {
        gate.time_limit_ppm = limit_to_keep_ppm(&latest);
        if (arbiter_lives && !(mps_is_client() && process_limits.mps_percent < 100))
            gate.time_limit_ppm = latest.time_share_ppm;
    }
    gate_set(GATE_UNKEPT, gate.time_limit_ppm < WHOLE_PPM ? PACED_WINDOW_NS : UNKEPT_WINDOW_NS);
}

static void hang_up(void) {
    if (keeper.fd >= 0)
        close(keeper.fd);
    keeper = (struct keeper){.fd = -1, .status_fd = keeper.status_fd, .dialled_ns = keeper.dialled_ns};
}

/* So that a broken link gains a tenant nothing, it waits a while to be served, and then paces itself. */
static void go_unserved(int64_t now) {
    unserved_since_ns = unserved_since_ns ? unserved_since_ns : now;
    if (now - unserved_since_ns < SILENCE_NS)
        gate_set(GATE_CLOSED, 0);
    else
        go_unkept(true);
}

static void dial(int64_t now) {
    int fd = link_open(keeper.status_fd);
    keeper = (struct keeper){.fd = fd < 0 ? -1 : fd, .status_fd = keeper.status_fd, .dialled_ns = now};
    if (fd >= 0) {
        gate_set(GATE_CLOSED, 0);
    } else if (fd == LINK_FAILED) {
        go_unserved(now);
    } else if (gate.state != GATE_UNKEPT || unserved_since_ns) {
        unserved_since_ns = 0;
        go_unkept(false);
    }
}

static void lose_link(int64_t now) {
    bool was_served = !unserved_since_ns;
    hang_up();
    go_unserved(now);
    if (was_served)
        dial(now);
}

/* A message that cannot be sent is not lost for long: every ping repeats the whole state. */
static void report(bool busy, struct load load, bool ping, int64_t now) {
    keeper.said_wants = gate.state == GATE_CLOSED && gate.waiting > 0;
    keeper.said_busy = busy;
    keeper.said_stuck = load.stuck;
    keeper.reported_ns = now;
    keeper.answer_ns = 0;
    if (ping && !keeper.pinged_ns)
        keeper.pinged_ns = now;
    uint16_t flags = (keeper.said_wants ? REPORT_WANTS : 0) | (busy ? REPORT_BUSY : 0) |
                     (ping ? REPORT_PING : 0) | (load.stuck ? REPORT_STUCK : 0);
    link_send(keeper.fd, (struct message){.kind = MESSAGE_REPORT,
                                          .state = flags,
                                          .serial = keeper.serial,
                                          .amount = load.remaining_ns,
                                          .idle_ns = keeper.gap_ns});
    keeper.gap_ns = 0;
    if (!busy) /* the next tenant may start beside the last of our work */
        gate.company.alone_since_ns = INT64_MAX;
}

void keeper_ask_for_turn(int64_t now) {
    if (!keeper.said_wants && !keeper.answer_ns && gate.state == GATE_CLOSED)
        report(keeper.said_busy, gate_load(now), false, now);
}

void keeper_use_permit(int64_t now) {
    gate.company.present = true; /* until the others have drained */
    gate_set(GATE_TURN, gate.window_ns);
    keeper.ordered_ns = now;
    report(true, (struct load){0}, false, now);
}

/* Whether a launch in the driver is about to put work on the GPU. */
static bool is_launching(int64_t now) {
    return gate.launching > gate.loading || (gate.loading && now - gate.loading_ns < LOADING_NS);
}

static bool is_draining(struct load load, int64_t now) {
    if (is_launching(now) || !load.launches)
        return is_launching(now);
    if (load.unknown)
        return true;
    if (!keeper.said_busy)
        return load.overrun_ns > LATE_NS || load.remaining_ns > LATE_NS;
    /* Beside others, the time that has passed says little of how far our own work has come. */
    return gate.company.present || load.overrun_ns > 0 ||
           later(load.remaining_ns, load.spread_ns) > HAND_OVER_NS;
}

static void obey(const struct message *order, int64_t now) {
    int state = order->state & ~ORDER_SHARED;
    if (state > GATE_STEP)
        return;
    struct load load = gate_load(now);
    unserved_since_ns = 0;
    keeper.serial = order->serial;
    /* News of company comes often, and must put off neither the end of an idle turn nor the next heartbeat.
     */
    if (state != GATE_TURN || gate.state != GATE_TURN)
        keeper.ordered_ns = keeper.reported_ns = now;
    keeper.idle_ns = later(0, earlier(order->idle_ns, SECOND));
    keeper.said_wants = keeper.said_stuck = false;
    keeper.said_busy = state != GATE_FREE && state != GATE_PERMIT; /* as the arbiter presumes */
    gate.company.present = order->state & ORDER_SHARED;
    gate_set(state, later(0, earlier(order->amount, SECOND)));
    /* A step is answered once it is taken or has lapsed, whether or not another launch follows it. */
    bool owes_answer = state == GATE_CLOSED || state == GATE_STEP;
    keeper.answer_ns = owes_answer ? now + (load.remaining_ns < keeper.idle_ns ? keeper.idle_ns : 0) : 0;
}

static void listen_to_arbiter(int64_t now) {
    struct message message;
    enum link_result result;
    while ((result = link_receive(keeper.fd, &message)) == LINK_MESSAGE) {
        keeper.pinged_ns = 0;
        if (gate.state == GATE_UNKEPT) { /* it has thawed, and its orders are stale: start afresh */
            hang_up();
            return;
        }
        if (message.kind == MESSAGE_ORDER)
            obey(&message, now);
        else if (message.kind == MESSAGE_OBSERVED && message.state < process_limits.gpu_count &&
                 message.amount >= 0)
            unseen_reconcile(message.state, (uint64_t)message.amount);
    }
    if (result == LINK_LOST)
        lose_link(now);
    else if (gate.state != GATE_UNKEPT && keeper.pinged_ns && now - keeper.pinged_ns > SILENCE_NS)
        go_unkept(false);
}

/* These return when they must next be called. */

static int64_t watch_turn(struct load load, int64_t now) {
    if (load.launches)
        return now +
               later(load.pause_ns, earlier(keeper.idle_ns / 2, gate.company.present ? SECOND : PROGRESS_NS));
    if (gate.waiting || gate.launching > gate.loading)
        return now + later(keeper.idle_ns, HAND_OVER_NS);
    int64_t idle_since_ns = later(load.emptied_ns, keeper.ordered_ns);
    int64_t ends_ns = gate.loading ? gate.loading_ns + LOADING_NS : idle_since_ns + keeper.idle_ns;
    if (now < ends_ns)
        return ends_ns;
    gate_set(GATE_CLOSED, 0);
    keeper.gap_ns = now - idle_since_ns;
    report(false, load, false, now);
    return INT64_MAX;
}

static int64_t watch_step(int64_t now) {
    if (now - keeper.ordered_ns >= STEP_NS)
        gate_set(GATE_CLOSED, 0);
    return now + HAND_OVER_NS;
}

static int64_t watch_drain(struct load load, int64_t now) {
    if (is_draining(load, now) != keeper.said_busy || load.stuck != keeper.said_stuck ||
        (keeper.answer_ns && now >= keeper.answer_ns))
        report(is_draining(load, now), load, false, now);
    if (is_launching(now))
        return now + HAND_OVER_NS;
    if (!load.launches)
        return INT64_MAX;
    return now + (keeper.said_busy ? load.pause_ns : LATE_NS);
}

static bool owes_reports(void) {
    return gate.state == GATE_TURN || gate.state == GATE_STEP || gate.state == GATE_CLOSED;
}

int64_t keeper_watch(void) {
    int64_t now = now_ns();
    struct load load = gate_load(now);
    if (!owes_reports())
        return gate_paces_itself() ? now + RECONNECT_NS : INT64_MAX;
    return gate.state == GATE_TURN   ? watch_turn(load, now)
           : gate.state == GATE_STEP ? watch_step(now)
                                     : watch_drain(load, now);
}

/* The arbiter must hear from a busy process, and now and then from one that waits. */
static int64_t ping(int64_t now) {
    int64_t interval_ns = keeper.said_busy ? HEARTBEAT_NS : CHORES_NS;
    if (!keeper.said_busy && !keeper.said_wants && !gate.launching && !gate_load(now).launches)
        return INT64_MAX;
    if ((keeper.said_busy || keeper.said_wants) && now - keeper.reported_ns >= interval_ns)
        report(keeper.said_busy, gate_load(now), true, now);
    return keeper.said_busy ? keeper.reported_ns + HEARTBEAT_NS : now + HEARTBEAT_NS;
}

static int64_t keep(int64_t now) {
    if (keeper.fd >= 0)
        listen_to_arbiter(now);
    if (keeper.fd < 0 && now - keeper.dialled_ns >= RECONNECT_NS)
        dial(now);
    if (keeper.fd < 0)
        return keeper.dialled_ns + RECONNECT_NS;
    if (!owes_reports())
        return INT64_MAX;
    int64_t wake_ns = INT64_MAX;
    if (!flight_is_watched())
        wake_ns = later(keeper_watch(), now + STAND_IN_NS);
    else if (keeper.answer_ns || gate.state == GATE_TURN)
        wake_ns = keeper.answer_ns ? later(keeper.answer_ns, now) + STAND_IN_NS : now + TURN_CHECK_NS;
    return earlier(wake_ns, ping(now));
}

static void do_chores(void) {
    unseen_settle_doubts();
    uint64_t refusals = 0;
    for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
        refusals += process_status->total.refusals[gpu];
    if (refusals != keeper.said_refusals && link_send(keeper.fd, (struct message){.kind = MESSAGE_REFUSED}))
        keeper.said_refusals = refusals;
}

static void *run(void *unused) {
    prctl(PR_SET_NAME, "fairslice");
    int64_t chores_ns = now_ns() + CHORES_NS;
    pthread_mutex_lock(&gate.lock);
    while (!gate.stopped) {
        int64_t now = now_ns();
        if (now >= chores_ns) {
            do_chores();
            chores_ns = now + CHORES_NS;
        }
        int64_t wake_ns = earlier(keep(now), chores_ns);
        struct pollfd link = {.fd = keeper.fd, .events = POLLIN};
        pthread_mutex_unlock(&gate.lock);
        struct timespec timeout = as_timespec(later(0, wake_ns - now_ns()));
        ppoll(&link, 1, &timeout, NULL);
        pthread_mutex_lock(&gate.lock);
    }
    pthread_cond_broadcast(&gate.changed); /* an exit handler may be joining a thread at the gate */
    pthread_mutex_unlock(&gate.lock);
    return unused;
}

bool keeper_start(int status_fd) {
    gate.time_limit_ppm = limit_to_keep_ppm(&process_limits);
    keeper.status_fd = status_fd;
    if (!thread_start(run, NULL))
        return false;
    /* Here and not in the thread, so that even a process that is refused and exits at once is counted. */
    dial(now_ns());
    return true;
}

void keeper_forget(void) {
    hang_up();
    unserved_since_ns = 0;
}
