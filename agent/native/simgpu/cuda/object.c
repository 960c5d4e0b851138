#include "object.h"

#include <stdlib.h>

struct slot {
    struct object *object;
    uint32_t generation;
    uint32_t next_free;
};

/* Slot 0 is never used, so that 0 can end the free list. */
static struct slot *slots;
static uint32_t slot_count, first_free;

static bool grow(void) {
    uint32_t count = slot_count ? 2 * slot_count : 256;
    struct slot *grown = realloc(slots, count * sizeof *slots);
    if (!grown)
        return false;
    for (uint32_t i = count; i-- > slot_count;) {
        grown[i] = (struct slot){.next_free = first_free};
        if (i != 0)
            first_free = i;
    }
    slots = grown;
    slot_count = count;
    return true;
}

/* Handles look like aligned pointers, as clients that hash or tag them expect. */
static void *handle_for(uint32_t index) {
    return (void *)((uintptr_t)(slots[index].generation % 0xffff + 1) << 32 | (uintptr_t)index << 4);
}

static uint32_t index_of(const void *handle) {
    return (uint32_t)(uintptr_t)handle >> 4;
}

void *object_create(enum kind kind, size_t size, struct object *owner) {
    struct object *object = first_free || grow() ? calloc(1, size) : NULL;
    if (!object)
        return NULL;
    uint32_t index = first_free;
    first_free = slots[index].next_free;
    slots[index].object = object;
    *object = (struct object){.kind = kind, .handle = handle_for(index), .owner = owner};
    if (owner)
        LIST_INSERT_HEAD(&owner->children, object, siblings);
    return object;
}

struct object *object_find_any(const void *handle) {
    struct object *object = index_of(handle) < slot_count ? slots[index_of(handle)].object : NULL;
    return object && object->handle == handle ? object : NULL;
}

void *object_find(enum kind kind, const void *handle) {
    struct object *object = object_find_any(handle);
    return object && object->kind == kind ? object : NULL;
}

bool object_any(enum kind kind, bool (*visit)(void *object)) {
    for (uint32_t i = 0; i < slot_count; i++)
        if (slots[i].object && slots[i].object->kind == kind && visit(slots[i].object))
            return true;
    return false;
}

void object_destroy_children(struct object *object) {
    while (!LIST_EMPTY(&object->children))
        object_destroy(LIST_FIRST(&object->children));
}

void object_destroy(struct object *object) {
    object_destroy_children(object);
    if (object->owner)
        LIST_REMOVE(object, siblings);
    if (object->finalize)
        object->finalize(object);
    struct slot *slot = &slots[index_of(object->handle)];
    *slot = (struct slot){.generation = slot->generation + 1, .next_free = first_free};
    first_free = index_of(object->handle);
    free(object);
}
