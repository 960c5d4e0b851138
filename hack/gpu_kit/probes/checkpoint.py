"""Probes that suspend PyTorch with the driver's checkpoint calls."""

from typing import Any

from fairslice.core.units import MIB
from fairslice.doctor.gpu.checkpoints import suspend, wake
from fairslice.doctor.gpu.probe import Steps
from fairslice.sim.workload import Gpu
from hack.gpu_kit import native
from hack.gpu_kit.probes import torch_programs


def cycle_pytorch() -> Steps:
    """Says when it is ready. Then at each step it sleeps, wakes, and says whether its results hold."""
    import torch

    replay, gpu = torch_programs.graphs(), Gpu()
    weights = torch.randn(1024, 1024, device=torch_programs.DEVICE)

    def results() -> tuple[Any, float]:
        return replay(), (weights @ weights).abs().sum().item()

    expected = results()
    yield None
    while True:
        suspend(gpu)
        wake(gpu)
        yield all(abs(now / before - 1) < 1e-4 for now, before in zip(results(), expected, strict=True))


def block_pytorch() -> Steps:
    """The names of some operations. Then, for each, the stack on which it waits while the process sleeps."""
    import torch

    calls, gpu = torch_programs.library_calls(), Gpu()
    number, hoard = torch.ones(1, device=torch_programs.DEVICE), list[object]()
    calls |= {
        "allocation": lambda: hoard.append(number.new_empty(16 * MIB)),
        "copy": number.item,
        "synchronize": torch.cuda.synchronize,
    }
    for call in calls.values():
        call()
    yield list(calls)
    for call in calls.values():
        torch.cuda.synchronize()
        suspend(gpu)
        yield native.stack_before_waking(gpu, call, 0.3)
