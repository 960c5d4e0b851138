/* The calls that make a stream wait for a word of memory, write one, or run a function on the host. */
#include "stream.h"

static CUresult on_word(CUstream handle, enum step_kind kind, CUdeviceptr address, uint64_t value,
                        size_t bytes, unsigned flags) {
    ENTER_FOR(handle, RECORD_CALL_NS);
    REQUIRE(flags <=
            (kind == STEP_WAIT ? CU_STREAM_WAIT_VALUE_NOR : CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER));
    TRY(host_steps_check_word(address, bytes));
    struct host_step step = {kind, address, bytes == sizeof(uint64_t), value, .comparison = flags};
    return stream_pause(handle, step);
}

#define ON_WORD(name, kind, type)                                                                            \
    WITH_TWIN(name, _ptsz, (CUstream stream, CUdeviceptr address, type value, unsigned flags),               \
              on_word(STREAM(stream), kind, address, value, sizeof value, flags))
#define BOTH_ABIS(name, kind, type) ON_WORD(name, kind, type) ON_WORD(name##_v2, kind, type)

BOTH_ABIS(cuStreamWaitValue32, STEP_WAIT, cuuint32_t)
BOTH_ABIS(cuStreamWaitValue64, STEP_WAIT, cuuint64_t)
BOTH_ABIS(cuStreamWriteValue32, STEP_WRITE, cuuint32_t)
BOTH_ABIS(cuStreamWriteValue64, STEP_WRITE, cuuint64_t)

static CUresult call(CUstream handle, CUhostFn function, void *argument, unsigned mode) {
    ENTER_FOR(handle, LAUNCH_CALL_NS);
    REQUIRE(function && mode <= CU_HOST_TASK_SPINWAIT);
    return stream_pause(handle, (struct host_step){STEP_CALL, .function = function, .argument = argument});
}

WITH_TWIN(cuLaunchHostFunc, _ptsz, (CUstream stream, CUhostFn function, void *argument),
          call(STREAM(stream), function, argument, CU_HOST_TASK_BLOCKING))
WITH_TWIN(cuLaunchHostFunc_v2, _ptsz, (CUstream stream, CUhostFn function, void *argument, unsigned mode),
          call(STREAM(stream), function, argument, mode))
