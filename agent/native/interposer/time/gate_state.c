#include "time/gate_state.h"

#include "process/ledger.h"
#include "process/process.h"
#include "time/batch.h"

/* The most estimated work in a batch: for a tenant that is alone, and in a turn. */
#define FREE_BATCH_NS (2 * MS)
#define TURN_BATCH_NS (250 * US)
#define WIDE_BATCH_NS (1 * MS)
/* With no arbiter, a limited tenant that has been idle may use this much GPU time in one burst. */
#define BURST_NS (5 * MS)

struct gate gate = {.lock = PTHREAD_MUTEX_INITIALIZER};

void gate_set(int state, int64_t window_ns) {
    gate.sharing.resident &= gate.state == GATE_TURN || gate_is_unarbitrated();
    gate.state = state;
    gate.window_ns = window_ns;
    gate.sharing.with_others &= !gate_is_unarbitrated();
    gate.sharing.alone_since_ns =
        gate.sharing.with_others ? INT64_MAX : min64(gate.sharing.alone_since_ns, now_ns());
    gate.unarbitrated_until_ns =
        gate_is_unarbitrated() ? INT64_MAX : min64(gate.unarbitrated_until_ns, now_ns());
    STORE_RELAXED(batch_is_in_turn, state == GATE_TURN);
    STORE_RELAXED(batch_limit_ns,
                  gate_is_free() ? FREE_BATCH_NS
                  : state == GATE_TURN
                      ? min64(window_ns / 4, gate_has_wide_window() ? WIDE_BATCH_NS : TURN_BATCH_NS)
                      : 0);
    pthread_cond_broadcast(&gate.changed);
    pthread_cond_broadcast(&gate.watch);
}

static int64_t at_limit_ns(int64_t work_ns) {
    return (int64_t)((double)work_ns * WHOLE_PPM / gate.time_limit_ppm);
}

/* Applies the arbiter's rule for time limits, on a clock that the tenant's processes share. */
static void pay_for(int64_t work_ns, int64_t now) {
    _Atomic int64_t *paced_until_ns = ledger_paced_until_ns();
    int64_t before_ns = *paced_until_ns, rested_ns = now - work_ns - at_limit_ns(BURST_NS);
    while (!atomic_compare_exchange_weak(paced_until_ns, &before_ns,
                                         max64(before_ns, rested_ns) + at_limit_ns(work_ns))) {
    }
}

void gate_poll(struct context_state *ctx) {
    int64_t counted_ns = ctx ? inflight_poll(ctx, &gate.lock, &gate.sharing, &gate.unarbitrated_until_ns) : 0;
    if (counted_ns && gate_paces_itself())
        pay_for(counted_ns, now_ns());
}

struct load gate_load(int64_t now) {
    struct load load = inflight_load(now);
    STORE_RELAXED(process_status->running_ns, load.running_ns);
    return load;
}

void gate_sleep(pthread_cond_t *condition, int64_t wake_ns) {
    struct timespec wake = as_timespec(wake_ns);
    pthread_cond_timedwait(condition, &gate.lock, &wake);
}
