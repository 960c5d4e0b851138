/* Queued work may be waiting for a launch that we hold: an autotuner's kernel spins until the host has queued
 * what it will time, and a collective until its peer is launched. The driver does not tell a kernel that
 * waits from one that is long. So when a stream has stalled, a bounded amount of work is let through, unless
 * its kernel is plainly just long. That work is charged like any other. The caller holds the gate's lock. */
#pragma once

#include "time/stream_queue.h"

/* How long the queue's first marker has been stalled, as of `seen_ns`; 0 if it has not. */
int64_t stall_ns(const struct stream_queue *queue, struct capacity capacity, int64_t seen_ns);

/* Whether launches on other streams should pass a closed gate, because this queue may be waiting for one. */
bool stall_opens_gate(const struct stream_queue *queue, int64_t stalled_ns);

/* Whether `work` should be launched although it has no room or no turn. If so, it is counted as released.
 * `others_run` says that another stream is making progress, which this one may be waiting for. */
bool stall_releases(struct stream_queue *queue, const struct work *work, int64_t stalled_ns, bool others_run,
                    int64_t now);

/* Call this when a launch is admitted normally. Only that renews the allowance, because released work could
 * otherwise stall in its turn and release more, without end. */
void stall_note_admission(struct stream_queue *queue);

/* Call this for a new queue. */
void stall_begin(struct stream_queue *queue);
/* Call this when the queue's first marker has finished. Returns true if it had been waiting for the host. */
bool stall_end(struct stream_queue *queue, int64_t ended_ns);
