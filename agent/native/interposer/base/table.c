/* Linear probing, at most half full. Removal moves later entries back, so there are no tombstones and a
 * program that allocates and frees for months stays as fast as it began. */
#include "base/table.h"

#include <stdlib.h>

static size_t capacity(const struct table *table) {
    return table->entries ? (size_t)1 << table->bits : 0;
}

/* The place that holds the key, or else the empty one where it belongs. */
static struct entry *place_of(const struct table *table, uint64_t key) {
    size_t place = hash_bits(key, table->bits);
    while (table->entries[place].key && table->entries[place].key != key)
        place = (place + 1) & (capacity(table) - 1);
    return &table->entries[place];
}

static bool grow(struct table *table) {
    struct table larger = {.count = table->count, .bits = table->entries ? table->bits + 1 : 6};
    larger.entries = calloc((size_t)1 << larger.bits, sizeof *larger.entries);
    if (!larger.entries)
        return false;
    for (size_t place = 0; place < capacity(table); place++)
        if (table->entries[place].key)
            *place_of(&larger, table->entries[place].key) = table->entries[place];
    free(table->entries);
    *table = larger;
    return true;
}

static void vacate(struct table *table, size_t hole) {
    size_t mask = capacity(table) - 1;
    for (size_t place = (hole + 1) & mask; table->entries[place].key; place = (place + 1) & mask) {
        size_t home = hash_bits(table->entries[place].key, table->bits);
        if (((place - home) & mask) >= ((place - hole) & mask)) {
            table->entries[hole] = table->entries[place];
            hole = place;
        }
    }
    table->entries[hole].key = 0;
    table->count--;
}

struct entry *table_find(const struct table *table, uint64_t key) {
    struct entry *entry = table->entries ? place_of(table, key) : NULL;
    return entry && entry->key ? entry : NULL;
}

bool table_put(struct table *table, struct entry entry) {
    if (!entry.key || (table->count * 2 >= capacity(table) && !grow(table)))
        return false;
    *place_of(table, entry.key) = entry;
    table->count++;
    return true;
}

bool table_take(struct table *table, uint64_t key, struct entry *taken) {
    struct entry *entry = table_find(table, key);
    if (!entry)
        return false;
    *taken = *entry;
    vacate(table, (size_t)(entry - table->entries));
    return true;
}

void table_clear(struct table *table) {
    free(table->entries);
    *table = (struct table){0};
}

void table_sweep(struct table *table, bool (*remove)(const struct entry *, void *), void *argument) {
    for (size_t place = 0; place < capacity(table); place++)
        while (table->entries[place].key && remove(&table->entries[place], argument))
            vacate(table, place);
}
