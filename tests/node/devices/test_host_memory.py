"""GPUs that have no memory of their own, as GB10, or whose memory Linux also uses, as GH200 and GB200."""

import json
import os
import subprocess

import pynvml
import pytest

from fairslice.core.tenants.edits import prepend_paths
from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.standalone import FAIRSLICE
from tests.node.devices.test_inventory import by_index
from tests.node.monitors.test_enforcement import ask, puppet
from tests.pythons import at_start

pytestmark = pytest.mark.slow

CONTEXT_BYTES = 300 * MIB
MADE_UP_HOST = """
import pathlib
from fairslice.gpu import host_memory
host_memory.ROOT = pathlib.Path({!r})
"""
# The simulated driver has no such call.
NUMA_NODE_1 = """
import pynvml
pynvml.nvmlDeviceGetNumaNodeId = lambda handle: 1
"""


def write_meminfo(path, prefix="", **sizes_gib):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"{prefix}{name}: {round(gib * GIB) // 1024:>12} kB\n" for name, gib in sizes_gib.items()]
    path.with_suffix(".new").write_text("".join(lines) + f"{prefix}HugePages_Total:     0\n")
    path.with_suffix(".new").replace(path)


@pytest.fixture
def integrated(make_node, tmp_path):
    """Makes a node with 32 GiB, all of which CUDA would hand out, and GPUs whose NVML tells no memory."""

    def make(count=1, **settings):
        node = make_node(*[Card(32 * GIB, name="GB10")] * count, **settings)
        for gpu in range(count):
            node.machine.fail_nvml(gpu, "memory", pynvml.NVML_ERROR_NOT_SUPPORTED)
        node.agent_environment |= at_start(tmp_path, MADE_UP_HOST.format(str(tmp_path)))
        write_meminfo(tmp_path / "proc/meminfo", MemTotal=32, MemFree=2, MemAvailable=30)
        return node

    return make


def doctor(node, folder, *flags):
    environment = prepend_paths(node.agent_environment, node.machine.environment())
    command = [*FAIRSLICE, "doctor", *flags, "-o", "json"]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return {finding["name"]: finding for finding in json.loads(done.stdout)["findings"]}


def test_half_of_this_hosts_real_memory_is_offered_by_default(make_node):
    node = make_node()
    node.machine.fail_nvml(0, "memory", pynvml.NVML_ERROR_NOT_SUPPORTED)
    node.start_agent()
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert node.metric("gpu_memory_total_bytes") == pytest.approx(host_bytes / 2, rel=0.01)


def test_even_a_tenant_with_every_slice_is_kept_from_the_hosts_half(integrated):
    node = integrated()
    node.start_agent()
    assert by_index(node, "gpu_slices") == {0: 64}
    assert ask(puppet(node, "--memory 16Gi"), f"gpu.fill({4 * MIB})") == 16 * GIB - CONTEXT_BYTES
    wait_until("its use shows", lambda: node.metric("gpu_memory_used_bytes") == 16 * GIB, 20)


def test_the_part_can_be_set_and_several_gpus_divide_it(integrated):
    node = integrated(count=2, integratedMemoryFraction=0.75)
    node.start_agent()
    assert by_index(node, "gpu_slices") == {0: 48, 1: 48}


def test_slices_are_withheld_while_the_host_has_taken_their_memory(integrated, tmp_path):
    node = integrated()
    node.start_agent()
    program = puppet(node, "--memory 4Gi")
    ask(program, f"gpu.fill({4 * MIB})")
    # Of the 12 GiB that are still on offer, the host can give 9.
    write_meminfo(tmp_path / "proc/meminfo", MemTotal=32, MemAvailable=9)
    wait_until("3 GiB are withheld", lambda: node.metric("gpu_withheld_slices") == 12, 20)
    assert node.tenant("--memory 10Gi", "true").wait() == 2

    write_meminfo(tmp_path / "proc/meminfo", MemTotal=32, MemAvailable=12)
    wait_until("they are back", lambda: node.metric("gpu_withheld_slices") == 0, 20)


def test_a_gpu_is_skipped_if_neither_it_nor_the_host_tells_its_memory(integrated, tmp_path):
    node = integrated()
    (tmp_path / "proc/meminfo").unlink()
    with pytest.raises(RuntimeError, match="has no memory of its own, and the host's cannot be read"):
        node.start_agent()


def test_the_doctor_examines_such_a_gpu_and_says_what_to_reserve(integrated, tmp_path):
    node = integrated()
    found = doctor(node, tmp_path, "--host", f"--root={tmp_path}")
    assert found["gpus"]["summary"].startswith("64 slices")
    assert found["host-memory"]["verdict"] == "warn" and "16Gi" in found["host-memory"]["fix"]
    found = doctor(node, tmp_path, "--gpu", "--only=memory")
    assert (found["memory"]["verdict"], found["quota"]["verdict"]) == ("pass", "pass")


def test_a_numa_node_offers_its_own_memory_less_what_linux_cannot_give_back(make_node, tmp_path):
    node, meminfo = (
        make_node(Card(16 * GIB, name="GH200")),
        tmp_path / "sys/devices/system/node/node1/meminfo",
    )
    node.agent_environment |= at_start(tmp_path, MADE_UP_HOST.format(str(tmp_path)) + NUMA_NODE_1)
    write_meminfo(meminfo, "Node 1 ", MemTotal=16, FilePages=9, AnonPages=2, Shmem=1)
    node.start_agent()
    assert by_index(node, "gpu_slices") == {0: 63}
    wait_until("3 GiB are withheld", lambda: node.metric("gpu_withheld_slices") == 12, 20)

    write_meminfo(meminfo, "Node 1 ", MemTotal=16, FilePages=12, AnonPages=0.1, Shmem=0)
    wait_until("cached files withhold nothing", lambda: node.metric("gpu_withheld_slices") == 0, 20)
    assert "CDMM" in doctor(node, tmp_path, "--host", f"--root={tmp_path}")["host-memory"]["fix"]
