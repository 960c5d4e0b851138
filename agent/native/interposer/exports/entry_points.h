/* The hooks' entry points, which are all that a program is ever given. */
#pragma once

#include "base/library.h"

#define ENTRY_BYTES 32

struct hook {
    struct library *library;
    const char *symbol; /* as dlsym knows it */
    const char *name;   /* as cuGetProcAddress knows it, with the version and flags that select it */
    int version;
    uint64_t flags;
    char *entries;
};

/* The last element has no library. */
extern const struct hook hooks[];

/* Returns NULL if the symbol is not hooked. */
const struct hook *hook_for(const char *symbol);

static inline void *hook_entry(const struct hook *hook, int route) {
    return hook->entries + route * ENTRY_BYTES;
}
