"""Each allocator takes memory until it is refused. NVML says how much it then holds."""
# mypy: disable-error-code="import-not-found"

from collections.abc import Callable, Iterator

from fairslice.core.units import format_bytes
from fairslice.doctor.gpu import loads, memory, pytorch
from fairslice.doctor.gpu.harness import QUOTA_BYTES
from fairslice.doctor.gpu.probe import Probe, ProbeError, Steps
from fairslice.doctor.report import Finding, Verdict
from fairslice.sim.workload import OUT_OF_MEMORY, CudaError
from hack.gpu_kit.harness import TENANT, KitHarness, load

BLOCK_BYTES = memory.TAKEN_BYTES
# A context and its kernels take memory that no call shows, until the agent passes on NVML's figure.
TOLERANCE_BYTES = pytorch.UNSEEN_TOLERANCE_BYTES


def check_driver(harness: KitHarness) -> Iterator[Finding]:
    for way in memory.WAYS:
        yield _check(harness, way, harness.start(TENANT, fill_by_driver, way))


def check_cupy(harness: KitHarness) -> Iterator[Finding]:
    yield _check(harness, "cupy", harness.start(TENANT, fill_by_cupy, imports=["cupy"]))


def check_jax(harness: KitHarness) -> Iterator[Finding]:
    # Its default allocator stops at three quarters of the card by itself. The step `jax` runs on that one.
    variables = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    yield _check(harness, "jax", harness.start(TENANT, fill_by_jax, imports=["jax"], variables=variables))


def check_pytorch(harness: KitHarness) -> Iterator[Finding]:
    probes = {
        allocator: harness.start(
            TENANT, pytorch.train, imports=["torch"], variables=pytorch_variables(allocator)
        )
        for allocator in pytorch.ALLOCATORS
    }
    load(*probes.values())
    for allocator, probe in probes.items():
        free_bytes = harness.survey.free_bytes()
        try:
            filled = probe.step() | {"held_bytes": memory.held_by(harness, probe, free_bytes)}
            yield pytorch.judge_training(allocator, filled | probe.step())
        except ProbeError as error:
            yield Finding(f"pytorch-{allocator}", Verdict.FAIL, f"PyTorch did not run: {error}")
        probe.end()


def pytorch_variables(allocator: str) -> dict[str, str]:
    return dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], pytorch.ALLOCATORS[allocator])


def _check(harness: KitHarness, allocator: str, probe: Probe) -> Finding:
    load(probe)
    free_bytes = harness.survey.free_bytes()
    try:
        return judge(allocator, probe.step(), memory.held_by(harness, probe, free_bytes))
    except ProbeError as error:
        return Finding(f"quota/{allocator}", Verdict.FAIL, f"It did not run: {error}")
    finally:
        harness.end_probes()


def judge(allocator: str, granted_bytes: int, held_bytes: int) -> Finding:
    least_bytes, most_bytes = QUOTA_BYTES - BLOCK_BYTES - TOLERANCE_BYTES, QUOTA_BYTES + TOLERANCE_BYTES
    return Finding(
        f"quota/{allocator}",
        Verdict.of(granted_bytes <= QUOTA_BYTES and least_bytes <= held_bytes <= most_bytes),
        f"Under a quota of {format_bytes(QUOTA_BYTES)} it was granted {format_bytes(granted_bytes)}, "
        f"and NVML says that it held {format_bytes(held_bytes)}.",
        {"quota_bytes": QUOTA_BYTES, "granted_bytes": granted_bytes, "held_bytes": held_bytes},
    )


def fill_by_driver(way: str) -> Steps:
    gpu = loads.warm_gpu()

    def take() -> None:
        memory.WAYS[way](gpu)
        gpu.synchronize()

    yield from _fill(take, lambda error: isinstance(error, CudaError) and error.code == OUT_OF_MEMORY)


def fill_by_cupy() -> Steps:
    import cupy

    yield from _fill(
        lambda: cupy.zeros(BLOCK_BYTES, dtype=cupy.uint8),
        lambda error: isinstance(error, cupy.cuda.memory.OutOfMemoryError),
    )


def fill_by_jax() -> Steps:
    import jax

    yield from _fill(
        lambda: jax.numpy.zeros(BLOCK_BYTES, dtype=jax.numpy.uint8).block_until_ready(),
        lambda error: "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower(),
    )


def _fill(take: Callable[[], object], is_refusal: Callable[[Exception], bool]) -> Steps:
    """Gives the bytes granted, while it still holds them. It stops at twice the quota."""
    blocks: list[object] = []
    try:
        while len(blocks) * BLOCK_BYTES < 2 * QUOTA_BYTES:
            blocks.append(take())
    except Exception as error:
        if not is_refusal(error):
            raise
    yield len(blocks) * BLOCK_BYTES
