#include "meeting.h"

/* Counts the live processes' jobs that are held at the meeting, and on request releases them. */
static uint32_t visit(const struct ledger *ledger, uint64_t meeting_id, bool release) {
    uint64_t now_ns = ledger_now_ns(ledger);
    uint32_t count = 0;
    for (struct card *card = ledger->file->cards; card < ledger->file->cards + ledger->card_count; card++) {
        for (uint32_t seat = 0; seat < min_u64(card->meeting_seats, MAX_SEATS); seat++) {
            struct rings *rings = &card->journal.seats[seat];
            for (uint32_t i = 0; i < min_u64(rings->meeting_count, CHANNELS * RING_SIZE); i++) {
                struct job *job = &rings->jobs[rings->meetings[i] % (CHANNELS * RING_SIZE)];
                if (job->hold & RELEASED || job->serial == 0 || job->meeting_id != meeting_id ||
                    lane_pid(ledger, &(struct lane){.serial = job->serial}) < 0)
                    continue;
                count++;
                if (release)
                    job_release(job, now_ns);
            }
        }
    }
    return count;
}

/* Lists the job once, in place of one that waits no longer if there is any. */
static void enlist(struct rings *rings, const struct job *job) {
    uint32_t count = rings->meeting_count, place = count;
    for (uint32_t i = count; i-- > 0;) {
        const struct job *listed = &rings->jobs[rings->meetings[i]];
        if (listed == job)
            return;
        if (listed->hold & RELEASED || listed->serial != job->serial)
            place = i;
    }
    rings->meetings[place] = (uint16_t)(job - rings->jobs);
    rings->meeting_count = count + (place == count);
}

void meeting_join(struct seat *seat, struct job *job, struct meeting meeting) {
    for (uint32_t seats = seat->card->meeting_seats; seats <= seat->index;)
        atomic_compare_exchange_weak(&seat->card->meeting_seats, &seats, seat->index + 1);
    job->meeting_id = meeting.id;
    job->serial = seat->serial;
    enlist(&seat->card->journal.seats[seat->index], job);
    if (visit(seat->ledger, meeting.id, false) >= meeting.party_count)
        visit(seat->ledger, meeting.id, true);
}
