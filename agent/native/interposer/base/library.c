/* dlclose is not hooked, so a copy is known by where and under what name it is loaded, and a route is used
 * again once its copy is no longer found there. */
#include "base/library.h"

#include "base/loader.h"

#include <pthread.h>
#include <string.h>

/* This is never held during a call to the loader, because a thread that holds the loader's lock may be
 * waiting for it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void unlock_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static void lock_routes(void) {
    static atomic_bool watching_forks;
    if (!atomic_exchange(&watching_forks, true))
        pthread_atfork(NULL, NULL, unlock_after_fork);
    pthread_mutex_lock(&lock);
}

static uint64_t identity_of(const struct link_map *object) {
    uint64_t hash = hash_bits(object->l_addr, 64) ^ (uintptr_t)object->l_ld;
    for (const char *letter = object->l_name; *letter; letter++)
        hash = hash_bits(hash ^ (unsigned char)*letter, 64);
    return hash ?: 1;
}

static void **table_of(const struct library *library, int route) {
    return (void **)library->tables + (size_t)route * library->symbol_count;
}

/* The caller holds the lock. */
static int known_route(struct library *library, uint64_t identity) {
    for (int route = 1; route <= MAX_COPIES; route++) {
        if (library->copies[route].identity == identity) {
            library->copies[route].look_ups++;
            return route;
        }
    }
    return LINKED_ROUTE;
}

static bool is_loaded(const struct copy *copy) {
    const struct link_map *object = loader_object_at(copy->address);
    return object && identity_of(object) == copy->identity;
}

/* Another thread may have added the copy meanwhile, or have loaded one again that we saw to be gone. */
static int add(struct library *library, const struct link_map *object, void *const *functions) {
    uint64_t identity = identity_of(object);
    int added = LINKED_ROUTE;
    for (int route = 1; route <= MAX_COPIES && !added; route++) {
        struct copy *copy = &library->copies[route];
        lock_routes();
        struct copy seen = {copy->identity, copy->address, copy->look_ups, false};
        pthread_mutex_unlock(&lock);
        if (seen.identity != identity && is_loaded(&seen))
            continue;
        lock_routes();
        if (!(added = known_route(library, identity)) && copy->look_ups == seen.look_ups) {
            memcpy(table_of(library, route), functions, library->symbol_count * sizeof *functions);
            library->routes[route] = table_of(library, route);
            copy->address = object->l_ld;
            copy->identity = identity;
            copy->look_ups++;
            added = route;
        }
        pthread_mutex_unlock(&lock);
    }
    if (!added)
        library->routes[REFUSED_ROUTE] = table_of(library, REFUSED_ROUTE);
    return added ?: REFUSED_ROUTE;
}

static bool defines(struct link_map *object, void *handle, const char *symbol) {
    return loader_object_at(loader_symbol(handle, symbol)) == object;
}

int library_route_at(struct library *library, const void *address) {
    struct link_map *object = loader_object_at(address);
    if (!object)
        return LINKED_ROUTE;
    lock_routes();
    int route = known_route(library, identity_of(object));
    pthread_mutex_unlock(&lock);
    void *handle = route ? NULL : loader_open(object);
    if (!handle)
        return route;
    if (defines(object, handle, library->common_symbol) &&
        (loader_is_named(object, library->soname) || defines(object, handle, library->private_symbol))) {
        void *functions[library->symbol_count];
        for (size_t i = 0; i < library->symbol_count; i++)
            functions[i] = real_dlsym()(handle, library->symbols[i]);
        route = add(library, object, functions);
    }
    dlclose(handle);
    dlerror(); /* the program must not see our failed lookup */
    return route;
}

bool library_is_named_at(const struct library *library, const void *address) {
    struct link_map *object = loader_object_at(address);
    void *handle = object && loader_is_named(object, library->soname) ? loader_open(object) : NULL;
    if (!handle)
        return false;
    bool is_copy = defines(object, handle, library->common_symbol);
    dlclose(handle);
    return is_copy;
}

/* The loader looks in the global scope first, and then in the caller's dependencies, where a name stands for
 * the first object that was loaded under it. What is global but has another name may be an interposer. */
int library_linked_route(struct library *library) {
    const void *global = loader_symbol(RTLD_NEXT, library->common_symbol);
    const struct link_map *object = loader_object_at(global);
    const void *named =
        object && loader_is_named(object, library->soname) ? global : loader_find(library->soname);
    int route = library_route_at(library, named) ?: library_route_at(library, global);
    if (library->copies[route].pinned)
        library->routes[LINKED_ROUTE] = table_of(library, route);
    return route;
}

void *library_function(const struct library *library, int route, const char *symbol) {
    for (size_t i = 0; i < library->symbol_count; i++)
        if (strcmp(library->symbols[i], symbol) == 0)
            return table_of(library, route)[i];
    return NULL;
}

bool library_pin(struct library *library, int route) {
    struct copy *copy = &library->copies[route];
    if (copy->pinned)
        return false;
    struct link_map *object = loader_object_at(copy->address);
    return object && loader_open(object) && !atomic_exchange(&copy->pinned, true); /* never closed */
}
