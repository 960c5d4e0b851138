/* Queued work may be waiting for a launch that we hold: an autotuner's kernel spins until the host has queued
 * what it will time, and a collective until its peer is launched. The driver does not tell a kernel that
 * waits from one that is long. So when a stream has stalled, a bounded amount of work is let through, unless
 * its kernel is plainly just long. That work is charged like any other. The caller holds the gate's lock. */
#pragma once

#include "time/stream_queue.h"

/* How long the track's first marker has been stalled, as of `seen_ns`; 0 if it has not. */
int64_t stall_ns(const struct stream_queue *queue, struct capacity capacity, int64_t seen_ns);

/* Whether launches on other streams should pass a closed gate, as one of them may be what the track waits
 * for. */
bool stall_opens_gate(const struct stream_queue *queue, int64_t stalled_ns);

/* Whether `work` should go on the track though it has no room or no turn. If so, it is counted.
 * `others_run`: another stream is making progress, and this one may be waiting for that. */
bool stall_releases(struct stream_queue *queue, const struct work *work, int64_t stalled_ns, bool others_run,
                    int64_t now);

/* A launch has had a turn and room. Only that renews what may be let through: otherwise work that was let
 * through could stall in its turn, and so on for ever. */
void stall_note_admission(struct stream_queue *queue);

/* A track is new. */
void stall_begin(struct stream_queue *queue);
/* Its first marker has finished. True if that had been waiting for the host. */
bool stall_end(struct stream_queue *queue, int64_t ended_ns);
