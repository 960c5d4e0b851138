"""The calls that the interposer makes by itself must not spoil a program's graph capture.

It makes them in relaxed mode, from its own thread or from the program's, which may be the capturing one.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_size_t, c_uint64
from functools import partial

from fairslice.doctor.gpu import cuda
from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import Steps
from fairslice.doctor.report import Finding, Verdict
from fairslice.sim.workload import CudaError, Gpu

_POOL_RESERVED_BYTES, _GRAPHS_RESERVED_BYTES = 5, 2
SAFE = "safe"


def check(harness: Harness) -> Iterator[Finding]:
    yield judge(harness.bare(call_during_captures).step())


def judge(outcomes: dict[str, dict[str, str]]) -> Finding:
    unsafe = [call for call, threads in outcomes.items() if set(threads.values()) != {SAFE}]
    right = f"None of the interposer's own {len(outcomes)} calls disturbs a capture, from either thread."
    summary = f"These are not safe during a capture: {', '.join(unsafe)}." if unsafe else right
    return Finding("capture", Verdict.of(not unsafe), summary, dict(outcomes))


def call_during_captures() -> Steps:
    gpu = Gpu()
    with ThreadPoolExecutor(1, initializer=gpu.call, initargs=("cuCtxSetCurrent", gpu.context)) as other:

        def from_another_thread(call: Callable[[], None]) -> None:
            other.submit(_relaxed, gpu, call).result()

        yield {
            name: {
                "capturing thread": _outcome(gpu, partial(_relaxed, gpu, call)),
                "another thread": _outcome(gpu, partial(from_another_thread, call)),
            }
            for name, call in _calls(gpu).items()
        }


def _calls(gpu: Gpu) -> dict[str, Callable[[], None]]:
    stream, pool = gpu.new_stream(), cuda.create(gpu, "cuDeviceGetDefaultMemPool", 0)
    begin, end, spare = (cuda.create(gpu, "cuEventCreate", 0) for _ in range(3))
    for event in (begin, end):
        gpu.call("cuEventRecord", event, stream)
    gpu.synchronize()
    answer = byref(c_uint64())
    arguments = {
        "cuStreamIsCapturing": (stream, answer),
        "cuStreamGetCtx": (stream, answer),
        "cuEventCreate": (answer, 0),
        "cuEventRecord": (spare, stream),
        "cuEventQuery": (end,),
        "cuEventElapsedTime": (byref(c_float()), begin, end),
        "cuMemPoolGetAttribute": (pool, _POOL_RESERVED_BYTES, answer),
        "cuMemPoolTrimTo": (pool, c_size_t(0)),
        "cuDeviceGetGraphMemAttribute": (0, _GRAPHS_RESERVED_BYTES, answer),
        "cuDeviceGraphMemTrim": (0,),
    }
    return {name: partial(gpu.call, name, *each) for name, each in arguments.items()}


def _relaxed(gpu: Gpu, call: Callable[[], None]) -> None:
    mode = c_int(cuda.CAPTURE_RELAXED)
    gpu.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        call()
    finally:
        gpu.call("cuThreadExchangeStreamCaptureMode", byref(mode))


def _outcome(gpu: Gpu, call: Callable[[], None]) -> str:
    stream = gpu.new_stream()
    try:
        with cuda.capturing(gpu, stream):
            gpu.launch(1000, stream)
            call()
    except CudaError as error:
        return str(error)
    return SAFE
