"""What real programs do besides launching kernels. Each must give the same answer bare and in turns."""
# mypy: disable-error-code="import-not-found"

import math
import os
import pkgutil
import tempfile
from collections.abc import Iterator
from typing import Any

from fairslice.core.units import GIB
from fairslice.doctor.gpu.probe import Probe, ProbeError, Steps
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit.harness import BARE, KitHarness, load, name_of
from hack.gpu_kit.probes.torch_programs import DEVICE, transformer

FLAGS = "--time-share 0.1"
TOLERANCE = 0.01  # sums of floats depend on their order


def check(harness: KitHarness) -> Iterator[Finding]:
    probes = {
        habit.__name__.replace("_", "-"): [
            harness.start(flags, answer, name_of(habit), imports=["torch"], quota_bytes=4 * GIB)
            for flags in (BARE, FLAGS)
        ]
        for habit in HABITS
    }
    load(*(everyone := [probe for pair in probes.values() for probe in pair]))
    for probe in everyone:
        probe.begin_step()
    for name, pair in probes.items():
        yield judge(f"habit/{name}", *map(_outcome, pair))


def _outcome(probe: Probe) -> float | str:
    try:
        return float(probe.finish_step())
    except ProbeError as error:
        return str(error)


def judge(name: str, bare: float | str, shared: float | str) -> Finding:
    if isinstance(bare, str):
        return Finding(name, Verdict.SKIP, f"It does not run even without fairslice: {bare}")
    if isinstance(shared, str):
        return Finding(name, Verdict.FAIL, f"It runs bare, but not under fairslice: {shared}")
    verdict = Verdict.of(math.isclose(bare, shared, rel_tol=TOLERANCE))
    return Finding(
        name, verdict, f"It gives {shared:.5g}, and {bare:.5g} bare.", {"shared": shared, "bare": bare}
    )


def answer(habit: str) -> Steps:
    import torch

    torch.manual_seed(0)
    yield pkgutil.resolve_name(habit)()


def forked_loaders() -> Any:
    """Workers fork from a process that has a context, and cuDNN times its algorithms."""
    import torch

    torch.backends.cudnn.benchmark = True
    layer, images = torch.nn.Conv2d(16, 64, 3, device=DEVICE), torch.randn(256, 16, 64, 64)
    loader = torch.utils.data.DataLoader(images, batch_size=32, num_workers=2, pin_memory=True)
    for batch in loader:
        with torch.autocast(DEVICE):
            layer(batch.to(DEVICE, non_blocking=True)).square().mean().backward()
    return layer.weight.grad.abs().sum().item()


def shared_tensors() -> Any:
    """Another process changes a tensor through an IPC handle."""
    import torch

    tensor = torch.ones(1 << 20, device=DEVICE)
    torch.cuda.synchronize()
    torch.multiprocessing.spawn(_double, (tensor,))
    return tensor.sum().item()


def _double(_rank: int, tensor: Any) -> None:
    tensor.mul_(2).sum().item()


def nccl() -> Any:
    """One rank, since NCCL allows no more on one card."""
    import torch

    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.FileStore(f"{tempfile.mkdtemp()}/store", 1)
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024, device=DEVICE))
    for _ in range(20):
        model(torch.ones(64, 1024, device=DEVICE)).square().mean().backward()
    torch.distributed.destroy_process_group()
    return model.module.weight.grad.abs().sum().item()


def capture_beside_threads() -> Any:
    """One thread captures graphs while another launches on a stream of its own."""
    from concurrent.futures import ThreadPoolExecutor

    import torch

    forward, tokens = torch.no_grad()(transformer(2, 256)[0]), torch.randn(1, 16, 256, device=DEVICE)

    def on_own_stream(times: int) -> Any:
        with torch.cuda.stream(torch.cuda.Stream()):
            return sum(forward(tokens).abs().sum().item() for _ in range(times))

    torch.cuda.synchronize()
    total = on_own_stream(3)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(on_own_stream, 200)
        for _ in range(10):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                result = forward(tokens)
            graph.replay()
            total += result.abs().sum().item()
        return total + other.result()


def solvers() -> Any:
    """cuSOLVER, cuSPARSE, cuRAND and a sort, of which some launch cooperatively."""
    import torch

    matrix = torch.randn(512, 512, device=DEVICE)
    sparse = matrix.relu().to_sparse_csr() @ matrix
    values = torch.linalg.svdvals(matrix), torch.linalg.eigvalsh(matrix @ matrix.T), sparse.sort().values
    return sum(each.abs().mean().item() for each in values)


HABITS = (forked_loaders, shared_tensors, nccl, capture_beside_threads, solvers)
