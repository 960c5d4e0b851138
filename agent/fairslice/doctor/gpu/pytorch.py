"""PyTorch under a quota. It needs the CUDA runtime, which starts only on a real driver.

It is also the way to NVIDIA's own libraries, which could allocate or launch out of the hooks' sight through
the undocumented `cuGetExportTable`: that would show as memory not charged, or as a time limit not kept.
"""

import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

from fairslice.core.units import MIB, format_bytes
from fairslice.doctor.gpu import memory
from fairslice.doctor.gpu.harness import QUOTA_BYTES, Harness
from fairslice.doctor.gpu.probe import ProbeError, Steps
from fairslice.doctor.report import Finding, Verdict

ALLOCATORS = {
    "default": "backend:native",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
TIME_LIMIT = 0.25
# Loading kernels takes memory that no call shows, and only the agent's next reading of NVML accounts for it.
UNSEEN_TOLERANCE_BYTES = 256 * MIB


def check(harness: Harness) -> Iterator[Finding]:
    if reason := obstacle(harness):
        yield Finding("pytorch", Verdict.SKIP, reason)
        yield Finding(
            "libraries", Verdict.SKIP, "cuBLAS and cuDNN are tried through PyTorch, which is skipped."
        )
        return
    for allocator, setting in ALLOCATORS.items():
        free_bytes = harness.survey.free_bytes()
        probe = harness.tenant(train, environment=allocator_variables(setting))
        try:
            filled = probe.step() | {"held_bytes": memory.held_by(harness, probe, free_bytes)}
            yield judge_training(allocator, filled | probe.step())
        except ProbeError as error:
            yield Finding(f"pytorch-{allocator}", Verdict.FAIL, f"PyTorch did not run: {error}")
        harness.end_probes()
    yield _check_libraries(harness)


def allocator_variables(setting: str) -> dict[str, str]:
    return dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], setting)


def obstacle(harness: Harness) -> str | None:
    if harness.simulated:
        return "PyTorch needs the CUDA runtime, which does not start on the simulated GPU."
    if not importlib.util.find_spec("torch"):
        return "PyTorch is not installed in the Python that runs fairslice."
    reason: str | None = harness.bare(try_bare).step()
    harness.end_probes()
    return reason


def judge_training(allocator: str, run: dict[str, Any]) -> Finding:
    faults = {
        "it saw a card of another size than its quota": run["total_bytes"] != QUOTA_BYTES,
        "it passed its quota": run["held_bytes"] > QUOTA_BYTES + UNSEEN_TOLERANCE_BYTES,
        "it was refused with half its quota unused": run["held_bytes"] < QUOTA_BYTES / 2,
        "its loss did not fall after the refusal": not run["eager_loss"] < run["first_loss"],
        "its loss did not fall in the graph": not run["graph_loss"] < run["eager_loss"],
    }
    told = "; ".join(fault for fault, found in faults.items() if found)
    right = (
        f"It ran out of memory at {format_bytes(run['held_bytes'])} of {format_bytes(QUOTA_BYTES)}, "
        "then trained on, eagerly and in a captured graph."
    )
    summary = f"PyTorch ran, but {told}." if told else right
    return Finding(f"pytorch-{allocator}", Verdict.of(not told), summary, run)


def _check_libraries(harness: Harness) -> Finding:
    runs = []
    for flags in ("", f"--time-limit {TIME_LIMIT}"):
        free_bytes = harness.survey.free_bytes()
        probe = harness.tenant(use_libraries, harness.measurement_s, flags=flags)
        runs.append(probe.step() | {"held_bytes": memory.held_by(harness, probe, free_bytes)})
        harness.end_probes()
    return judge_libraries(*runs)


def judge_libraries(free: dict[str, Any], limited: dict[str, Any]) -> Finding:
    speeds = {name: limited["calls_per_s"][name] / rate for name, rate in free["calls_per_s"].items()}
    unseen_bytes = max(0, free["held_bytes"] - free["charged_bytes"])
    told = ", ".join(f"{name} at {speed:.0%}" for name, speed in speeds.items())
    # A card that rests between kernels runs them at a higher clock, so the bound is loose.
    return Finding(
        "libraries",
        Verdict.of(max(speeds.values()) < 2 * TIME_LIMIT and unseen_bytes <= UNSEEN_TOLERANCE_BYTES),
        f"Under a time limit of {TIME_LIMIT:.0%} ran {told} of full speed; "
        f"{format_bytes(unseen_bytes)} of the process's memory was not charged.",
        {"speed": speeds, "unseen_bytes": unseen_bytes},
    )


def try_bare() -> Steps:
    """Why PyTorch cannot use the card even without fairslice, if it cannot."""
    import torch

    if not torch.version.cuda:
        yield f"PyTorch {torch.__version__} is built without CUDA."
    elif not torch.cuda.is_available():
        yield f"PyTorch {torch.__version__} cannot use this driver, with or without fairslice."
    else:
        yield None


def train() -> Steps:
    """Stops once while it holds all that it can get, and once after training."""
    import torch

    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10)).cuda()
    images, labels = torch.randn(64, 3, 16, 16).cuda(), torch.randint(10, (64,)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def step() -> Any:
        optimizer.zero_grad(set_to_none=True)
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    # A capture must be warmed up on a stream other than the default one.
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        first_loss = step().item()
        hoard: list[object] = []
        try:
            while len(hoard) * 32 * MIB < 2 * QUOTA_BYTES:
                hoard.append(torch.empty(32 * MIB, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            pass
        total_bytes = torch.cuda.get_device_properties(0).total_memory
        yield {"version": str(torch.__version__), "total_bytes": total_bytes}
        hoard.clear()
        torch.cuda.empty_cache()
        eager_loss = [step().item() for _ in range(20)][-1]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graph_loss = step()
    for _ in range(20):
        graph.replay()
    yield {"first_loss": first_loss, "eager_loss": eager_loss, "graph_loss": graph_loss.item()}


def use_libraries(seconds: float) -> Steps:
    import torch

    def calls_per_s(call: Callable[[], object]) -> float:
        call()
        torch.cuda.synchronize()
        began_s, calls = time.monotonic(), 0
        while time.monotonic() - began_s < seconds:
            for _ in range(10):
                call()
            torch.cuda.synchronize()
            calls += 10
        return calls / (time.monotonic() - began_s)

    # Large enough that the GPU, not Python, sets the pace.
    matrix = torch.randn(4096, 4096, device="cuda")
    images, filters = torch.randn(32, 128, 96, 96, device="cuda"), torch.randn(128, 128, 3, 3, device="cuda")
    rates = {
        "cuBLAS": calls_per_s(lambda: matrix @ matrix),
        "cuDNN": calls_per_s(lambda: torch.nn.functional.conv2d(images, filters)),
    }
    free_bytes, total_bytes = torch.cuda.mem_get_info()[0], torch.cuda.get_device_properties(0).total_memory
    yield {"calls_per_s": rates, "charged_bytes": total_bytes - free_bytes}
