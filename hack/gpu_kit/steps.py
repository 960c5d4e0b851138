"""The steps, in the order in which they run: the quick ones first, and those that could hang last."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from fairslice.doctor.gpu import examination
from fairslice.doctor.gpu.suspension import where_possible
from fairslice.doctor.report import Finding
from hack.gpu_kit.checks import (
    allocators,
    constants,
    habits,
    launches,
    machine,
    overhead,
    pairs,
    suspension,
    trainers,
)
from hack.gpu_kit.harness import TENANT, KitHarness
from hack.gpu_kit.probes import array_programs, driver_programs, pace, torch_programs

FIRST = "machine"
RUNTIME = "NVIDIA's CUDA runtime does not start on the simulated GPU"
# A start may take a fifth longer than on the bare driver.
LEAST_START_SPEED = 1 / 1.2


@dataclass(frozen=True)
class Step:
    check: Callable[[KitHarness], Iterator[Finding]]
    kept_s: int  # the time that earlier steps must leave for it
    needs_card: str | None = None  # why, if it does
    needs_modules: tuple[str, ...] = ()
    may_hang: bool = False


def _driver(name: str, program: pace.Program, least_speed: float, flags: str = TENANT) -> dict[str, Step]:
    check = partial(overhead.check, name=name, program=program, least_speed=least_speed, flags=flags)
    return {name: Step(check, 12)}


def _framework(name: str, program: pace.Program, kept_s: int, *imports: str) -> dict[str, Step]:
    check = partial(overhead.check, name=name, program=program, imports=imports)
    return {
        name: Step(check, kept_s, RUNTIME, tuple(dict.fromkeys(each.partition(".")[0] for each in imports)))
    }


_DOCTOR = partial(examination.findings, only=examination.CHECKS.keys() - {"pytorch", *examination.SUSPENDING})
_SPIN_TRAINERS = partial(
    trainers.check, name="spin-trainers", trainer=driver_programs.trainer, server=driver_programs.server
)
_TORCH_TRAINERS = partial(
    trainers.check,
    name="trainers",
    trainer=torch_programs.trainer,
    server=torch_programs.server,
    imports=("torch", "torch._dynamo"),  # which an optimizer would import at its first step
)
_SPIN_PAIRS = partial(
    pairs.check,
    name="spin-pairs",
    tenants={
        "decoder": pairs.Tenant(driver_programs.decoder, 0.5, work_s=0.003),
        "trainer": pairs.Tenant(driver_programs.trainer, 0.3, work_s=0.01),
        "long": pairs.Tenant(driver_programs.long_kernels, 0.1, work_s=0.04),
    },
)
_TORCH_PAIRS = partial(
    pairs.check,
    name="pairs",
    tenants={
        "eager": pairs.Tenant(torch_programs.eager, 0.4),
        "graphs": pairs.Tenant(torch_programs.graphs, 0.3),
        "trainer": pairs.Tenant(torch_programs.trainer, 0.2),
        "products": pairs.Tenant(torch_programs.products, 0.1),
    },
    imports=("torch", "torch._dynamo"),
)

STEPS = {
    FIRST: Step(machine.check, 8),
    "doctor": Step(_DOCTOR, 25),
    "constants": Step(constants.check, 18),
    "locks": Step(constants.check_locks, 7),
    **_driver("launches", driver_programs.launch_bound, 0.97),
    **_driver("side-stream", driver_programs.side_stream, 0.95),
    **_driver("autotuner", driver_programs.autotuner, LEAST_START_SPEED),
    **_driver("warm-up", driver_programs.warm_up, LEAST_START_SPEED, "--time-limit 0.2"),
    "quota-driver": Step(allocators.check_driver, 10),
    "hooks-driver": Step(launches.check_driver, 7),
    "spin-trainers": Step(_SPIN_TRAINERS, 18),
    "spin-pairs": Step(_SPIN_PAIRS, 22),
    "quota-pytorch": Step(allocators.check_pytorch, 20, RUNTIME, ("torch",)),
    "trainers": Step(_TORCH_TRAINERS, 25, RUNTIME, ("torch",)),
    "pairs": Step(_TORCH_PAIRS, 45, RUNTIME, ("torch",)),
    "habits": Step(habits.check, 20, RUNTIME, ("torch",)),
    "hooks-pytorch": Step(launches.check_pytorch, 15, RUNTIME, ("torch",)),
    **_framework("decode", torch_programs.decode, 22, "torch", "transformers.models.llama.modeling_llama"),
    **_framework("graphs", torch_programs.graphs, 16, "torch"),
    **_framework("compile", torch_programs.compiled, 35, "torch", "triton", "torch._inductor.compile_fx"),
    **_framework("jax", array_programs.jax_products, 22, "jax"),
    "quota-jax": Step(allocators.check_jax, 10, RUNTIME, ("jax",)),
    **_framework("cupy", array_programs.cupy_fft, 15, "cupy"),
    "quota-cupy": Step(allocators.check_cupy, 8, RUNTIME, ("cupy",)),
    "suspend": Step(examination.CHECKS["suspend"], 30),
    "suspend-pytorch": Step(suspension.check_pytorch, 20, RUNTIME, ("torch",)),
    "suspend-speed": Step(examination.CHECKS["suspend-speed"], 15),
    "suspend-constants": Step(where_possible("suspend-constants", constants.check_checkpoints), 8),
    "suspend-cycles": Step(suspension.check_cycles, 20, RUNTIME, ("torch",), may_hang=True),
    "suspend-room": Step(examination.CHECKS["suspend-room"], 15, may_hang=True),
    "suspend-endings": Step(examination.CHECKS["suspend-endings"], 12, may_hang=True),
}
