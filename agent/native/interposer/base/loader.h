/* What the interposer asks of the dynamic loader. */
#pragma once

#include "base/base.h"

#include <dlfcn.h>
#include <link.h>

/* The version of dlsym that every glibc has. */
#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

typedef void *(*dlsym_function)(void *, const char *);
typedef void *(*dlopen_function)(const char *, int);
typedef void *(*dlmopen_function)(Lmid_t, const char *, int);

/* These return the function that follows our export, which may be another interposer's. */
dlsym_function real_dlsym(void);
dlopen_function real_dlopen(void);
dlmopen_function real_dlmopen(void);

/* Looks up a symbol with glibc's own dlsym, past any interposer. RTLD_NEXT starts from this library. */
void *loader_symbol(void *handle, const char *symbol);

/* The dlsym of a namespace's own C library. Only its failures are reported by that namespace's dlerror. */
dlsym_function loader_dlsym_in(Lmid_t namespace);

/* The loaded object that holds the address, in any namespace, or NULL. */
struct link_map *loader_object_at(const void *address);
Lmid_t loader_namespace_of(struct link_map *object);
/* These give a handle on an object that is loaded already, or NULL. The caller closes it. */
void *loader_open(struct link_map *object);
void *loader_open_named(Lmid_t namespace, const char *name);
/* Whether `name` is the object's soname or the name of its file. */
bool loader_is_named(const struct link_map *object, const char *name);
/* An address in the first object of our namespace that has the name, or NULL. */
const void *loader_find(const char *name);
/* A number that changes whenever an object is unloaded. */
uint64_t loader_unloads(void);

/* An entry of the object's dynamic section, as a number or as an address; 0 if there is none. */
uintptr_t loader_value(const struct link_map *object, int64_t tag);
const void *loader_address(const struct link_map *object, int64_t tag);
