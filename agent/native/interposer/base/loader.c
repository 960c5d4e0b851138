#include "base/loader.h"

#include <string.h>
#include <sys/auxv.h>

dlsym_function real_dlsym(void) {
    static _Atomic(dlsym_function) known;
    dlsym_function function = LOAD_RELAXED(known);
    if (!function) {
        function = (dlsym_function)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
        STORE_RELAXED(known, function);
    }
    return function;
}

static void *next(void *_Atomic *known, const char *symbol) {
    void *function = LOAD_RELAXED(*known);
    if (!function) {
        function = real_dlsym()(RTLD_NEXT, symbol);
        STORE_RELAXED(*known, function);
    }
    return function;
}

dlopen_function real_dlopen(void) {
    static void *_Atomic known;
    return (dlopen_function)next(&known, "dlopen");
}

dlmopen_function real_dlmopen(void) {
    static void *_Atomic known;
    return (dlmopen_function)next(&known, "dlmopen");
}

/* dlsym moved from libdl to libc in glibc 2.34. */
dlsym_function loader_dlsym_in(Lmid_t namespace) {
    void *library = loader_open_named(namespace, "libdl.so.2") ?: loader_open_named(namespace, "libc.so.6");
    if (!library)
        return NULL;
    dlsym_function function = (dlsym_function)dlvsym(library, "dlsym", FIRST_GLIBC);
    dlclose(library);
    return function;
}

void *loader_symbol(void *handle, const char *symbol) {
    static _Atomic(dlsym_function) known;
    dlsym_function function = LOAD_RELAXED(known);
    if (!function) {
        function = loader_dlsym_in(LM_ID_BASE);
        STORE_RELAXED(known, function);
    }
    void *address = function(handle, symbol);
    dlerror(); /* the program must not see our failed lookup */
    return address;
}

struct link_map *loader_object_at(const void *address) {
    Dl_info unused;
    void *object;
    return address && dladdr1(address, &unused, &object, RTLD_DL_LINKMAP) ? object : NULL;
}

Lmid_t loader_namespace_of(struct link_map *object) {
    Lmid_t namespace;
    return object && dlinfo(object, RTLD_DI_LMID, &namespace) == 0 ? namespace : LM_ID_BASE;
}

void *loader_open_named(Lmid_t namespace, const char *name) {
    void *handle = real_dlmopen()(namespace, name, RTLD_LAZY | RTLD_NOLOAD);
    dlerror();
    return handle;
}

/* In glibc a handle is the object's link map, but dlsym takes only one that has been opened. */
void *loader_open(struct link_map *object) {
    return loader_open_named(loader_namespace_of(object), object->l_name);
}

uintptr_t loader_value(const struct link_map *object, int64_t tag) {
    for (const ElfW(Dyn) *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

/* The loader relocates these entries only where the section is writable. */
const void *loader_address(const struct link_map *object, int64_t tag) {
    uintptr_t value = loader_value(object, tag);
    return (const void *)(value && value < object->l_addr ? value + object->l_addr : value);
}

bool loader_is_named(const struct link_map *object, const char *name) {
    const char *slash = strrchr(object->l_name, '/'), *strings = loader_address(object, DT_STRTAB);
    return strcmp(slash ? slash + 1 : object->l_name, name) == 0 ||
           (strings && strcmp(strings + loader_value(object, DT_SONAME), name) == 0);
}

struct search {
    const char *name;
    const void *address;
};

static int note_if_named(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    struct search *search = argument;
    /* The vDSO is never relocated, and gVisor and old kernels link it at an address that we cannot read. */
    if ((uintptr_t)info->dlpi_phdr - getauxval(AT_SYSINFO_EHDR) < getauxval(AT_PAGESZ))
        return false;
    struct link_map object = {.l_addr = info->dlpi_addr, .l_name = (char *)info->dlpi_name};
    for (int i = 0; i < info->dlpi_phnum; i++)
        if (info->dlpi_phdr[i].p_type == PT_DYNAMIC)
            object.l_ld = (ElfW(Dyn) *)(info->dlpi_addr + info->dlpi_phdr[i].p_vaddr);
    if (object.l_name && loader_is_named(&object, search->name))
        search->address = object.l_ld;
    return search->address != NULL;
}

const void *loader_find(const char *name) {
    struct search search = {name, NULL};
    dl_iterate_phdr(note_if_named, &search);
    return search.address;
}

static int note_unloads(struct dl_phdr_info *info, size_t size, void *unloads) {
    (void)size;
    *(uint64_t *)unloads = info->dlpi_subs;
    return true;
}

uint64_t loader_unloads(void) {
    uint64_t unloads = 0;
    dl_iterate_phdr(note_unloads, &unloads);
    return unloads;
}
