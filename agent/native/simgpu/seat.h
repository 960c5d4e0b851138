/* How processes change one card's timeline without ever waiting for each other.
 *
 * A seat is the sole right to write two of the card's drafts and one set of rings of jobs. The card's `head`
 * names the draft that is current, and counts commits. To commit, a process copies the current draft, settles
 * the copy, adds its change, writes the result to whichever of its own drafts is not current, and swings
 * `head` with one compare-and-swap. A process stopped or killed at any instruction has thus committed or has
 * not, and holds nothing that another needs.
 *
 * The kernel's file locks say who has a seat and who is alive, since they end with their process and mean
 * the same in every PID namespace. Threads of one process must take turns with a seat. */
#pragma once

#include <sys/types.h>

#include "ledger.h"

/* How long a dead process's queue can go on taking time from a neighbour that is using the card. */
#define SWEEP_INTERVAL_NS (10 * MS)

struct seat {
    struct ledger *ledger;
    struct card *card;
    uint32_t index;
    uint64_t serial;      /* of this process's lane; 0 for an observer */
    uint64_t cgroup;      /* that the lane was in when it joined */
    uint64_t view_head;   /* the commit that `view` is the settled form of */
    struct timeline view; /* private; after a commit, the card as that commit left it */
};

/* Takes a seat and a lane, which last as long as the process. False if the card has none left. */
bool seat_join(struct seat *seat, struct ledger *ledger, struct card *card, struct mps_client mps);
/* Leaves in `seat->view` the card as it is now, cleared of dead processes. False if no seat was free. */
bool seat_observe(struct seat *seat, struct ledger *ledger, struct card *card);

/* Applies a change at the present time. False if the card has no room for it. */
bool seat_commit(struct seat *seat, struct change change);
/* Brings the view up to now, and removes the lanes of dead processes. */
void seat_sweep(struct seat *seat);
/* Sweeps if the view shows a neighbour with work and nobody has swept of late. Else makes no system call. */
void seat_sweep_if_due(struct seat *seat);

/* The lane's process in the caller's PID namespace: 0 if it is out of sight, -1 if it is dead. */
pid_t lane_pid(const struct ledger *ledger, const struct lane *lane);
/* Identifies the caller's PID namespace; 0 where /proc does not tell. */
uint32_t own_pid_namespace(void);
