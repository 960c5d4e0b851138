/* A process's jobs on one card. journal.h says what channels and tickets are. */
#pragma once

#include <sys/queue.h>

#include "../driver.h"
#include "meeting.h"

struct work {
    uint64_t duration_ns;
    uint64_t kernels;
    struct meeting meeting;
    struct demand demand;
    CUdeviceptr
        flag; /* unless it is 0, the kernel spins until this word is set or `timeout_ns` have passed */
    uint64_t timeout_ns;
    bool traps;
};

/* The latest job of each channel that something has to wait for. */
struct tickets {
    uint64_t of[CHANNELS];
};

static inline bool tickets_cover(const struct tickets *tickets, uint64_t ticket) {
    return ticket <= tickets->of[ticket_channel(ticket)];
}

static inline void tickets_add(struct tickets *tickets, uint64_t ticket) {
    if (!tickets_cover(tickets, ticket))
        tickets->of[ticket_channel(ticket)] = ticket;
}

static inline struct tickets tickets_of(uint64_t ticket) {
    struct tickets tickets = {0};
    tickets_add(&tickets, ticket);
    return tickets;
}

/* The time at which the card got past a place in the queue. */
struct timestamp {
    uint64_t ticket;
    uint64_t time_ns;
    bool watching; /* `time_ns` is so far only the time of recording */
    LIST_ENTRY(timestamp) link;
};

/* free() disposes of it. */
struct queue *queue_create(struct seat *seat);

/* The channel for the job that is to follow `last` in its stream. A stream that has nothing unfinished takes
 * an idle channel. If there is none it must share one, and then waits for work that is not its own. */
unsigned queue_choose_channel(struct queue *queue, uint64_t last);
/* The ticket that must be done before another launch fits the channel. */
uint64_t queue_ticket_for_room(const struct queue *queue, unsigned channel);

/* Each adds a job, for which there must be room, and returns its ticket. */
uint64_t queue_submit(struct queue *queue, unsigned channel, struct work work);
uint64_t queue_submit_barrier(struct queue *queue, unsigned channel, uint64_t after);
uint64_t queue_submit_pause(struct queue *queue, unsigned channel);
/* Ends a pause, or releases a kernel that spins on a flag. The jobs before it must be done. */
void queue_release(struct queue *queue, uint64_t ticket);

/* The first goes by the process's last look at the card; the others look again if they must. */
bool queue_was_done(const struct queue *queue, uint64_t ticket);
bool queue_is_done(struct queue *queue, uint64_t ticket);
bool queue_are_done(struct queue *queue, const struct tickets *tickets);
/* Sleeps; see driver.h. */
CUresult queue_wait(struct queue *queue, struct tickets tickets);

void timestamp_record(struct timestamp *timestamp, struct queue *queue, uint64_t ticket);
/* The ticket must be done. */
uint64_t timestamp_read_ns(struct timestamp *timestamp, struct queue *queue);
void timestamp_forget(struct timestamp *timestamp);
