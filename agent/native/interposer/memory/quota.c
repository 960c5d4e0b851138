#include "memory/quota.h"

#include "memory/loans.h"
#include "process/allowance.h"
#include "process/ledger.h"
#include "process/process.h"
#include "process/subsystems.h"
#include "process/unseen.h"

/* Threads may race for the peak, and the loser's is then within one allocation of the winner's. */
static void count_taken(int gpu, uint64_t bytes) {
    uint64_t used_bytes = process_status->gpus[gpu].used_bytes += bytes;
    uint64_t all_bytes = used_bytes + LOAD_RELAXED(process_status->gpus[gpu].unseen_bytes);
    unseen_note(gpu, used_bytes);
    if (all_bytes > LOAD_RELAXED(process_status->gpus[gpu].peak_bytes))
        STORE_RELAXED(process_status->gpus[gpu].peak_bytes, all_bytes);
}

bool quota_try(int gpu, uint64_t bytes) {
    if (gpu == NO_GPU)
        return true;
    if (gpu == FOREIGN_GPU || !process_start())
        return false;
    uint64_t quota_bytes = allowance_bytes(gpu);
    if (!ledger_reserve(gpu, bytes, quota_bytes))
        return false;
    count_taken(gpu, bytes);
    /* A lower quota may have been confirmed meanwhile, with these bytes not yet in the status. */
    if (allowance_bytes(gpu) >= quota_bytes || !quota_is_exceeded(gpu))
        return true;
    quota_refund(gpu, bytes);
    return false;
}

CUresult quota_reserve(int gpu, uint64_t bytes) {
    if (quota_try(gpu, bytes))
        return CUDA_SUCCESS;
    quota_reclaim(gpu);
    for (int64_t end_ns = 0; !quota_try(gpu, bytes);)
        if (!loans_await(gpu, bytes, &end_ns))
            return quota_refuse(gpu, bytes);
    return CUDA_SUCCESS;
}

void quota_reclaim(int gpu) {
    if (gpu < 0 || !process_join())
        return;
    ledger_reap();
    subsystems.trim(gpu);
}

static void count_refusal(int gpu, uint64_t bytes, bool by_driver) {
    process_status->gpus[gpu].refused_bytes = bytes;
    process_status->gpus[gpu].used_at_refusal_bytes = ledger_used_bytes(gpu);
    process_status->refused_by_driver[gpu] = by_driver;
    process_status->total.refusals[gpu]++;
}

CUresult quota_refuse(int gpu, uint64_t bytes) {
    if (gpu < 0 || !process_start())
        return CUDA_ERROR_NOT_PERMITTED;
    count_refusal(gpu, bytes, false);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult quota_note_answer(CUresult result, int gpu, uint64_t bytes) {
    if (result == CUDA_ERROR_OUT_OF_MEMORY && gpu >= 0)
        count_refusal(gpu, bytes, true);
    return result;
}

bool quota_charge(int gpu, uint64_t bytes) {
    if (gpu < 0 || !process_start())
        return false;
    ledger_charge(gpu, bytes);
    count_taken(gpu, bytes);
    return true;
}

void quota_refund(int gpu, uint64_t bytes) {
    if (gpu >= 0 && bytes) {
        ledger_refund(gpu, bytes);
        unseen_note(gpu, process_status->gpus[gpu].used_bytes -= bytes);
    }
}

bool quota_is_exceeded(int gpu) {
    return ledger_used_bytes(gpu) > allowance_bytes(gpu);
}
