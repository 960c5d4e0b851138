#include "time/stream_queue.h"

static void count(struct track *track, const struct work *work, int sign) {
    track->cost_ns += sign * work_ns(work);
    track->low_ns += sign * (work->unmarked_ns + work->low_ns);
    track->launches += sign * (work->unmarked + (work->kernel != 0));
    track->unknown += sign * work->unknown;
    track->doubted += sign * work->doubted;
}

/* The first marker's kernel cannot begin before it was launched. Its unmarked launches may have. */
static void begin_first(struct track *track) {
    track->began_ns = later(track->began_ns, track->first->launched_ns - track->first->work.unmarked_ns);
    track->started = false;
}

void track_append(struct track *track, struct marker *marker) {
    *(track->first ? &track->last->next : &track->first) = marker;
    track->last = marker;
    count(track, &marker->work, +1);
    if (track->first == marker) {
        track->polled_ns = marker->launched_ns;
        begin_first(track);
    }
}

void track_pop(struct track *track, int64_t ended_ns) {
    count(track, &track->first->work, -1);
    track->began_ns = track->ahead_ended_ns = ended_ns;
    if ((track->first = track->first->next))
        begin_first(track);
}
