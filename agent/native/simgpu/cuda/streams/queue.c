#include "queue.h"

#include <stdlib.h>

#include "../mps.h"
#include "host_steps.h"

/* Work is held to this length, so that a full queue's total cannot overflow. */
#define MAX_JOB_NS (7 * 24 * 3600 * SECOND)
/* While the machine's clock is held, waiters look this often to see whether it has been moved. */
#define HELD_CLOCK_POLL_NS MS
/* Nothing bounds the wait for a peer or for the host from below, so it is polled. */
#define POLL_NS (50 * US)

struct queue {
    struct seat *seat;
    struct lane lane; /* as of this process's last look at the card */
    uint64_t submitted_ns[CHANNELS];
    unsigned shared_channels; /* counts the times that no channel was idle */
    /* For each place in the rings, the timestamps that must read it before it is reused. */
    LIST_HEAD(watchers, timestamp) watchers[CHANNELS][RING_SIZE];
};

struct queue *queue_create(struct seat *seat) {
    struct queue *queue = calloc(1, sizeof *queue);
    if (queue)
        queue->seat = seat;
    return queue;
}

static void commit(struct queue *queue, enum change_kind kind, unsigned channel, uint64_t amount) {
    struct seat *seat = queue->seat;
    seat_commit(seat, (struct change){.kind = kind,
                                      .channel = channel,
                                      .serial = seat->serial,
                                      .amount = (int64_t)amount,
                                      .calls = driver_calls});
    seat_sweep_if_due(seat);
    const struct lane *lane = timeline_lane(&seat->view, seat->serial);
    if (lane) {
        queue->lane = *lane;
        return;
    }
    /* The program closed the driver's descriptor and was taken for dead. Its work is gone. */
    for (struct channel *each = queue->lane.channels; each < queue->lane.channels + CHANNELS; each++)
        each->jobs_done = each->jobs_submitted;
}

static void look(struct queue *queue) {
    commit(queue, CHANGE_NONE, 0, 0);
}

static struct job *job_of(const struct queue *queue, uint64_t ticket) {
    return job_find(&queue->seat->card->journal.seats[queue->seat->index], ticket);
}

static struct watchers *watchers_of(struct queue *queue, uint64_t ticket) {
    return &queue->watchers[ticket_channel(ticket)][ticket_number(ticket) % RING_SIZE];
}

static uint64_t newest(const struct queue *queue, unsigned channel) {
    return ticket_of(channel, queue->lane.channels[channel].jobs_submitted);
}

unsigned queue_choose_channel(struct queue *queue, uint64_t last) {
    if (last == newest(queue, ticket_channel(last)) || !queue_is_done(queue, last))
        return ticket_channel(last);
    look(queue);
    for (unsigned channel = 0; channel < CHANNELS; channel++)
        if (queue_was_done(queue, newest(queue, channel)))
            return channel;
    return CHANNELS - 1 - queue->shared_channels++ % CHANNELS;
}

uint64_t queue_ticket_for_room(const struct queue *queue, unsigned channel) {
    uint64_t next = queue->lane.channels[channel].jobs_submitted + 1;
    return next > QUEUE_DEPTH ? ticket_of(channel, next - QUEUE_DEPTH) : 0;
}

/* On a MIG instance, a job is stretched by whichever of its demands is least met. */
static uint64_t fit_to_instance(struct card *card, uint64_t duration_ns, struct demand *demand) {
    double memory_part =
        (double)card->spec.memory_bytes / (double)card_parent(&ledger, card)->spec.memory_bytes;
    double stretch = demand->multiprocessors / (double)card_multiprocessors(card);
    if (stretch < demand->bandwidth / memory_part)
        stretch = demand->bandwidth / memory_part;
    if (stretch <= 1)
        return duration_ns;
    *demand = (struct demand){(float)min_u64((uint64_t)demand->multiprocessors, card_multiprocessors(card)),
                              (float)(demand->bandwidth / stretch)};
    return (double)duration_ns * stretch < MAX_JOB_NS ? (uint64_t)((double)duration_ns * stretch)
                                                      : MAX_JOB_NS;
}

/* `terms.total_ns` is the job's own length. */
static uint64_t submit(struct queue *queue, unsigned channel, struct job_terms terms, struct meeting meeting,
                       bool held) {
    uint64_t ticket = newest(queue, channel) + CHANNELS, duration_ns = terms.total_ns;
    while (!LIST_EMPTY(watchers_of(queue, ticket)))
        timestamp_read_ns(LIST_FIRST(watchers_of(queue, ticket)), queue);
    terms.total_ns = queue->submitted_ns[channel] += duration_ns;
    job_prepare(job_of(queue, ticket), queue->seat->serial, ticket, terms, held);
    if (meeting.party_count)
        meeting_join(queue->seat, job_of(queue, ticket), meeting);
    commit(queue, CHANGE_SUBMIT, channel, duration_ns);
    return newest(queue, channel);
}

uint64_t queue_submit(struct queue *queue, unsigned channel, struct work work) {
    uint64_t duration_ns = max_u64(1, min_u64(work.duration_ns, MAX_JOB_NS));
    if (work.demand.multiprocessors < 1) /* an empty graph */
        work.demand.multiprocessors = 1;
    if (queue->seat->card->spec.instance_id)
        duration_ns = fit_to_instance(queue->seat->card, duration_ns, &work.demand);
    if (work.traps)
        fault_raise();
    struct job_terms terms = {JOB_RUN, duration_ns, work.kernels, .demand = work.demand};
    return submit(queue, channel, terms, work.meeting, work.meeting.party_count || work.flag);
}

uint64_t queue_submit_barrier(struct queue *queue, unsigned channel, uint64_t after) {
    return submit(queue, channel, (struct job_terms){JOB_BARRIER, .after = after}, (struct meeting){0},
                  false);
}

uint64_t queue_submit_pause(struct queue *queue, unsigned channel) {
    return submit(queue, channel, (struct job_terms){.kind = JOB_PAUSE}, (struct meeting){0}, false);
}

void queue_release(struct queue *queue, uint64_t ticket) {
    if (job_of(queue, ticket)->kind == JOB_PAUSE)
        commit(queue, CHANGE_RESUME, ticket_channel(ticket), 0);
    else
        job_release(job_of(queue, ticket), ledger_now_ns(&ledger));
}

bool queue_was_done(const struct queue *queue, uint64_t ticket) {
    return lane_has_done(&queue->lane, ticket);
}

bool queue_is_done(struct queue *queue, uint64_t ticket) {
    if (!queue_was_done(queue, ticket))
        look(queue);
    return queue_was_done(queue, ticket);
}

bool queue_are_done(struct queue *queue, const struct tickets *tickets) {
    for (unsigned channel = 0; channel < CHANNELS; channel++)
        if (!queue_is_done(queue, tickets->of[channel]))
            return false;
    return true;
}

/* A lower bound on the GPU time that the ticket, which is not done, still needs. */
static uint64_t least_work_ns(const struct queue *queue, uint64_t ticket) {
    unsigned channel = ticket_channel(ticket);
    uint64_t own_ns = job_of(queue, ticket)->total_ns - queue->lane.channels[channel].done_ns;
    const struct job *oldest = job_of(queue, lane_oldest(&queue->lane, channel));
    if (oldest->kind == JOB_BARRIER) /* it waits for an older job, so this ends */
        return own_ns + least_work_ns(queue, oldest->after);
    return oldest->kind == JOB_RUN && oldest->hold & RELEASED ? own_ns : max_u64(own_ns, POLL_NS);
}

/* Sleeps until each job could be done at the earliest, and looks again. A long wait is cut into sweep
 * intervals, so that it notices a lost card or a dead neighbour. */
CUresult queue_wait(struct queue *queue, struct tickets tickets) {
    struct seat *seat = queue->seat;
    for (const uint64_t *ticket = tickets.of; ticket < tickets.of + CHANNELS; ticket++) {
        while (!queue_was_done(queue, *ticket)) {
            host_steps_take();
            if (queue_is_done(queue, *ticket))
                break;
            REQUIRE_OR(!seat->card->lost, CUDA_ERROR_UNKNOWN);
            TRY(fault_check());
            uint64_t wait_ns =
                timeline_least_wait_ns(&seat->view, &queue->lane) + least_work_ns(queue, *ticket);
            TRY(driver_sleep(
                min_u64(wait_ns, ledger.file->held_clock_ns ? HELD_CLOCK_POLL_NS : SWEEP_INTERVAL_NS)));
        }
    }
    return fault_check();
}

void timestamp_record(struct timestamp *timestamp, struct queue *queue, uint64_t ticket) {
    timestamp_forget(timestamp);
    *timestamp = (struct timestamp){
        .ticket = ticket, .time_ns = ledger_now_ns(&ledger), .watching = !queue_was_done(queue, ticket)};
    if (timestamp->watching)
        LIST_INSERT_HEAD(watchers_of(queue, ticket), timestamp, link);
}

uint64_t timestamp_read_ns(struct timestamp *timestamp, struct queue *queue) {
    if (timestamp->watching)
        timestamp->time_ns = max_u64(timestamp->time_ns, job_of(queue, timestamp->ticket)->finished_ns);
    timestamp_forget(timestamp);
    return timestamp->time_ns;
}

void timestamp_forget(struct timestamp *timestamp) {
    if (timestamp->watching)
        LIST_REMOVE(timestamp, link);
    timestamp->watching = false;
}
