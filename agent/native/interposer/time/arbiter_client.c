#include "time/arbiter_client.h"

#include "base/thread.h"
#include "process/allowance.h"
#include "process/mps.h"
#include "process/process.h"
#include "process/suspension.h"
#include "process/unseen.h"
#include "time/connection.h"
#include "time/gate_state.h"
#include "time/timing.h"

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#define RECONNECT_NS (100 * MS)        /* while there is no arbiter */
#define ANSWER_TIMEOUT_NS (1 * SECOND) /* an arbiter that leaves a ping unanswered this long is frozen */
#define NO_ARBITER_WINDOW_NS (20 * MS)
/* A first launch that is still in the driver after this long is loading its kernel, which needs no turn. */
#define LOADING_NS (100 * US)
/* If the watchers are this late with a report, they are blocked in the driver, and this thread makes it. */
#define WATCHER_GRACE_NS (1 * MS)
#define TURN_CHECK_NS (10 * MS) /* how often, in a turn, this thread checks whether they are */
#define PROGRESS_NS (2 * MS)    /* alone in a turn, the status is no older than this */

static struct arbiter_client {
    int fd, status_fd;
    bool speaks_version_2; /* the arbiter does */
    uint32_t serial;
    int64_t idle_ns;
    int64_t gap_ns; /* the idle time after which we closed our own gate, for the next report */
    bool reported_wants, reported_busy, reported_stuck;
    uint64_t reported_refusals;
    int64_t ordered_ns, reported_ns, last_attempt_ns;
    int64_t answer_ns; /* when an order to close or step must be answered, drained or not; 0 once it is */
    int64_t pinged_ns; /* of the oldest unanswered ping, or 0 */
} client = {.fd = -1};

/* When a running arbiter began to hang up on us without giving an order, or 0 if it is not doing so. */
static int64_t unserved_since_ns;

/* An MPS client's share of the SMs is never above its time limit, so such a client need not pace itself. */
static uint32_t limit_to_keep_ppm(const struct limits *limits) {
    return mps_is_client() && process_limits.mps_percent < 100 ? WHOLE_PPM : limits->time_limit_ppm;
}

/* If the arbiter is running, it holds the other tenants to their shares, so we keep to our share too. */
static void run_without_arbiter(bool arbiter_lives) {
    struct limits latest; /* they may have changed since the process began */
    if (limits_read(&latest)) {
        gate.time_limit_ppm = limit_to_keep_ppm(&latest);
        if (arbiter_lives && !(mps_is_client() && process_limits.mps_percent < 100))
            gate.time_limit_ppm = latest.time_share_ppm;
    }
    gate_set(GATE_NO_ARBITER, gate.time_limit_ppm < WHOLE_PPM ? PACED_WINDOW_NS : NO_ARBITER_WINDOW_NS);
}

static void disconnect(void) {
    if (client.fd >= 0)
        close(client.fd);
    client = (struct arbiter_client){
        .fd = -1, .status_fd = client.status_fd, .last_attempt_ns = client.last_attempt_ns};
}

/* A tenant must gain nothing from a broken connection. The gate stays closed for a while, and then the
 * process paces itself. */
static void wait_for_orders(int64_t now) {
    unserved_since_ns = unserved_since_ns ? unserved_since_ns : now;
    if (now - unserved_since_ns < ANSWER_TIMEOUT_NS)
        gate_set(GATE_CLOSED, 0);
    else
        run_without_arbiter(true);
}

static void reconnect(int64_t now) {
    int fd = connection_open(client.status_fd);
    client = (struct arbiter_client){
        .fd = fd < 0 ? -1 : fd, .status_fd = client.status_fd, .last_attempt_ns = now};
    if (fd >= 0) {
        gate_set(GATE_CLOSED, 0);
    } else if (fd == CONNECTION_FAILED) {
        wait_for_orders(now);
    } else if (gate.state != GATE_NO_ARBITER || unserved_since_ns) {
        unserved_since_ns = 0;
        run_without_arbiter(false);
    }
}

static void handle_disconnect(int64_t now) {
    bool was_served = !unserved_since_ns;
    disconnect();
    wait_for_orders(now);
    if (was_served)
        reconnect(now);
}

/* A report that cannot be sent needs no retry, because every ping repeats the whole state. */
static void report(bool busy, struct load load, bool ping, int64_t now) {
    client.reported_wants = gate.state == GATE_CLOSED && gate.waiting > 0;
    client.reported_busy = busy;
    client.reported_stuck = load.stuck;
    client.reported_ns = now;
    client.answer_ns = 0;
    if (ping && !client.pinged_ns)
        client.pinged_ns = now;
    uint16_t flags = (client.reported_wants ? REPORT_WANTS : 0) | (busy ? REPORT_BUSY : 0) |
                     (ping ? REPORT_PING : 0) | (load.stuck ? REPORT_STUCK : 0);
    connection_send(client.fd, (struct message){.kind = MESSAGE_REPORT,
                                                .state = flags,
                                                .serial = client.serial,
                                                .amount = load.remaining_ns,
                                                .idle_ns = client.gap_ns});
    client.gap_ns = 0;
    if (!busy) /* the next tenant may start beside the last of our work */
        gate.sharing.alone_since_ns = INT64_MAX;
}

void arbiter_client_ask_for_turn(int64_t now) {
    if (!client.reported_wants && !client.answer_ns && gate.state == GATE_CLOSED)
        report(client.reported_busy, gate_load(now), false, now);
}

void arbiter_client_use_permit(int64_t now) {
    gate.sharing.with_others = true; /* until the others have drained */
    gate_set(GATE_TURN, gate.window_ns);
    client.ordered_ns = now;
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
    if (!client.reported_busy)
        return load.overrun_ns > LATE_NS || load.remaining_ns > LATE_NS;
    /* Beside others, the time that has passed says little of how far our own work has come. */
    return gate.sharing.with_others || load.overrun_ns > 0 ||
           max64(load.remaining_ns, load.spread_ns) > HAND_OVER_NS;
}

static void apply_order(const struct message *order, int64_t now) {
    int state = order->state & ~ORDER_SHARED;
    if (state > GATE_STEP)
        return;
    struct load load = gate_load(now);
    unserved_since_ns = 0;
    client.serial = order->serial;
    /* Orders that only change who shares the turn come often. They must delay neither the end of an idle turn
     * nor the next heartbeat. */
    if (state != GATE_TURN || gate.state != GATE_TURN)
        client.ordered_ns = client.reported_ns = now;
    client.idle_ns = max64(0, min64(order->idle_ns, SECOND));
    client.reported_wants = client.reported_stuck = false;
    client.reported_busy = state != GATE_FREE && state != GATE_PERMIT; /* as the arbiter presumes */
    gate.sharing.with_others = order->state & ORDER_SHARED;
    gate_set(state, max64(0, min64(order->amount, SECOND)));
    /* We answer a step once it is used or has expired, whether or not another launch follows it. */
    bool owes_answer = state == GATE_CLOSED || state == GATE_STEP;
    client.answer_ns = owes_answer ? now + (load.remaining_ns < client.idle_ns ? client.idle_ns : 0) : 0;
}

void arbiter_client_report_memory(void) {
    if (client.speaks_version_2)
        connection_send(client.fd, (struct message){.kind = MESSAGE_MEMORY});
}

static void follow_limits(void) {
    client.speaks_version_2 = true;
    allowance_reread();
    if (process_status->memory.revision) /* it is 0 until the tenant's memory is elastic */
        arbiter_client_report_memory();
}

static void receive_messages(int64_t now) {
    struct message message;
    enum connection_result result;
    while ((result = connection_receive(client.fd, &message)) == CONNECTION_MESSAGE) {
        client.pinged_ns = 0;
        if (gate.state == GATE_NO_ARBITER) { /* the arbiter was frozen, so its orders are stale: reconnect */
            disconnect();
            return;
        }
        if (message.kind == MESSAGE_ORDER)
            apply_order(&message, now);
        else if (message.kind == MESSAGE_LIMITS)
            follow_limits();
        else if (message.kind == MESSAGE_OBSERVED && message.state < process_limits.gpu_count &&
                 message.amount >= 0 && !suspension_is_recent())
            unseen_reconcile(message.state, (uint64_t)message.amount);
    }
    if (result == CONNECTION_LOST)
        handle_disconnect(now);
    else if (gate.state != GATE_NO_ARBITER && client.pinged_ns && now - client.pinged_ns > ANSWER_TIMEOUT_NS)
        run_without_arbiter(false);
}

/* These return when they must next be called. */

static int64_t watch_turn(struct load load, int64_t now) {
    if (load.launches)
        return now + max64(load.pause_ns,
                           min64(client.idle_ns / 2, gate.sharing.with_others ? SECOND : PROGRESS_NS));
    if (gate.waiting || gate.launching > gate.loading)
        return now + max64(client.idle_ns, HAND_OVER_NS);
    int64_t idle_since_ns = max64(load.emptied_ns, client.ordered_ns);
    int64_t ends_ns = gate.loading ? gate.loading_ns + LOADING_NS : idle_since_ns + client.idle_ns;
    if (now < ends_ns)
        return ends_ns;
    gate_set(GATE_CLOSED, 0);
    client.gap_ns = now - idle_since_ns;
    report(false, load, false, now);
    return INT64_MAX;
}

static int64_t watch_step(int64_t now) {
    if (now - client.ordered_ns >= STEP_NS)
        gate_set(GATE_CLOSED, 0);
    return now + HAND_OVER_NS;
}

static int64_t watch_drain(struct load load, int64_t now) {
    if (is_draining(load, now) != client.reported_busy || load.stuck != client.reported_stuck ||
        (client.answer_ns && now >= client.answer_ns))
        report(is_draining(load, now), load, false, now);
    if (is_launching(now))
        return now + HAND_OVER_NS;
    if (!load.launches)
        return INT64_MAX;
    return now + (client.reported_busy ? load.pause_ns : LATE_NS);
}

static bool owes_reports(void) {
    return gate.state == GATE_TURN || gate.state == GATE_STEP || gate.state == GATE_CLOSED;
}

int64_t arbiter_client_check_work(void) {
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
    int64_t interval_ns = client.reported_busy ? HEARTBEAT_NS : HOUSEKEEPING_NS;
    if (!client.reported_busy && !client.reported_wants && !gate.launching && !gate_load(now).launches)
        return INT64_MAX;
    if ((client.reported_busy || client.reported_wants) && now - client.reported_ns >= interval_ns)
        report(client.reported_busy, gate_load(now), true, now);
    return client.reported_busy ? client.reported_ns + HEARTBEAT_NS : now + HEARTBEAT_NS;
}

static int64_t run_once(int64_t now) {
    if (client.fd >= 0)
        receive_messages(now);
    if (client.fd < 0 && now - client.last_attempt_ns >= RECONNECT_NS)
        reconnect(now);
    if (client.fd < 0)
        return client.last_attempt_ns + RECONNECT_NS;
    if (!owes_reports())
        return INT64_MAX;
    int64_t wake_ns = INT64_MAX;
    if (!inflight_is_watched())
        wake_ns = max64(arbiter_client_check_work(), now + WATCHER_GRACE_NS);
    else if (client.answer_ns || gate.state == GATE_TURN)
        wake_ns = client.answer_ns ? max64(client.answer_ns, now) + WATCHER_GRACE_NS : now + TURN_CHECK_NS;
    return min64(wake_ns, ping(now));
}

static void do_housekeeping(void) {
    if (!suspension_is_recent())
        unseen_recheck();
    uint64_t refusals = 0;
    for (int gpu = 0; gpu < process_limits.gpu_count; gpu++)
        refusals += process_status->total.refusals[gpu];
    if (refusals != client.reported_refusals &&
        connection_send(client.fd, (struct message){.kind = MESSAGE_REFUSED}))
        client.reported_refusals = refusals;
}

static void *run(void *unused) {
    prctl(PR_SET_NAME, "fairslice");
    int64_t housekeeping_ns = now_ns() + HOUSEKEEPING_NS;
    pthread_mutex_lock(&gate.lock);
    while (!gate.stopped) {
        int64_t now = now_ns();
        if (now >= housekeeping_ns) {
            do_housekeeping();
            housekeeping_ns = now + HOUSEKEEPING_NS;
        }
        int64_t wake_ns = min64(run_once(now), housekeeping_ns);
        struct pollfd connection = {.fd = client.fd, .events = POLLIN};
        pthread_mutex_unlock(&gate.lock);
        struct timespec timeout = as_timespec(max64(0, wake_ns - now_ns()));
        ppoll(&connection, 1, &timeout, NULL);
        pthread_mutex_lock(&gate.lock);
    }
    pthread_cond_broadcast(&gate.changed); /* an exit handler may be joining a thread at the gate */
    pthread_mutex_unlock(&gate.lock);
    return unused;
}

bool arbiter_client_start(int status_fd) {
    gate.time_limit_ppm = limit_to_keep_ppm(&process_limits);
    client.status_fd = status_fd;
    if (!thread_start(run, NULL))
        return false;
    /* We connect before returning, so that even a process that is refused memory and exits at once is
     * counted. */
    reconnect(now_ns());
    return true;
}

void arbiter_client_after_fork(void) {
    disconnect();
    unserved_since_ns = 0;
}
