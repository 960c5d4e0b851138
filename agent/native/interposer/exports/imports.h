/* The places where a loaded object keeps the addresses of other objects' symbols. */
#pragma once

#include "base/loader.h"

struct import {
    struct link_map *object;
    const char *symbol;
    void **slot;
};

void imports_for_each(struct link_map *object, void (*callback)(const struct import *, void *),
                      void *argument);
/* False while the slot still leads to the loader, which binds it at its first call. */
bool import_is_bound(const struct import *import);
/* It does nothing if the slot cannot be made writable. */
void import_redirect(const struct import *import, void *address);
