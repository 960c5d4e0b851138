#include "contention.h"

static double at_least_one(double value) {
    return value > 1 ? value : 1;
}

static double asked(const struct runner *runner) {
    double width = runner->demand.multiprocessors;
    return width < runner->ceiling ? width : runner->ceiling;
}

void contention_set_speeds(struct runner runners[], uint32_t count) {
    double all_asked = 0, traffic = 0;
    for (const struct runner *runner = runners; runner < runners + count; runner++)
        all_asked += asked(runner);
    double crowding = at_least_one(all_asked / MULTIPROCESSORS);
    for (struct runner *runner = runners; runner < runners + count; runner++) {
        runner->speed = asked(runner) / crowding / runner->demand.multiprocessors;
        traffic += runner->speed * runner->demand.bandwidth;
    }
    for (struct runner *runner = runners; runner < runners + count; runner++) {
        if (runner->demand.bandwidth > 0)
            runner->speed /= at_least_one(traffic);
        runner->speed /= 1 + INTERFERENCE * (all_asked - asked(runner)) / crowding / MULTIPROCESSORS;
    }
}
