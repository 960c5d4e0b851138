#include "timeline.h"

#include <string.h>

void timeline_copy(struct timeline *to, const struct timeline *from) {
    memcpy(to, from, offsetof(struct timeline, lanes));
    if (to->lane_count > MAX_LANES)
        to->lane_count = 0;
    if (to->next_lane == 0 || to->next_lane > to->lane_count)
        to->slice_left_ns = 0;
    memcpy(to->lanes, from->lanes, to->lane_count * sizeof(struct lane));
}

struct lane *timeline_lane(struct timeline *timeline, uint64_t serial) {
    for (uint32_t i = 0; i < timeline->lane_count; i++)
        if (timeline->lanes[i].serial == serial)
            return &timeline->lanes[i];
    return NULL;
}

/* The functions that return a bool give false if the journal has moved on, as it can under a process that was
 * stopped. Settling then ends: nobody will use its result, and it must stamp no more jobs. */

static bool read_oldest(struct journal *journal, const struct lane *lane, unsigned channel,
                        struct job_terms *terms) {
    uint64_t ticket = lane_oldest(lane, channel);
    return job_read(journal_job(journal, lane, ticket), lane->serial, ticket, terms);
}

static void finish_oldest(struct journal *journal, struct lane *lane, unsigned channel, uint64_t now_ns) {
    uint64_t ticket = lane_oldest(lane, channel);
    job_stamp(journal_job(journal, lane, ticket), lane->serial, ticket, now_ns);
    lane->channels[channel].jobs_done++;
    lane->runnable &= ~(1u << channel);
}

/* Passes the barriers that wait no longer, and finds the channels that can run. */
static bool dispatch(struct journal *journal, struct lane *lane, uint64_t now_ns) {
    bool was_runnable = lane->runnable;
    for (bool again = true; again;) {
        again = false;
        for (unsigned channel = 0; channel < CHANNELS; channel++) {
            struct job_terms job;
            if (lane->runnable & 1u << channel ||
                lane->channels[channel].jobs_done >= lane->channels[channel].jobs_submitted)
                continue;
            if (!read_oldest(journal, lane, channel, &job))
                return false;
            if (job.kind == JOB_RUN) {
                lane->runnable |= 1u << channel;
            } else if (job.kind == JOB_BARRIER && lane_has_done(lane, job.after)) {
                finish_oldest(journal, lane, channel, now_ns);
                again = true;
            }
        }
    }
    if (!was_runnable)
        lane->waiting_since_ns = now_ns;
    return true;
}

static uint64_t context_of(const struct lane *lane) {
    return lane->mps.server ? UINT64_C(1) << 63 | lane->mps.server : lane->serial;
}

/* A server has one place in the ring: that of its first client. */
static bool wants_turn(const struct timeline *timeline, const struct lane *lane) {
    if (!lane->mps.server)
        return lane->runnable;
    bool has_work = false;
    for (const struct lane *each = timeline->lanes; each < timeline->lanes + timeline->lane_count; each++) {
        if (each->mps.server != lane->mps.server)
            continue;
        if (each < lane)
            return false;
        has_work |= each->runnable != 0;
    }
    return has_work;
}

static void end_wait(struct lane *lane, uint64_t start_ns) {
    if (start_ns > lane->waiting_since_ns)
        lane->longest_wait_ns = max_u64(lane->longest_wait_ns, start_ns - lane->waiting_since_ns);
}

/* Gives a slice to the next lane in the ring that has work. False if none has. */
static bool begin_turn(struct timeline *timeline) {
    for (uint32_t i = 0; i < timeline->lane_count; i++) {
        uint32_t index = (timeline->next_lane + i) % timeline->lane_count;
        struct lane *lane = &timeline->lanes[index];
        if (!wants_turn(timeline, lane))
            continue;
        bool switches = timeline->resident != 0 && timeline->resident != context_of(lane);
        timeline->switch_left_ns = switches ? SWITCH_NS : 0;
        timeline->slice_left_ns = SLICE_NS;
        timeline->resident = context_of(lane);
        timeline->next_lane = index + 1;
        if (lane->runnable)
            end_wait(lane, timeline->now_ns + timeline->switch_left_ns);
        return true;
    }
    return false;
}

/* The lane has the card for a while. To NVML that is utilisation, whether or not the time is of any use.
 * A server's is noted on its first client. */
static void occupy(struct timeline *timeline, struct lane *lane, uint64_t duration_ns) {
    timeline->now_ns += duration_ns;
    timeline->slice_left_ns -= duration_ns;
    timeline->period_busy_ns += duration_ns;
    lane->period_busy_ns += duration_ns;
    lane->waiting_since_ns = timeline->now_ns;
}

/* The jobs that run in one turn: a process's, or those of all a server's clients. A lane's are adjacent. */
struct company {
    uint32_t count;
    struct running {
        struct lane *lane;
        unsigned channel;
        uint64_t left_ns; /* 0 for one that is held */
        uint64_t kernels;
    } jobs[MAX_CLIENTS * CHANNELS];
    struct runner runners[MAX_CLIENTS * CHANNELS];
};

/* Adds the lane's jobs, and shortens `span_ns` to the first release of one that is held. */
static bool gather(struct company *company, struct journal *journal, struct lane *lane, uint64_t now_ns,
                   uint64_t *span_ns) {
    uint32_t first = company->count;
    double width = 0;
    for (unsigned channel = 0; channel < CHANNELS && company->count < MAX_CLIENTS * CHANNELS; channel++) {
        struct job_terms job;
        if (!(lane->runnable & 1u << channel))
            continue;
        uint64_t release_ns =
            job_held_until_ns(journal_job(journal, lane, lane_oldest(lane, channel)), now_ns + *span_ns);
        if (!read_oldest(journal, lane, channel, &job))
            return false;
        if (release_ns > now_ns)
            *span_ns = release_ns - now_ns;
        uint64_t left_ns = release_ns > now_ns ? 0 : job.total_ns - lane->channels[channel].done_ns;
        company->jobs[company->count] = (struct running){lane, channel, left_ns, job.kernels};
        company->runners[company->count++] = (struct runner){.demand = job.demand};
        width += job.demand.multiprocessors;
    }
    for (struct runner *runner = company->runners + first; runner < company->runners + company->count;
         runner++)
        runner->ceiling = lane->multiprocessors * (runner->demand.multiprocessors / width);
    return true;
}

/* Runs the company for `span_ns`, which has just passed. */
static bool run(const struct company *company, struct timeline *timeline, struct journal *journal,
                uint64_t span_ns) {
    bool useful = false, has_work = false;
    for (uint32_t i = 0; i < company->count;) {
        struct lane *lane = company->jobs[i].lane;
        uint64_t advanced_ns = 0;
        bool held = true;
        for (; i < company->count && company->jobs[i].lane == lane; i++) {
            const struct running *job = &company->jobs[i];
            uint64_t done_ns =
                min_u64(job->left_ns, (uint64_t)((double)span_ns * company->runners[i].speed + 0.5));
            held &= job->left_ns == 0;
            advanced_ns += done_ns;
            lane->channels[job->channel].done_ns += done_ns;
            if (job->left_ns > 0 && done_ns == job->left_ns) {
                lane->kernels_done += job->kernels;
                finish_oldest(journal, lane, job->channel, timeline->now_ns);
            }
        }
        lane->queued_ns -= advanced_ns;
        lane->busy_ns += held ? 0 : lane->mps.server ? min_u64(advanced_ns, span_ns) : span_ns;
        lane->stalled_ns += held ? span_ns : 0;
        lane->waiting_since_ns = timeline->now_ns;
        if (!dispatch(journal, lane, timeline->now_ns))
            return false;
        useful |= !held;
        has_work |= lane->runnable != 0;
    }
    timeline->busy_ns += useful ? span_ns : 0;
    if (!has_work)
        timeline->slice_left_ns = 0;
    return true;
}

/* Plays the current turn until it ends, `until_ns` comes, or a job ends or is released and speeds change. */
static bool play_turn(struct timeline *timeline, struct journal *journal, uint64_t until_ns) {
    struct lane *holder = &timeline->lanes[timeline->next_lane - 1];
    uint64_t switch_ns = min_u64(timeline->switch_left_ns, until_ns - timeline->now_ns);
    timeline->switch_left_ns -= switch_ns;
    timeline->now_ns += switch_ns;
    uint64_t span_ns = min_u64(timeline->slice_left_ns, until_ns - timeline->now_ns);
    if (span_ns == 0)
        return true;

    struct company company;
    company.count = 0;
    struct lane *end = holder->mps.server ? timeline->lanes + timeline->lane_count : holder + 1;
    for (struct lane *lane = holder; lane < end; lane++)
        if (lane->mps.server == holder->mps.server &&
            !gather(&company, journal, lane, timeline->now_ns, &span_ns))
            return false;
    if (company.count == 0) { /* the last client that had work has died */
        timeline->slice_left_ns = 0;
        return true;
    }
    contention_set_speeds(company.runners, company.count);
    for (uint32_t i = 0; i < company.count; i++) {
        end_wait(company.jobs[i].lane, timeline->now_ns);
        double needed_ns = (double)company.jobs[i].left_ns / company.runners[i].speed;
        if (company.jobs[i].left_ns > 0 && needed_ns < (double)span_ns)
            span_ns = max_u64(1, (uint64_t)(needed_ns + 0.5));
    }
    occupy(timeline, holder, span_ns);
    return run(&company, timeline, journal, span_ns);
}

static void close_period(struct timeline *timeline) {
    timeline->sample_busy_ns = timeline->period_busy_ns;
    timeline->period_busy_ns = 0;
    for (uint32_t i = 0; i < timeline->lane_count; i++) {
        struct lane *lane = &timeline->lanes[i];
        if (lane->period_busy_ns == 0)
            continue;
        lane->sample_busy_ns = lane->period_busy_ns;
        lane->sample_end_ns = timeline->now_ns;
        lane->period_busy_ns = 0;
    }
}

static bool advance(struct timeline *timeline, struct journal *journal, uint64_t to_ns) {
    while (timeline->now_ns < to_ns) {
        uint64_t period_end_ns = (timeline->now_ns / SAMPLE_PERIOD_NS + 1) * SAMPLE_PERIOD_NS;
        uint64_t until_ns = min_u64(to_ns, period_end_ns);
        if (timeline->slice_left_ns > 0 || begin_turn(timeline)) {
            if (!play_turn(timeline, journal, until_ns))
                return false;
        } else if (timeline->period_busy_ns == 0 && timeline->sample_busy_ns == 0) {
            break; /* Idle periods are all alike, however many are left. */
        } else {
            timeline->now_ns = until_ns;
        }
        if (timeline->now_ns == period_end_ns)
            close_period(timeline);
    }
    /* This steps back after a reboot, which restarts the clock. A turn is kept as durations, so it holds. */
    timeline->now_ns = to_ns;
    return true;
}

static void remove_lane(struct timeline *timeline, struct journal *journal, struct lane *lane) {
    uint64_t ordinal = ++timeline->departures;
    struct departure *record = &journal->departed[ordinal % REMEMBERED_DEPARTURES];
    if (record->ordinal < ordinal) {
        record->lane = *lane;
        record->ordinal = ordinal;
    }

    uint32_t index = (uint32_t)(lane - timeline->lanes);
    if (timeline->next_lane == index + 1)
        timeline->slice_left_ns = 0;
    if (timeline->next_lane > index)
        timeline->next_lane--;
    timeline->used_bytes -= lane->memory_bytes;
    memmove(lane, lane + 1, (--timeline->lane_count - index) * sizeof *lane);
}

static void apply(struct timeline *timeline, struct journal *journal, const struct change *change) {
    if (change->kind == CHANGE_JOIN && timeline->lane_count < MAX_LANES)
        timeline->lanes[timeline->lane_count++] = (struct lane){.serial = change->serial,
                                                                .seat = change->seat,
                                                                .pid = change->pid,
                                                                .pid_namespace = change->pid_namespace,
                                                                .multiprocessors = change->multiprocessors,
                                                                .cgroup = change->cgroup,
                                                                .mps = change->mps};
    struct lane *lane = timeline_lane(timeline, change->serial);
    if (!lane)
        return;
    switch (change->kind) {
    case CHANGE_LEAVE:
        remove_lane(timeline, journal, lane);
        break;
    case CHANGE_CONTEXT:
    case CHANGE_MEMORY:
        lane->contexts += (uint32_t)change->contexts;
        lane->memory_bytes += (uint64_t)change->amount;
        lane->peak_memory_bytes = max_u64(lane->peak_memory_bytes, lane->memory_bytes);
        timeline->used_bytes += (uint64_t)change->amount;
        break;
    case CHANGE_SUBMIT:
        lane->calls = change->calls;
        lane->queued_ns += (uint64_t)change->amount;
        lane->channels[change->channel % CHANNELS].jobs_submitted++;
        dispatch(journal, lane, timeline->now_ns);
        break;
    case CHANGE_RESUME:
        finish_oldest(journal, lane, change->channel % CHANNELS, timeline->now_ns);
        dispatch(journal, lane, timeline->now_ns);
        break;
    }
}

void timeline_settle(struct timeline *timeline, struct journal *journal) {
    if (advance(timeline, journal, timeline->pending.at_ns) && timeline->pending.kind != CHANGE_NONE)
        apply(timeline, journal, &timeline->pending);
    timeline->pending.kind = CHANGE_NONE;
}

uint64_t timeline_least_wait_ns(const struct timeline *timeline, const struct lane *lane) {
    if (timeline->slice_left_ns == 0)
        return 0;
    const struct lane *running = &timeline->lanes[timeline->next_lane - 1];
    if (context_of(running) == context_of(lane))
        return timeline->switch_left_ns;
    /* Work on several channels may run side by side. */
    bool serial = __builtin_popcount(running->runnable) == 1;
    uint64_t turn_ns = min_u64(timeline->slice_left_ns, running->queued_ns / (serial ? 1 : CHANNELS));
    return timeline->switch_left_ns + turn_ns + SWITCH_NS;
}
