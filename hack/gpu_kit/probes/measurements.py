"""Probes that measure the bare driver. Each gives figures by the names of the simulated GPU's constants."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, byref, c_int, c_size_t, c_uint64
from functools import partial

from fairslice.core.units import MIB, MS, SECOND, US
from fairslice.doctor.gpu import cuda
from fairslice.doctor.gpu.probe import Steps
from hack.gpu_kit import native
from hack.gpu_kit.probes.driver_programs import unloaded_kernels
from hack.gpu_kit.probes.kernels import Kernels, empty_kernels

_MULTIPROCESSOR_COUNT = 16
MOST_CHANNELS = 40  # CUDA_DEVICE_MAX_CONNECTIONS goes up to 32
SAMPLE_KERNEL_NS = 20 * US
BLOCKED_NS = 200 * MS


def host_costs() -> Steps:
    gpu, answer = Kernels(), c_int()
    event, stream = gpu.new_event().value, gpu.stream.value
    image, names = empty_kernels(20)
    load_module = partial(cuda.create, gpu, "cuModuleLoadData", image)
    load_module()  # it is compiled, and kept in the driver's cache
    launches = [gpu.launcher(kernel, gpu.stream) for kernel in unloaded_kernels(gpu, image, names)]
    first_ns, second_ns = (statistics.median(map(_host_ns, launches)) for _ in range(2))
    shape = (1,) * 6
    yield {
        "CALL_NS": native.call_ns(gpu, "cuStreamIsCapturing", stream, addressof(answer)),
        "LAUNCH_CALL_NS": native.call_ns(gpu, "cuLaunchKernel", gpu.empty.value, *shape, 0, stream),
        "RECORD_CALL_NS": native.call_ns(gpu, "cuEventRecord", event, stream),
        "QUERY_CALL_NS": native.call_ns(gpu, "cuEventQuery", event),
        "MEMORY_CALL_NS": _median(lambda: _host_ns(lambda: gpu.free(gpu.take(2 * MIB))), 21) / 2,
        "MODULE_LOAD_NS": _median(lambda: _host_ns(load_module), 5),
        "KERNEL_LOAD_NS": first_ns - second_ns,
    }


def card_costs() -> Steps:
    gpu, size_bytes, count = Kernels(), 128 * MIB, c_int()
    gpu.call("cuDeviceGetAttribute", byref(count), _MULTIPROCESSOR_COUNT, 0)
    source, target = c_uint64(gpu.take(size_bytes)), c_uint64(gpu.take(size_bytes))
    pinned, threads = cuda.create(gpu, "cuMemHostAlloc", c_size_t(size_bytes), 0), size_bytes // 4

    def copy(kind: str, origin: object, length: int) -> Callable[[], None]:
        return partial(gpu.call, f"cuMemcpy{kind}Async_v2", target, origin, c_size_t(length), gpu.stream)

    yield {
        "MULTIPROCESSORS": count.value,
        "SHORTEST_KERNEL_NS": _card_ns(gpu, gpu.launcher(gpu.empty, gpu.stream), 100),
        "KERNEL_THREAD_NS": _card_ns(gpu, partial(gpu.add_one, target.value, threads // 1024), 2) / threads,
        "COPY_LATENCY_NS": _card_ns(gpu, copy("DtoD", source, 4), 100),
        "BUS_BYTES_PER_NS": size_bytes / _card_ns(gpu, copy("HtoD", pinned, size_bytes), 2),
        "CARD_BYTES_PER_NS": size_bytes / _card_ns(gpu, copy("DtoD", source, size_bytes), 4),
        "INTERFERENCE": _interference(gpu, source.value, target.value, count.value),
    }


def _interference(gpu: Kernels, words: int, other_words: int, multiprocessors: int) -> float:
    """A kernel on half of the card, alone and beside another. The constant is scaled to a whole card."""
    side, half = gpu.new_stream(), multiprocessors // 2
    own = partial(gpu.read, gpu.stream, words, half, MS)

    def accompanied() -> None:
        gpu.read(side, other_words, half, 20 * MS)
        own()

    alone_ns = _card_ns(gpu, own, 1)
    return (_card_ns(gpu, accompanied, 1) / alone_ns - 1) * multiprocessors / half


def queues() -> Steps:
    gpu = Kernels()
    yield {"QUEUE_DEPTH": _queue_depth(gpu), "CHANNELS": _channels(gpu)}


def _queue_depth(gpu: Kernels) -> int | None:
    """The launches that return at once behind a kernel that waits."""
    launch, timeout_ns = gpu.launcher(gpu.empty, gpu.stream), SECOND
    began_ns, launched, last_ns = time.monotonic_ns(), 0, 0
    gpu.wait(gpu.stream, timeout_ns)
    while time.monotonic_ns() - began_ns < 0.9 * timeout_ns:
        last_ns = _host_ns(launch)
        launched += 1
    gpu.release()
    gpu.synchronize()
    return launched if last_ns > 0.1 * timeout_ns else None


def _channels(gpu: Kernels) -> int | None:
    """How many streams can be held up before the next must share a channel with one, and is held up too."""
    streams = [gpu.new_stream() for _ in range(MOST_CHANNELS)]
    try:
        for held, stream in enumerate(streams):
            launch = gpu.launcher(gpu.empty, stream)
            launch()
            until_s = time.monotonic() + 0.2
            while gpu.library.cuStreamQuery(stream) == cuda.NOT_READY:
                if time.monotonic() > until_s:
                    return held
            gpu.wait(stream, 10 * SECOND)
            launch()  # a kernel that runs has left its channel, but one behind it blocks the way
        return None
    finally:
        gpu.release()
        gpu.synchronize()


def slices(seconds: float) -> Steps:
    """Beside a busy process. An event after each short kernel shows when this one had the GPU."""
    gpu = Kernels()
    events, chains = [gpu.new_event() for _ in range(400)], list[list[float]]()
    yield None
    until_s = time.monotonic() + seconds
    while not chains or time.monotonic() < until_s:
        gpu.wait(gpu.stream, 200 * MS)
        for event in events:
            gpu.launch(SAMPLE_KERNEL_NS, gpu.stream)
            gpu.record(event)
        gpu.release()
        gpu.finish()
        chains.append([gpu.elapsed_ns(*pair) for pair in itertools.pairwise(events)])
    yield slice_and_switch(chains)


def slice_and_switch(chains: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """From the intervals between events. A long one holds the other's slice and two switches."""
    usual_ns = statistics.median(itertools.chain(*chains))
    runs_ns, absences_ns = list[float](), list[float]()
    for chain in chains:
        gaps = [place for place, interval_ns in enumerate(chain) if interval_ns > usual_ns + 200 * US]
        absences_ns += [chain[place] - usual_ns for place in gaps]
        runs_ns += [sum(chain[before + 1 : after]) + usual_ns for before, after in itertools.pairwise(gaps)]
    if not runs_ns:
        return {"SLICE_NS": None, "SWITCH_NS": None}
    slice_ns = _typical(runs_ns)
    return {"SLICE_NS": slice_ns, "SWITCH_NS": (_typical(absences_ns) - slice_ns) / 2}


def _typical(values: Sequence[float]) -> float:
    """The mean of those near the median, which is finer than the length of one kernel."""
    middle = statistics.median_low(values)
    return statistics.fmean(value for value in values if abs(value - middle) <= 0.05 * middle)


def blocked_calls() -> Steps:
    """While a kernel runs and one thread is in a call that may wait for it, another thread makes a call."""
    gpu, (image, _) = Kernels(), empty_kernels(1)
    side, event = gpu.new_stream(), gpu.new_event()
    gpu.record(event)
    cuda.create(gpu, "cuModuleLoadData", image)
    blockers: dict[str, Callable[[], Callable[[], object]]] = {
        "cuMemFree": lambda: partial(gpu.free, gpu.take(2 * MIB)),
        "cuModuleLoadData": lambda: partial(cuda.create, gpu, "cuModuleLoadData", image),
        "cuCtxSynchronize": lambda: gpu.synchronize,
    }
    others: dict[str, Callable[[], object]] = {
        "cuEventQuery": partial(gpu.library.cuEventQuery, event),
        "cuEventRecord": partial(gpu.record, event),
        "cuLaunchKernel": gpu.launcher(gpu.empty, gpu.stream),
    }
    times_ms: dict[str, dict[str, float]] = {blocker: {} for blocker in blockers}
    with ThreadPoolExecutor(1, initializer=gpu.call, initargs=("cuCtxSetCurrent", gpu.context)) as thread:
        for (blocker, prepare), (other, call) in itertools.product(blockers.items(), others.items()):
            block = prepare()
            gpu.wait(side, BLOCKED_NS)
            blocked_ns = thread.submit(_host_ns, block)
            time.sleep(0.1 * BLOCKED_NS / SECOND)
            times_ms[blocker][other] = _host_ns(call) / MS
            times_ms[blocker]["itself"] = blocked_ns.result() / MS
            gpu.release()
            gpu.synchronize()
    yield times_ms


def _host_ns(call: Callable[[], object]) -> int:
    began_ns = time.perf_counter_ns()
    call()
    return time.perf_counter_ns() - began_ns


def _card_ns(gpu: Kernels, submit: Callable[[], None], count: int) -> float:
    """The work is queued behind a kernel that waits, so that the host's pace plays no part."""
    begin, end = gpu.new_event(), gpu.new_event()

    def once() -> float:
        gpu.wait(gpu.stream, 200 * MS)
        gpu.record(begin)
        for _ in range(count):
            submit()
        gpu.record(end)
        gpu.release()
        gpu.synchronize()
        return gpu.elapsed_ns(begin, end) / count

    return _median(once, 5)


def _median(measure: Callable[[], float], times: int) -> float:
    return statistics.median(measure() for _ in range(times))
