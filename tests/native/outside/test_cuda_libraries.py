"""NVIDIA's own libraries, unmodified, as tenants on the simulated GPU."""

import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from fairslice.core.units import GIB
from tests.native.elf import INTERPOSER, exports

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize(
    ("program", "per_thread"),
    [("with_bindings.py", "0"), ("with_bindings.py", "1"), ("with_core.py", "0")],
    ids=["cuda-bindings", "cuda-bindings-per-thread", "cuda-core"],
)
def test_a_program_is_held_to_its_quota_and_its_time_limit(node, program, per_thread):
    tenant = node.tenant(
        "--memory 2Gi --time-limit 0.25 --gpu 0",
        *(sys.executable, str(PROGRAMS / program)),
        CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=per_thread,
    )
    said = tenant.hear()
    assert said["total_bytes"] == 2 * GIB
    assert GIB < said["allocated_bytes"] < node.machine.snapshot().process(tenant.pid).peak_memory_bytes
    assert node.machine.snapshot().process(tenant.pid).peak_memory_bytes <= 2 * GIB
    (busy,) = node.measure(1.5, [[tenant.pid]])
    assert 0.02 < busy < 0.35


def test_the_runtime_is_handed_every_hook_in_place_of_the_drivers_function(node):
    wheel = distribution("nvidia-cuda-runtime")
    runtime = next(file.locate() for file in wheel.files if file.name.startswith("libcudart.so"))
    command = (sys.executable, str(PROGRAMS / "with_runtime.py"), str(runtime))
    bare, tenant = node.bare(*command), node.tenant("--memory 2Gi", *command)
    looked_up, handed = set(bare.hear()["libcuda.so.1"]), tenant.hear()

    hooks = looked_up & exports(INTERPOSER)
    assert hooks >= {"cuMemAlloc_v2", "cuLaunchKernel", "cuLaunchKernel_ptsz", "cuDevicePrimaryCtxRelease"}
    assert set(handed["libfairslice.so"]) - {"dlsym", "dlopen", "dlmopen"} == hooks
    assert set(handed["libcuda.so.1"]) == looked_up - hooks
