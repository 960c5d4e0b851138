/* The copies of libcuda and of NVML that a process has loaded. A program may probe one copy, close it and
 * open another, or keep several open, and each has its own functions, handles and device ordinals.
 *
 * A route says which copy a call is for. Each hook has one entry point for each route. */
#pragma once

#include "base/base.h"

#define MAX_COPIES 8 /* of each library, loaded at once */
/* The exported symbols. They stand for the copy that the loader would have bound the caller to. */
#define LINKED_ROUTE 0
/* Routes 1 to MAX_COPIES each lead to one copy. Any further copy gets this one, where every hook fails. */
#define REFUSED_ROUTE (MAX_COPIES + 1)
#define ROUTES (MAX_COPIES + 2)

struct library {
    /* The table of functions that each route selects. The assembly in entry_points.c needs this field to be
     * first. The linked route selects an empty table until its copy is pinned. */
    void *_Atomic routes[ROUTES];

    const char *soname;
    const char *common_symbol;  /* a function that every copy defines */
    const char *private_symbol; /* a function that tells a renamed copy from a wrapper of the library */
    const char *const *symbols;
    size_t symbol_count;
    void *tables; /* for each route, the address of each symbol */

    struct copy {
        uint64_t identity; /* 0 while the route is unused */
        const void *address;
        uint64_t look_ups;
        atomic_bool pinned;
    } copies[ROUTES];
};

/* These return the route to a copy, or LINKED_ROUTE if there is no such copy. All the functions here call the
 * dynamic loader, so the caller must hold no lock of ours. */
int library_route_at(struct library *library, const void *address);
int library_linked_route(struct library *library);

/* Returns NULL if the copy lacks the symbol. */
void *library_function(const struct library *library, int route, const char *symbol);
/* Keeps the copy loaded for the life of the process. Returns true only from the call that pinned it. */
bool library_pin(struct library *library, int route);
/* Whether the address is in a copy that goes by the library's own name. */
bool library_is_named_at(const struct library *library, const void *address);
