"""What a tenant is charged for each way of taking memory, beside what NVML says that it holds."""

import struct
import time
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_uint64

from fairslice.core.units import MIB, format_bytes
from fairslice.doctor.gpu import cuda, loads
from fairslice.doctor.gpu.harness import QUOTA_BYTES, Harness
from fairslice.doctor.gpu.probe import Probe, Steps
from fairslice.doctor.report import Finding, Verdict
from fairslice.sim.workload import CudaError, Gpu

TAKEN_BYTES = 200 * MIB  # by each way; no multiple of the steps in which pools grow
TOLERANCE_BYTES = 64 * MIB
# A context's size is a guess until the agent has passed on NVML's figure, which it reads every second.
SETTLING_S = 2.5


def check(harness: Harness) -> Iterator[Finding]:
    free_bytes = harness.survey.free_bytes()
    probe = harness.tenant(take_memory)
    readings, held_bytes = {}, 0
    for way in ("context", *WAYS):
        if (charged_bytes := probe.step()) is not None:
            before_bytes, held_bytes = held_bytes, held_by(harness, probe, free_bytes)
            readings[way] = {"charged_bytes": charged_bytes, "held_bytes": held_bytes - before_bytes}
    yield judge(readings)

    total_bytes, held_bytes = probe.step(), held_by(harness, probe, free_bytes)
    yield Finding(
        "quota",
        Verdict.of(total_bytes == QUOTA_BYTES and abs(held_bytes - QUOTA_BYTES) <= TOLERANCE_BYTES),
        f"A tenant with {format_bytes(QUOTA_BYTES)} saw a card of {format_bytes(total_bytes)}, "
        f"and held {format_bytes(held_bytes)} when it was refused.",
        {"quota_bytes": QUOTA_BYTES, "total_bytes": total_bytes, "held_bytes": held_bytes},
    )


def held_by(harness: Harness, probe: Probe, free_bytes_before: int) -> int:
    """NVML's figure for the process or, where it lists another namespace's PIDs, the card's growth."""
    return harness.survey.processes().get(probe.pid) or free_bytes_before - harness.survey.free_bytes()


def judge(readings: dict[str, dict[str, int]]) -> Finding:
    errors = {way: reading["charged_bytes"] - reading["held_bytes"] for way, reading in readings.items()}
    wrong = [
        f"{format_bytes(abs(error))} too {'much' if error > 0 else 'little'} for {way}"
        for way, error in errors.items()
        if abs(error) > TOLERANCE_BYTES
    ]
    right = f"The charge is within {format_bytes(TOLERANCE_BYTES)} of NVML's for: {', '.join(readings)}."
    summary = f"A tenant is charged {'; '.join(wrong)}." if wrong else right
    return Finding("memory", Verdict.of(not wrong), summary, dict(readings))


def take_memory() -> Steps:
    """The charge for the context, then for each way (None if the driver lacks it). Then fills the quota."""
    gpu = loads.warm_gpu()
    time.sleep(SETTLING_S)
    yield _charged_bytes(gpu)
    for take in WAYS.values():
        before_bytes = _charged_bytes(gpu)
        try:
            take(gpu)
        except CudaError as error:
            if error.code != cuda.NOT_SUPPORTED:
                raise
            yield None
        else:
            gpu.synchronize()
            yield _charged_bytes(gpu) - before_bytes
    gpu.fill(16 * MIB)
    yield gpu.memory()[1]


def _charged_bytes(gpu: Gpu) -> int:
    free_bytes, total_bytes = gpu.memory()
    return total_bytes - free_bytes


def _take_plain(gpu: Gpu) -> None:
    cuda.create(gpu, "cuMemAlloc_v2", c_size_t(TAKEN_BYTES))


def _take_from_pool(gpu: Gpu) -> None:
    cuda.create(gpu, "cuMemAllocAsync", c_size_t(TAKEN_BYTES), None)


def _take_virtual(gpu: Gpu) -> None:
    pinned = on_device = 1
    properties = struct.pack("iiii16x", pinned, 0, on_device, 0)  # a CUmemAllocationProp
    cuda.create(gpu, "cuMemCreate", c_size_t(TAKEN_BYTES), properties, c_uint64())


def _take_array(gpu: Gpu) -> None:
    width, floats = 8192, 0x20
    shape = struct.pack("NNiI", width, TAKEN_BYTES // (4 * width), floats, 1)  # a CUDA_ARRAY_DESCRIPTOR
    cuda.create(gpu, "cuArrayCreate_v2", shape)


def _take_in_graph(gpu: Gpu) -> None:
    stream = gpu.new_stream()
    with cuda.capturing(gpu, stream) as graph:
        cuda.create(gpu, "cuMemAllocAsync", c_size_t(TAKEN_BYTES), stream)
    gpu.call("cuGraphLaunch", cuda.create(gpu, "cuGraphInstantiateWithFlags", graph, c_uint64()), stream)


WAYS: dict[str, Callable[[Gpu], None]] = {
    "plain": _take_plain,
    "pool": _take_from_pool,
    "virtual": _take_virtual,
    "array": _take_array,
    "graph": _take_in_graph,
}
