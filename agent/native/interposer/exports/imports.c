#include "exports/imports.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#define HOLDS_ADDRESS(type) (type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT || type == R_X86_64_64)
#else
#define HOLDS_ADDRESS(type)                                                                                  \
    (type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT || type == R_AARCH64_ABS64)
#endif

/* This stops one thread from protecting a page again while another writes to it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void imports_for_each(struct link_map *object, void (*callback)(const struct import *, void *),
                      void *argument) {
    const struct {
        int64_t start, bytes;
    } tables[] = {{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}};
    const ElfW(Sym) *symbols = loader_address(object, DT_SYMTAB);
    const char *strings = loader_address(object, DT_STRTAB);
    for (size_t table = 0; table < COUNT(tables); table++) {
        const ElfW(Rela) *entry = loader_address(object, tables[table].start);
        for (size_t left = loader_value(object, tables[table].bytes) / sizeof *entry; left; left--, entry++) {
            uint32_t type = ELF64_R_TYPE(entry->r_info);
            const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(entry->r_info)];
            if (HOLDS_ADDRESS(type) && symbol->st_shndx == SHN_UNDEF && !entry->r_addend)
                callback(&(struct import){object, strings + symbol->st_name,
                                          (void **)(object->l_addr + entry->r_offset)},
                         argument);
        }
    }
}

bool import_is_bound(const struct import *import) {
    return loader_object_at(*import->slot) != import->object;
}

enum access { READ_ONLY, WRITABLE, PROTECTED_AFTER_LOADING };

static enum access access_to(const struct import *import, uintptr_t page_mask) {
    Dl_info info;
    if (!dladdr(import->slot, &info))
        return READ_ONLY;
    const ElfW(Ehdr) *header = info.dli_fbase;
    if (header->e_phoff + header->e_phnum * sizeof(ElfW(Phdr)) > ~page_mask + 1)
        return READ_ONLY; /* only the first page is sure to be mapped as it is in the file */
    const ElfW(Phdr) *segment = (const void *)((const char *)header + header->e_phoff);
    uintptr_t slot = (uintptr_t)import->slot;
    enum access access = READ_ONLY;
    for (int left = header->e_phnum; left; left--, segment++) {
        uintptr_t start = import->object->l_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_GNU_RELRO && slot >= (start & page_mask) && slot < (end & page_mask))
            return PROTECTED_AFTER_LOADING;
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_W && slot >= start && slot < end)
            access = WRITABLE;
    }
    return access;
}

static void unlock_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static void write_protected(void **slot, void *address, size_t page_bytes) {
    static atomic_bool watching_forks;
    if (!atomic_exchange(&watching_forks, true))
        pthread_atfork(NULL, NULL, unlock_after_fork);
    void *page = (void *)((uintptr_t)slot & -page_bytes);
    pthread_mutex_lock(&lock);
    if (mprotect(page, page_bytes, PROT_READ | PROT_WRITE) == 0) {
        __atomic_store_n(slot, address, __ATOMIC_RELEASE);
        mprotect(page, page_bytes, PROT_READ);
    }
    pthread_mutex_unlock(&lock);
}

void import_redirect(const struct import *import, void *address) {
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    enum access access = access_to(import, -page_bytes);
    if (access == WRITABLE)
        __atomic_store_n(import->slot, address, __ATOMIC_RELEASE);
    else if (access == PROTECTED_AFTER_LOADING)
        write_protected(import->slot, address, page_bytes);
}
