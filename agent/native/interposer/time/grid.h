/* How much of a GPU a launch can fill.
 *
 * Registers and shared memory are ignored, so a kernel may be wider than it seems. The width only suggests
 * who could run side by side: what they cost each other is measured. */
#pragma once

#include "base/driver.h"

struct grid {
    uint64_t blocks; /* 0: not known, as for a graph or a copy */
    uint64_t block_threads;
};

static inline struct grid grid_of(uint64_t gx, uint64_t gy, uint64_t gz, uint64_t bx, uint64_t by,
                                  uint64_t bz) {
    return (struct grid){gx * gy * gz, bx * by * bz};
}

static inline struct grid no_grid(void) {
    return (struct grid){0};
}

struct capacity {
    int multiprocessors;
    int threads, blocks; /* the most that one SM can hold */
};

/* Reads the capacity of the current context's GPU. What the driver does not tell stays 0. */
struct capacity capacity_read(void);

/* Returns the fraction of the SMs that the grid fills, up to 1, or 0 if either argument is not known. */
double grid_width(struct grid grid, struct capacity capacity);
