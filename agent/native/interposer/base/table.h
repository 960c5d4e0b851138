/* A hash table from addresses and handles to what they cost. It has no lock of its own. */
#pragma once

#include "base/base.h"

struct entry {
    uint64_t key; /* 0 marks an empty place */
    uint64_t bytes;
    uint64_t owner; /* each user of the table says what this is */
    int gpu;
};

struct table {
    struct entry *entries;
    size_t count;
    int bits; /* it has 1 << bits places */
};

/* The result is valid until the table next changes. */
struct entry *table_find(const struct table *table, uint64_t key);
/* Fails only when the host is out of memory. The key must not be there already. */
bool table_put(struct table *table, struct entry entry);
bool table_take(struct table *table, uint64_t key, struct entry *taken);
void table_clear(struct table *table);
/* Shows every entry to `remove`, perhaps twice, and removes those for which it returns true. */
void table_sweep(struct table *table, bool (*remove)(const struct entry *, void *), void *argument);
