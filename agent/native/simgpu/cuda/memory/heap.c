#include "heap.h"

#include <stdlib.h>

#include "range.h"

#define MAX_PIECE_BYTES MIB

/* Pieces are cut from the front of a block. A freed one stays cut, as a hole for the next of its size. */
struct piece {
    struct block *block;
    uint64_t bytes;
    struct piece *next_in_block;
    LIST_ENTRY(piece) hole_link;
};

struct block {
    uint64_t cut_bytes;
    unsigned users;
    struct piece *pieces;
};

struct heap {
    struct block *newest;
    LIST_HEAD(holes, piece) holes[MAX_PIECE_BYTES / ALIGNMENT_BYTES + 1];
};

static CUresult add_block(struct context *context) {
    struct block *block = calloc(1, sizeof *block);
    CUresult result = block ? device_take(context->device, BLOCK_BYTES) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        context->heap->newest = block;
    else
        free(block);
    return result;
}

static void remove_block(struct context *context, struct block *block) {
    while (block->pieces) {
        struct piece *hole = block->pieces;
        block->pieces = hole->next_in_block;
        LIST_REMOVE(hole, hole_link);
        free(hole);
    }
    if (context->heap->newest == block)
        context->heap->newest = NULL;
    free(block);
    device_give_back(context->device, BLOCK_BYTES);
}

static CUresult cut_hole(struct context *context, uint64_t bytes) {
    struct heap *heap = context->heap;
    struct piece *piece = malloc(sizeof *piece);
    REQUIRE_OR(piece, CUDA_ERROR_OUT_OF_MEMORY);
    bool fits = heap->newest && heap->newest->cut_bytes + bytes <= BLOCK_BYTES;
    CUresult result = fits ? CUDA_SUCCESS : add_block(context);
    if (result != CUDA_SUCCESS) {
        free(piece);
        return result;
    }
    *piece = (struct piece){.block = heap->newest, .bytes = bytes, .next_in_block = heap->newest->pieces};
    heap->newest->pieces = piece;
    heap->newest->cut_bytes += bytes;
    LIST_INSERT_HEAD(&heap->holes[bytes / ALIGNMENT_BYTES], piece, hole_link);
    return CUDA_SUCCESS;
}

CUresult heap_take(struct context *context, uint64_t bytes, struct backing *backing) {
    if (bytes > MAX_PIECE_BYTES) {
        TRY(device_take(context->device, round_up(bytes, BLOCK_BYTES)));
        *backing = (struct backing){.bytes = round_up(bytes, BLOCK_BYTES)};
        return CUDA_SUCCESS;
    }
    if (!context->heap)
        context->heap = calloc(1, sizeof *context->heap);
    REQUIRE_OR(context->heap, CUDA_ERROR_OUT_OF_MEMORY);
    bytes = round_up(bytes, ALIGNMENT_BYTES);
    struct holes *holes = &context->heap->holes[bytes / ALIGNMENT_BYTES];
    if (LIST_EMPTY(holes))
        TRY(cut_hole(context, bytes));
    struct piece *piece = LIST_FIRST(holes);
    LIST_REMOVE(piece, hole_link);
    piece->block->users++;
    *backing = (struct backing){.piece = piece};
    return CUDA_SUCCESS;
}

void heap_give_back(struct context *context, struct backing backing) {
    struct piece *piece = backing.piece;
    if (!piece) {
        device_give_back(context->device, backing.bytes);
        return;
    }
    LIST_INSERT_HEAD(&context->heap->holes[piece->bytes / ALIGNMENT_BYTES], piece, hole_link);
    if (--piece->block->users == 0)
        remove_block(context, piece->block);
}

void heap_destroy(struct heap *heap) {
    free(heap);
}
