#include "time/inflight.h"

#include "process/ledger.h"
#include "process/process.h"
#include "time/batch.h"
#include "time/stall.h"
#include "time/timing.h"

#define SHORTEST_PAUSE_NS (40 * US)
#define LONGEST_PAUSE_NS (2 * MS) /* bounds the loss when a long kernel suddenly runs short */
/* Work that is this late is asked whether it has started. */
#define ASK_STARTED_NS (5 * MS)
/* A poll that lasts this long is blocked behind a call that holds the context's lock. */
#define BLOCKED_NS (1 * MS)
#define NOTABLY_LONGER_NS (500 * US)

static struct site *sites, *latest;
/* Of all the sites together. */
static struct coverage coverage;
static struct overlap overlap;
static int64_t emptied_ns;
static int64_t progressed_ns; /* when work last finished, or began after none */

struct site *site_find(CUcontext context) {
    struct site *site = sites;
    while (site && !(site->context == context && site->copy == driver_current()))
        site = site->next;
    return site;
}

void site_add(struct site *site) {
    site->next = sites;
    sites = site;
}

void site_end(struct site *site) {
    struct site **link = &sites;
    while (*link != site)
        link = &(*link)->next;
    *link = site->next;
    site->ended = true;
    latest = latest == site ? NULL : latest;
}

static void free_markers(struct marker *marker) {
    for (struct marker *next; marker; marker = next) {
        next = marker->next;
        free(marker);
    }
}

void site_free(struct site *site) {
    for (struct track *track = site->tracks, *next; track; track = next) {
        next = track->next;
        free_markers(track->first);
        free(track);
    }
    free_markers(site->spares[false]);
    free_markers(site->spares[true]);
    free(site);
}

struct marker *site_take_spare(struct site *site, bool timed) {
    struct marker *marker = site->spares[timed];
    if (marker)
        site->spares[timed] = marker->next;
    return marker;
}

static void keep_spare(struct site *site, struct marker *marker) {
    marker->next = site->spares[marker->work.timed];
    site->spares[marker->work.timed] = marker;
}

static struct track *track_of(const struct site *site, CUstream stream) {
    struct track *track = site ? site->tracks : NULL;
    while (track && !(track->stream == stream &&
                      (stream != CU_STREAM_PER_THREAD || pthread_equal(track->thread, pthread_self()))))
        track = track->next;
    return track;
}

static bool has_tracks(void) {
    const struct site *site = sites;
    while (site && !site->tracks)
        site = site->next;
    return site;
}

bool flight_add(struct marker *marker, bool recorded) {
    struct site *site = site_find(marker->context);
    if (!site) {
        free(marker);
        return false;
    }
    if (!has_tracks())
        progressed_ns = marker->launched_ns;
    struct track *track = track_of(site, marker->stream);
    if (recorded && !track && (track = malloc(sizeof *track))) {
        *track = (struct track){.next = site->tracks, .stream = marker->stream, .thread = pthread_self()};
        site->tracks = track;
        stall_begin(track);
    }
    if (recorded && track)
        track_append(track, marker);
    else
        keep_spare(site, marker);
    latest = site;
    return site->resting;
}

bool site_may_rest(const struct site *site) {
    return !site->tracks && latest && latest != site;
}

/* Runs without the lock. Other threads only add tracks before these, and markers after `last_polled`. */
static void query(struct track *tracks, CUcontext context) {
    struct visit before = visit(context);
    for (struct track *track = tracks; track; track = track->next) {
        struct marker *marker = track->first;
        for (; marker && marker_has_finished(marker);
             marker = marker == track->last_polled ? NULL : marker->next) {
            marker->span_ns = marker_span_ns(marker);
            marker->finished = true;
        }
        track->seen_started = track->ask_started && marker == track->first && marker_has_started(marker);
    }
    end_visit(before);
}

/* Returns the part of it that was outside turns. */
static int64_t count_run(struct site *site, struct run run, const struct company *company, int64_t now,
                         int64_t unarbitrated_until_ns) {
    /* In a turn, a stream that waits has the GPU too. Outside one it keeps nobody from it. */
    if (run.ended_ns > unarbitrated_until_ns && run.seen_ns > run.took_ns + run.tiny_ns + NOTABLY_LONGER_NS)
        run.took_ns = run.seen_ns - run.tiny_ns;
    int64_t here_ns, anywhere_ns, began_ns = run.ended_ns - run.took_ns;
    /* In company, launches that waited together seem to end together. Only narrow ones then ran together. */
    if (company->present && !run.is_narrow) {
        here_ns = overlap_expect(&site->overlap, run.took_ns);
        anywhere_ns = overlap_expect(&overlap, run.took_ns);
    } else {
        here_ns = coverage_add(&site->coverage, began_ns, run.ended_ns);
        anywhere_ns = coverage_add(&coverage, began_ns, run.ended_ns);
    }
    if (!company->present) {
        if (has_siblings(company, now) && site->gpu >= 0) { /* their events time ours too, and ours theirs */
            int64_t theirs_ns = later(0, here_ns - ledger_cover(site->gpu, began_ns, run.ended_ns));
            here_ns -= theirs_ns;
            anywhere_ns = later(0, anywhere_ns - theirs_ns);
        }
        overlap_learn(&site->overlap, run.took_ns, here_ns);
        overlap_learn(&overlap, run.took_ns, anywhere_ns);
    }
    anywhere_ns += run.tiny_ns;
    int64_t in_turn_ns = earlier(anywhere_ns, later(0, run.ended_ns - unarbitrated_until_ns));
    if (site->gpu >= 0)
        RAISE(process_status->worked_ns[site->gpu], (uint64_t)(here_ns + run.tiny_ns));
    RAISE(process_status->total.unarbitrated_ns, (uint64_t)(anywhere_ns - in_turn_ns));
    RAISE(process_status->work_ns, in_turn_ns);
    return anywhere_ns - in_turn_ns;
}

int64_t site_poll(struct site *site, pthread_mutex_t *lock, struct company *company,
                  const int64_t *unarbitrated_until_ns) {
    struct track *polled = site->tracks;
    if (!polled || site->polling_ns || site->suspended)
        return 0;
    int64_t asked_ns = site->polling_ns = now_ns(), counted_ns = 0;
    for (struct track *track = polled; track; track = track->next) {
        track->last_polled = track->last;
        track->ask_started = !track->started && asked_ns - track->began_ns > ASK_STARTED_NS;
    }
    pthread_mutex_unlock(lock);
    query(polled, site->context);
    pthread_mutex_lock(lock);
    site->polling_ns = 0;

    int64_t now = now_ns();
    struct track **link = &site->tracks;
    while (*link != polled)
        link = &(*link)->next;
    for (struct track *track; (track = *link);) {
        track->started |= track->seen_started;
        for (struct marker *marker; (marker = track->first) && marker->finished; keep_spare(site, marker)) {
            struct run run = track_retire(track, site->capacity, company, now);
            counted_ns += count_run(site, run, company, now, *unarbitrated_until_ns);
            progressed_ns = now;
        }
        if (track->first) {
            track->polled_ns = later(track->polled_ns, asked_ns);
            link = &track->next;
            continue;
        }
        /* In company it may have waited for others until just now. */
        emptied_ns = later(emptied_ns, company->present ? now : track->began_ns);
        *link = track->next;
        free(track);
    }
    return counted_ns;
}

static bool is_blocked(const struct site *site, int64_t now) {
    return site->polling_ns && now - site->polling_ns > BLOCKED_NS;
}

bool flight_is_watched(void) {
    const struct site *site = sites;
    while (site && (site->polling_ns || site->suspended || site->resting))
        site = site->next;
    return site;
}

/* While a copy or a load holds the context's lock, only the estimates can say that the work ahead of it has
 * ended. They cannot for a tenant with several GPUs, whose kernels wait for each other. */
static bool has_surely_ended(const struct site *site, const struct track *track, int64_t now) {
    return is_blocked(site, now) && !track->unknown && !track->doubted && !track->started &&
           process_limits.gpu_count == 1 && now - track->began_ns > 2 * track->cost_ns + BLOCKED_NS &&
           track->polled_ns - track->began_ns < track->cost_ns;
}

static int64_t elapsed_ns(const struct track *track, int64_t now) {
    return later(0, now - track->began_ns);
}

static int64_t remaining_ns(const struct track *track, int64_t now) {
    return track->cost_ns - earlier(elapsed_ns(track, now), work_ns(&track->first->work));
}

static int64_t overrun_ns(const struct track *track, int64_t now) {
    return later(0, elapsed_ns(track, now) - work_ns(&track->first->work));
}

static void add_track(struct load *load, const struct track *track, int64_t now) {
    const struct work *running = &track->first->work;
    int64_t ran_ns = elapsed_ns(track, now), low_ns = running->unmarked_ns + running->low_ns;
    load->launches += track->launches;
    load->unknown |= track->unknown;
    load->spread_ns += track->cost_ns - track->low_ns;
    load->running_ns = later(load->running_ns, ran_ns);
    load->remaining_ns += remaining_ns(track, now);
    load->overrun_ns += overrun_ns(track, now);
    /* Sleep through half of what is sure to remain. Past that, look less often the longer it has run. */
    int64_t sure_ns = track->low_ns - earlier(ran_ns, low_ns), unsure_ns = ran_ns - low_ns;
    load->pause_ns = earlier(load->pause_ns, later(SHORTEST_PAUSE_NS, later(sure_ns / 2, unsure_ns / 16)));
}

static void add_tail(struct load *load, struct tail tail, int64_t now) {
    if (!tail.cost_ns)
        return;
    load->emptied_ns = later(tail.ends_ns, load->emptied_ns + tail.cost_ns);
    if (load->launches) {
        load->remaining_ns += tail.cost_ns;
    } else if (load->emptied_ns > now) {
        load->launches = 1;
        load->remaining_ns = load->emptied_ns - now;
        load->pause_ns = later(SHORTEST_PAUSE_NS, load->remaining_ns / 2);
    }
}

struct load flight_load(int64_t now) {
    struct load load = {.pause_ns = LONGEST_PAUSE_NS, .emptied_ns = emptied_ns};
    int64_t longest_ns = 0;
    for (const struct site *site = sites; site; site = site->next) {
        for (const struct track *track = site->tracks; track; track = track->next) {
            if (has_surely_ended(site, track, now)) {
                load.emptied_ns = later(load.emptied_ns, track->began_ns + track->cost_ns);
                continue;
            }
            add_track(&load, track, now);
            longest_ns = later(longest_ns, work_ns(&track->first->work));
        }
    }
    /* Twice its estimate, because between turns it shares the GPU with the holder. */
    load.stuck = load.launches && now - progressed_ns > STUCK_NS + 2 * longest_ns;
    add_tail(&load, batch_tail(), now);
    return load;
}

struct outlook flight_outlook(const struct site *own_site, CUstream stream, int64_t now) {
    struct outlook outlook = {.track = track_of(own_site, stream)};
    for (const struct site *site = sites; site; site = site->next) {
        for (const struct track *track = site->tracks; track; track = track->next) {
            int64_t stalled_ns =
                stall_ns(track, site->capacity, is_blocked(site, now) ? now : track->polled_ns);
            if (track == outlook.track) {
                outlook.remaining_ns = remaining_ns(track, now);
                outlook.overrun_ns = overrun_ns(track, now);
                outlook.stalled_ns = stalled_ns;
            } else {
                outlook.others_run |= !stalled_ns;
                outlook.siblings += !stalled_ns && site == own_site;
                outlook.awaited |= stall_opens_gate(track, stalled_ns);
            }
        }
    }
    return outlook;
}

void flight_forget(void) {
    sites = latest = NULL;
    coverage.count = 0;
}
