"""Whether a borrower that fairslice has suspended wakes at each kind of call.

It does only if the call reaches a wrapper before it blocks in one of the driver's undocumented functions.
"""

import ctypes
import signal
import time
from collections.abc import Callable, Iterator, Mapping

from fairslice.core.units import GIB, MIB, MS, SLICE_BYTES
from fairslice.doctor.gpu import loads, pytorch
from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import Probe, ProbeError, Steps
from fairslice.doctor.report import Finding, Verdict

GUARANTEE_BYTES, HELD_BYTES = GIB, 2 * GIB
PATIENCE_S = 30


def check(harness: Harness) -> Iterator[Finding]:
    yield _wakes(harness, "suspend/wake", use_driver, {})
    if reason := pytorch.obstacle(harness):
        yield Finding("suspend/pytorch", Verdict.SKIP, reason)
    for allocator, setting in () if reason else pytorch.ALLOCATORS.items():
        yield _wakes(
            harness, f"suspend/pytorch-{allocator}", use_pytorch, pytorch.allocator_variables(setting)
        )


def _wakes(harness: Harness, name: str, steps: Callable[[], Steps], variables: Mapping[str, str]) -> Finding:
    harness.end_probes()
    # Another tenant is guaranteed nearly all the rest of the card. It need not use it.
    owner_bytes = (harness.survey.free_bytes() - GUARANTEE_BYTES) // SLICE_BYTES * SLICE_BYTES - SLICE_BYTES
    borrower = harness.tenant(
        steps, quota_bytes=GUARANTEE_BYTES, flags="--memory-limit=4Gi", environment=variables
    )
    doing, times_s = "it borrowed", {}
    try:
        for operation in borrower.step():
            doing = f"it was suspended before {operation}"
            owner = _admitted(harness, owner_bytes)
            until_s = time.monotonic() + PATIENCE_S
            while borrower.pid in harness.survey.processes():
                if time.monotonic() > until_s:
                    raise ProbeError(f"NVML still listed it after {PATIENCE_S} s")
                time.sleep(0.05)
            owner.end()
            doing, began_s = f"{operation} was to wake it", time.monotonic()
            if not borrower.step():
                raise ProbeError("its result had changed")
            times_s[operation] = time.monotonic() - began_s
    except ProbeError as error:
        return Finding(name, Verdict.FAIL, f"A borrower failed while {doing}: {error}", times_s)
    return Finding(
        name, Verdict.PASS, f"A suspended borrower woke whole for each of: {', '.join(times_s)}.", times_s
    )


def _admitted(harness: Harness, quota_bytes: int) -> Probe:
    """The memory of the agent's self-test is withheld until it next reads NVML."""
    until_s = time.monotonic() + PATIENCE_S
    while True:
        try:
            (probe := harness.tenant(exist, quota_bytes=quota_bytes)).step()
            return probe
        except ProbeError:
            if time.monotonic() > until_s:
                raise
            time.sleep(0.5)


def exist() -> Steps:
    yield None


def _repeat(operations: Mapping[str, Callable[[], object]]) -> Steps:
    """Their names, and then for each whether it gives the same result again. One that hangs ends the
    probe."""
    expected = {name: operation() for name, operation in operations.items()}
    yield list(operations)
    for name, operation in operations.items():
        signal.alarm(PATIENCE_S)
        is_same = operation() == expected[name]
        signal.alarm(0)
        yield is_same


def use_driver() -> Steps:
    gpu, sample = loads.warm_gpu(), ctypes.create_string_buffer(MIB)
    if (address := gpu.allocate(HELD_BYTES)) is None:
        raise MemoryError("it was refused its loan")
    place, size = ctypes.c_uint64(address), ctypes.c_size_t(MIB)
    gpu.call("cuMemcpyHtoD_v2", place, bytes(range(256)) * (MIB // 256), size)

    def copy() -> bytes:
        ctypes.memset(sample, 0, MIB)
        gpu.call("cuMemcpyDtoH_v2", sample, place, size)
        return sample.raw

    yield from _repeat({"a launch": lambda: gpu.launch(MS), "a copy": copy})


def use_pytorch() -> Steps:
    import torch

    hoard = torch.ones(HELD_BYTES, dtype=torch.uint8, device="cuda")
    square, image = torch.ones(256, 256, device="cuda"), torch.ones(1, 4, 32, 32, device="cuda")
    graph, filters = torch.cuda.CUDAGraph(), torch.ones(4, 4, 3, 3, device="cuda")
    with torch.cuda.graph(graph):
        doubled = square * 2

    def replay() -> object:
        graph.replay()
        return doubled.sum().item()

    yield from _repeat(
        {
            "a kernel": lambda: hoard[-MIB:].sum().item(),
            "a copy": square[0, 0].item,
            "an allocation": lambda: hoard.new_empty(64 * MIB).numel(),
            "a synchronization": torch.cuda.synchronize,
            "cuBLAS": lambda: (square @ square).sum().item(),
            "cuDNN": lambda: torch.nn.functional.conv2d(image, filters).sum().item(),
            "a graph": replay,
        }
    )
