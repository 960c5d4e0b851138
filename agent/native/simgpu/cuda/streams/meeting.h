/* Kernels that wait for their peers, as a collective's do.
 *
 * There is no table of meetings to keep or to clean. Each party publishes its held job and then looks
 * through every card's journal for the others, so the last to arrive is sure to see them all. */
#pragma once

#include "../../seat.h"

struct meeting {
    uint64_t id;
    uint32_t party_count; /* 0 for work that waits for nobody */
};

/* Brings the seat's prepared job, which is held, to the meeting, and releases every party's if it is the last
 * to come. */
void meeting_join(struct seat *seat, struct job *job, struct meeting meeting);
