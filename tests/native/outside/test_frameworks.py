"""tinygrad, Numba and PyCUDA, unchanged, as tenants. The programs are those of `make bench`."""

from functools import partial

import pytest

from fairslice.core.units import GIB, MIB
from hack.bench import outside
from hack.harness.standalone import Node, Program
from tests.native.simgpu.client import CONTEXT_BYTES
from tests.native.tools import unavailable
from tests.splits import assert_split, assert_split_settles

pytestmark = pytest.mark.slow

FRAMEWORKS = {
    "tinygrad": outside.tinygrad,
    "tinygrad-without-graphs": partial(outside.tinygrad, graphs=False),
    "numba": outside.numba,
    "pycuda": outside.pycuda,
}
# Their kernels are long enough that the GPU, not the host, sets their pace.
GPU_BOUND = [
    ("tinygrad", "train"),
    pytest.param("tinygrad-without-graphs", "train", marks=pytest.mark.in_full),
    ("numba", "solve 512"),
    ("pycuda", "solve 1024"),
]
BLOCK_BYTES = 64 * MIB  # what each program's `fill` allocates at a time


def installed(name: str) -> outside.Framework:
    try:
        return FRAMEWORKS[name]()
    except outside.NotInstalledError as error:
        unavailable(str(error))


def start(node: Node, name: str, task: str, flags: str = "") -> Program:
    framework = installed(name)
    return node.tenant(f"--gpu 0 --memory 2Gi {flags}", *framework.command(task), **framework.environment())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tinygrad", "Allocation of 64.00 MB failed on CUDA"),
        ("numba", "CUDA_ERROR_OUT_OF_MEMORY"),
        ("pycuda", "cuMemAlloc failed: out of memory"),
    ],
)
def test_a_framework_raises_its_own_error_at_its_quota(node: Node, name: str, message: str) -> None:
    tenant = start(node, name, "fill")
    said = tenant.hear()

    assert message in said["error"]
    assert said["allocations"] == (2 * GIB - CONTEXT_BYTES) // BLOCK_BYTES
    assert node.machine.snapshot().process(tenant.pid).peak_memory_bytes <= 2 * GIB


@pytest.mark.parametrize("graphs", [True, False])
def test_tinygrad_launches_graphs_unless_told_not_to(node: Node, graphs: bool) -> None:
    framework = installed("tinygrad" if graphs else "tinygrad-without-graphs")
    program = node.bare(*framework.command("decode"), **framework.environment())
    program.hear()
    before = node.machine.snapshot().process(program.pid)
    outside.steps_ns([program], 0.2)
    after = node.machine.snapshot().process(program.pid)

    assert (after.calls - before.calls < after.kernels_done - before.kernels_done) == graphs


# With no limit, decoding keeps the GPU busy for 0.47 of the time with graphs, and for 0.09 without.
@pytest.mark.parametrize(("name", "limit"), [("tinygrad", 0.1), ("tinygrad-without-graphs", 0.02)])
def test_a_decoder_stays_under_its_time_limit(node: Node, name: str, limit: float) -> None:
    tenant = start(node, name, "decode", f"--time-share {limit} --time-limit {limit}")
    tenant.hear()
    (busy,) = node.measure(3, [[tenant.pid]])

    print(f"received {busy:.4f}")
    assert 0 < busy < 1.25 * limit


@pytest.mark.alone
@pytest.mark.parametrize(("name", "task"), GPU_BOUND)
def test_two_programs_complete_steps_as_their_shares_say(node: Node, name: str, task: str) -> None:
    shares = [0.2, 0.6]
    tenants = [start(node, name, task, f"--time-share {share}") for share in shares]
    for tenant in tenants:
        tenant.hear()

    assert_split_settles(partial(node.measure, groups=[[tenant.pid] for tenant in tenants]), shares, 2)
    assert_split([outside.per_second(steps) for steps in outside.steps_ns(tenants, 2)], shares, busy=None)
