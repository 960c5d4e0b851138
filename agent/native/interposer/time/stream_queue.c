#include "time/stream_queue.h"

static void count(struct stream_queue *queue, const struct work *work, int sign) {
    queue->cost_ns += sign * work_ns(work);
    queue->low_ns += sign * (work->unmarked_ns + work->low_ns);
    queue->launches += sign * (work->unmarked + (work->kernel != 0));
    queue->unknown += sign * work->unknown;
    queue->doubted += sign * work->doubted;
}

/* The first marker's kernel cannot begin before it was launched. Its unmarked launches may have. */
static void begin_first(struct stream_queue *queue) {
    queue->began_ns = max64(queue->began_ns, queue->first->launched_ns - queue->first->work.unmarked_ns);
    queue->started = false;
}

void stream_queue_append(struct stream_queue *queue, struct marker *marker) {
    *(queue->first ? &queue->last->next : &queue->first) = marker;
    queue->last = marker;
    count(queue, &marker->work, +1);
    if (queue->first == marker) {
        queue->polled_ns = marker->launched_ns;
        begin_first(queue);
    }
}

void stream_queue_pop(struct stream_queue *queue, int64_t ended_ns) {
    count(queue, &queue->first->work, -1);
    queue->began_ns = queue->ahead_ended_ns = ended_ns;
    if ((queue->first = queue->first->next))
        begin_first(queue);
}
