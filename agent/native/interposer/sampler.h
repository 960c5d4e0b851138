/* Measures how much of its turn the process fills, by looking at random moments whether it has work on
 * the GPU. Event timestamps would not do: on a short kernel they mostly measure the launch.
 * The caller holds the gate's lock. */
#pragma once

#include "flight.h"

void sampler_restart(int64_t now);
/* Takes a sample if one is due, and returns when the next is. Only for turns that are not shared. */
int64_t sampler_look(struct load load, int64_t now);
