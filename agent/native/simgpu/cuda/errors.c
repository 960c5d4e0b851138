/* Names for the errors that this driver gives, and for the common ones that only hardware does. */
#include "driver.h"

#define ERROR(name, text) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, text}

static const struct error {
    CUresult code;
    const char *name, *text;
} errors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR(INVALID_VALUE, "invalid argument"),
    ERROR(OUT_OF_MEMORY, "out of memory"),
    ERROR(NOT_INITIALIZED, "initialization error"),
    ERROR(DEINITIALIZED, "driver shutting down"),
    ERROR(DEVICE_UNAVAILABLE, "device is busy or unavailable"),
    ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(INVALID_DEVICE, "invalid device ordinal"),
    ERROR(INVALID_IMAGE, "invalid kernel image"),
    ERROR(INVALID_CONTEXT, "invalid device context"),
    ERROR(ECC_UNCORRECTABLE, "uncorrectable ECC error"),
    ERROR(UNSUPPORTED_LIMIT, "limit is not supported"),
    ERROR(UNSUPPORTED_EXEC_AFFINITY, "execution affinity is not supported"),
    ERROR(PEER_ACCESS_UNSUPPORTED, "peer access is not supported between these two devices"),
    ERROR(FILE_NOT_FOUND, "file not found"),
    ERROR(SHARED_OBJECT_INIT_FAILED, "shared object initialization failed"),
    ERROR(OPERATING_SYSTEM, "operating system call failed"),
    ERROR(INVALID_HANDLE, "invalid resource handle"),
    ERROR(ILLEGAL_STATE, "operation is not valid in this state"),
    ERROR(NOT_FOUND, "named symbol not found"),
    ERROR(NOT_READY, "device not ready"),
    ERROR(ILLEGAL_ADDRESS, "illegal memory access"),
    ERROR(PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    ERROR(PEER_ACCESS_NOT_ENABLED, "peer access has not been enabled"),
    ERROR(CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR(HOST_MEMORY_ALREADY_REGISTERED, "host memory is already registered"),
    ERROR(HOST_MEMORY_NOT_REGISTERED, "host memory is not registered"),
    ERROR(LAUNCH_FAILED, "unspecified launch failure"),
    ERROR(NOT_PERMITTED, "operation not permitted"),
    ERROR(NOT_SUPPORTED, "operation not supported"),
    ERROR(MPS_CONNECTION_FAILED, "cannot connect to the MPS daemon or server"),
    ERROR(MPS_RPC_FAILURE, "a call to the MPS server failed"),
    ERROR(MPS_SERVER_NOT_READY, "the MPS server takes no new clients now"),
    ERROR(MPS_MAX_CLIENTS_REACHED, "the MPS server has too many clients"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR(STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture"),
    ERROR(STREAM_CAPTURE_MERGE, "operation would merge two captures"),
    ERROR(STREAM_CAPTURE_UNMATCHED, "capture did not begin in this stream"),
    ERROR(STREAM_CAPTURE_UNJOINED, "capture has unjoined work"),
    ERROR(STREAM_CAPTURE_ISOLATION, "dependency crosses the boundary of a capture"),
    ERROR(STREAM_CAPTURE_IMPLICIT, "legacy stream would depend on a capturing stream"),
    ERROR(CAPTURED_EVENT, "event was last recorded in a capturing stream"),
    ERROR(STREAM_CAPTURE_WRONG_THREAD, "capture began in another thread"),
    ERROR(UNKNOWN, "unknown error"),
};

static CUresult describe(CUresult code, bool by_name, const char **words) {
    REQUIRE(words);
    *words = NULL;
    for (size_t i = 0; i < COUNT_OF(errors); i++)
        if (errors[i].code == code)
            *words = by_name ? errors[i].name : errors[i].text;
    return *words ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
    return describe(code, true, name);
}

CUresult cuGetErrorString(CUresult code, const char **text) {
    return describe(code, false, text);
}
