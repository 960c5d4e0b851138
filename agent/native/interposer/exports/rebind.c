#include "exports/rebind.h"

#include "base/driver.h"
#include "base/nvml_library.h"
#include "exports/entry_points.h"
#include "exports/imports.h"
#include "exports/wrappers.h"

#include <stdlib.h>
#include <string.h>

#define RECENT_BITS 10

/* The loader does not say which libraries use RTLD_DEEPBIND. Once any does, we rebind them all, in a way that
 * changes nothing for the others. */
static atomic_bool binds_deeply, has_namespaces;

/* Identifies the objects that have been rebound with all their dependencies. If a mark is overwritten, its
 * object is merely rebound again. */
static _Atomic uint64_t recent[1 << RECENT_BITS];

struct walk {
    void *root; /* the handle whose scope its dependencies were bound in */
    Lmid_t namespace;
    uint64_t unloads; /* part of each mark, since a handle may be another object's after an unload */
    struct link_map **objects;
    size_t count;
};

static uint64_t mark_of(const struct walk *walk, const struct link_map *object) {
    return hash_bits(walk->unloads, 64) ^ (uintptr_t)object;
}

static _Atomic uint64_t *place_of(uint64_t mark) {
    return &recent[hash_bits(mark, RECENT_BITS)];
}

static bool is_in_glibc(const void *address) {
    const struct link_map *object = loader_object_at(address);
    return object && (loader_is_named(object, "libc.so.6") || loader_is_named(object, "libdl.so.2"));
}

/* What the global scope gives is our export, or that of another interposer which passes the call on to us. */
static void *replacement(const struct walk *walk, const struct import *import, const struct hook *hook) {
    bool bound = import_is_bound(import);
    void *target = bound ? *import->slot : loader_symbol(walk->root, import->symbol);
    if (!hook && wrapper_is_due(import->symbol)) {
        void *wrapped = wrapper_if_drivers(target, import->symbol);
        return wrapped == target ? NULL : wrapped;
    }
    if (!hook)
        return is_in_glibc(target) ? loader_symbol(RTLD_DEFAULT, import->symbol) : NULL;
    int route = library_route_at(hook->library, target);
    if (route && !bound && route == library_linked_route(hook->library))
        return loader_symbol(RTLD_DEFAULT, import->symbol);
    return route ? hook_entry(hook, route) : NULL;
}

/* Another namespace keeps its own dlopen, since all that is loaded there is known by its namespace. */
static void rebind_import(const struct import *import, void *argument) {
    const struct walk *walk = argument;
    const struct hook *hook = hook_for(import->symbol);
    bool opens = strcmp(import->symbol, "dlopen") == 0 || strcmp(import->symbol, "dlmopen") == 0;
    bool is_ours = hook || wrapper_is_due(import->symbol) || strcmp(import->symbol, "dlsym") == 0 ||
                   (opens && walk->namespace == LM_ID_BASE);
    void *address = is_ours ? replacement(walk, import, hook) : NULL;
    if (address)
        import_redirect(import, address);
}

/* In another namespace, an old glibc stands in for the loader with an object that has no dynamic section. */
static void add(struct walk *walk, struct link_map *object) {
    uint64_t mark = mark_of(walk, object);
    if (!object->l_ld || *place_of(mark) == mark)
        return;
    for (size_t i = 0; i < walk->count; i++)
        if (walk->objects[i] == object)
            return;
    struct link_map **objects = realloc(walk->objects, (walk->count + 1) * sizeof *objects);
    if (objects) {
        objects[walk->count++] = object;
        walk->objects = objects;
    }
}

/* The program's handle on the root keeps them all loaded. */
static void add_dependencies(struct walk *walk, const struct link_map *object) {
    const char *strings = loader_address(object, DT_STRTAB);
    for (const ElfW(Dyn) *entry = object->l_ld; entry->d_tag != DT_NULL; entry++) {
        void *needed = entry->d_tag == DT_NEEDED
                           ? loader_open_named(walk->namespace, strings + entry->d_un.d_val)
                           : NULL;
        if (needed) {
            add(walk, needed);
            dlclose(needed);
        }
    }
}

/* Calls that the driver makes have been through the hooks already. */
static bool is_driver(const struct link_map *object) {
    return library_is_named_at(&cuda_library, object->l_ld) ||
           library_is_named_at(&nvml_library, object->l_ld);
}

void rebind_expect_deep_binding(void) {
    binds_deeply = true;
}

void rebind_if_isolated(void *handle) {
    struct walk walk = {.root = handle, .namespace = loader_namespace_of(handle)};
    if (walk.namespace != LM_ID_BASE)
        has_namespaces = true;
    else if (!binds_deeply)
        return;
    walk.unloads = loader_unloads();
    add(&walk, handle);
    for (size_t i = 0; i < walk.count; i++) {
        if (is_driver(walk.objects[i]))
            continue;
        imports_for_each(walk.objects[i], rebind_import, &walk);
        add_dependencies(&walk, walk.objects[i]);
    }
    for (size_t i = 0; i < walk.count; i++) {
        uint64_t mark = mark_of(&walk, walk.objects[i]);
        *place_of(mark) = mark;
    }
    free(walk.objects);
}

Lmid_t rebind_namespace_of(const void *caller) {
    return has_namespaces ? loader_namespace_of(loader_object_at(caller)) : LM_ID_BASE;
}
