"""What the doctor's pods run. The findings become the container's termination message.

python -m fairslice.doctor.cluster.inside TASK [ARGUMENT...]
"""

import ctypes
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fairslice.core.units import GIB, MIB, MS, SECOND, format_bytes
from fairslice.doctor.host import folders, runtime
from fairslice.doctor.host.files import Host
from fairslice.doctor.report import Finding, Verdict
from fairslice.files import config_files
from fairslice.node.config import AgentConfig
from fairslice.sim.workload import CudaError, Gpu

HOST_ROOT, CONFIG_FOLDER = Path("/host"), Path("/etc/fairslice")
QUOTA_BYTES, TIME_LIMIT = GIB, 0.2

BLOCK_BYTES = 16 * MIB
KERNEL_NS, KERNELS_AT_ONCE = 2 * MS, 10
# A pod's settings apply a moment after it starts, so the first windows may be too fast.
WINDOW_S, WINDOWS = 2.0, 5
TOLERANCE = 0.05

_MPS_ENABLED = 133  # a CUdevice_attribute

_NOT_HELD = (
    "Set agent.config.enforcement to enforce. If it is, see that nothing but the agent gives pods GPUs, "
    "and that the runtime mounts /etc/ld.so.preload."
)


def inspector(state_dir: str, kubelet_root: str, simulated: str) -> Iterator[Finding]:
    config = config_files.load(CONFIG_FOLDER / "config.yaml", AgentConfig)
    if simulated:
        config = config.with_driver(Path(state_dir, "simgpu"))
    host = Host(HOST_ROOT, config, Path(state_dir), Path(kubelet_root))
    yield from (*folders.check(host), *runtime.check(host))


def canary() -> Iterator[Finding]:
    try:
        gpu = Gpu()
        yield _quota(gpu)
        yield from _sharing(gpu)
    except (OSError, CudaError) as error:
        fix = "Set agent.config.injection to auto, or give GPU pods NVIDIA's runtime class."
        yield Finding("quota", Verdict.FAIL, f"A pod with slices cannot use its GPU: {error}.", fix=fix)


def _quota(gpu: Gpu) -> Finding:
    """It stops at its quota even if nothing stops it, since the rest of the card is other people's."""
    taken_bytes = 0
    while taken_bytes < QUOTA_BYTES and gpu.allocate(BLOCK_BYTES) is not None:
        taken_bytes += BLOCK_BYTES
    seen_bytes = gpu.memory()[1]
    figures = {"quota_bytes": QUOTA_BYTES, "seen_bytes": seen_bytes, "allocated_bytes": taken_bytes}
    start = (
        f"A restricted pod with {format_bytes(QUOTA_BYTES)} saw a card of {format_bytes(seen_bytes)}, and was"
    )
    if taken_bytes >= QUOTA_BYTES:  # its context comes on top
        return Finding("quota", Verdict.FAIL, f"{start} not stopped at its quota.", figures, _NOT_HELD)
    summary = f"{start} refused after {format_bytes(taken_bytes)} beside its CUDA context."
    holds = seen_bytes == QUOTA_BYTES
    return Finding("quota", Verdict.of(holds), summary, figures, None if holds else _NOT_HELD)


def _sharing(gpu: Gpu) -> Iterator[Finding]:
    if ceiling_percent := _ceiling_percent():
        is_client = ctypes.c_int()
        gpu.library.cuDeviceGetAttribute(ctypes.byref(is_client), _MPS_ENABLED, 0)  # older drivers refuse
        if not is_client:
            fix = "See the node's Event MPSUnavailable or MPSSingleUser, and its fairslice-mps pod's log."
            yield Finding("mps", Verdict.FAIL, "A pod did not reach its GPU's MPS daemon.", fix=fix)
        else:
            summary = f"It ran under MPS, and was given {ceiling_percent}% of the multiprocessors."
            yield Finding("mps", Verdict.PASS, summary, {"ceiling_percent": ceiling_percent})
            if ceiling_percent < 100:
                yield Finding("time-limit", Verdict.SKIP, "Under MPS, its ceiling takes the place of turns.")
                return
    yield _time_limit(gpu)


def _ceiling_percent() -> int | None:
    """None unless it is meant to run under MPS. `os.environ` would not show what the interposer has set."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    value = getenv(b"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") or b""
    return int(value) if value.isdigit() else None


def _time_limit(gpu: Gpu) -> Finding:
    for _ in range(WINDOWS):
        began_s, work_ns = time.monotonic(), 0
        while time.monotonic() - began_s < WINDOW_S:
            for _ in range(KERNELS_AT_ONCE):
                gpu.launch(KERNEL_NS)
            gpu.synchronize()
            work_ns += KERNELS_AT_ONCE * KERNEL_NS
        busy = work_ns / SECOND / (time.monotonic() - began_s)
        if holds := busy <= TIME_LIMIT + TOLERANCE:
            break
    summary = f"With a limit of {TIME_LIMIT:.0%} and endless work, it got {busy:.0%} of the GPU's time."
    return Finding(
        "time-limit", Verdict.of(holds), summary, {"busy": round(busy, 3)}, None if holds else _NOT_HELD
    )


def bystander() -> Iterator[Finding]:
    try:
        reaches_gpu = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        reaches_gpu = False
    who = "A container with NVIDIA_VISIBLE_DEVICES=all and no request"
    if reaches_gpu:
        yield Finding("bystander", Verdict.WARN, f"{who} reached a GPU, with no limit.", fix=runtime.KEEP_OUT)
    else:
        yield Finding("bystander", Verdict.PASS, f"{who} got no GPU.")


TASKS: dict[str, Callable[..., Iterator[Finding]]] = {
    task.__name__: task for task in (inspector, canary, bystander)
}

if __name__ == "__main__":
    findings = [dataclasses.asdict(finding) for finding in TASKS[sys.argv[1]](*sys.argv[2:])]
    Path("/dev/termination-log").write_text(json.dumps(findings))
