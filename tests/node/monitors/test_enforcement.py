"""What the hooks miss is seen through NVML, counted and reported."""

import sys
import time

import pynvml
import pytest

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.standalone import WORKLOAD
from tests.splits import assert_limits

pytestmark = pytest.mark.slow

PUPPET = """
import ctypes, sys
from fairslice.sim.workload import Gpu, say
gpu = Gpu()
def load(size):
    gpu.call("cuModuleLoadData", ctypes.byref(ctypes.c_void_p()), b"memory=%d" % size)
for line in sys.stdin:
    say(value=eval(line))
"""


def puppet(node, flags, **environment):
    return node.tenant(flags, sys.executable, "-c", PUPPET, **environment)


def ask(program, expression):
    program.tell(expression)
    return program.hear()["value"]


def logged(node, text):
    wait_until(f"the agent says {text}", lambda: text in node.log_path.read_text(), 20)


def test_a_larger_context_and_module_memory_count_against_the_quota(make_node):
    node = make_node(Card(16 * GIB, context_bytes=400 * MIB))
    node.start_agent()
    program = puppet(node, "--memory 2Gi --name large")
    ask(program, f"load({200 * MIB})")
    wait_until("they are charged", lambda: ask(program, "gpu.memory()[0]") == 2 * GIB - 600 * MIB, 20)
    assert node.metric("container_memory_unseen_bytes", container="large") == 300 * MIB
    ask(program, f"gpu.fill({2 * MIB})")
    assert node.machine.snapshot().process(program.pid).memory_bytes == 2 * GIB


def test_growth_past_the_quota_is_reported_and_costs_only_its_owner(make_node):
    node = make_node()
    node.start_agent()
    grower, neighbour = puppet(node, "--memory 1Gi --name grower"), puppet(node, "--memory 2Gi")
    ask(grower, f"load({2 * GIB})")
    logged(node, "GPUMemoryOverQuota: container grower holds 2.29Gi")
    assert ask(grower, f"gpu.allocate({2 * MIB})") is None
    assert ask(neighbour, f"gpu.fill({2 * MIB})") == 2 * GIB - 300 * MIB
    assert node.metric("gpu_withheld_slices") == 6


def test_a_program_that_allocates_without_pause_is_not_charged_for_memory_that_it_lacks(node):
    program = puppet(node, "--memory 2Gi --name churner")
    ask(program, "0")
    program.tell(f"all(gpu.free(gpu.allocate({GIB})) is None for _ in iter(int, 1))")
    seen = set()
    while len(seen) < 4:  # NVML has been read this often
        assert node.metric("container_memory_unseen_bytes", container="churner") == 0
        seen.add(round(wait_until("a fresh sample", lambda: sample_time_s(node))))
    assert program.poll() is None


def sample_time_s(node):
    return time.monotonic() - node.metric("agent_sample_age_seconds")


def test_a_host_process_is_reported_and_its_slices_are_withheld_until_it_ends(make_node):
    node = make_node()
    node.start_agent()
    host = node.bare(*WORKLOAD, "--hold-mib=10240", "--seconds=120")
    logged(node, f"process {host.pid} uses 10.29Gi")
    assert node.metric("gpu_unenforced_processes") == 1
    assert node.metric("gpu_withheld_slices") == 42
    assert node.tenant("--memory 6Gi", "true").wait() == 2
    assert node.tenant("--memory 5Gi", "true").wait() == 0
    assert host.poll() is None
    host.end()
    wait_until("the slices are back", lambda: node.metric("gpu_withheld_slices") == 0, 20)
    assert node.tenant("--memory 15Gi", "true").wait() == 0


def test_a_tenants_own_processes_are_never_taken_for_strays(make_node):
    node = make_node()
    node.start_agent()
    programs = [puppet(node, flags) for flags in ("--memory 1Gi", "--memory 2Gi")]
    host = node.bare(*WORKLOAD, "--seconds=120", *[ask(program, "'--hold-mib=2'") for program in programs])
    logged(node, f"process {host.pid} uses")
    assert node.metric("gpu_unenforced_processes") == 1


@pytest.mark.alone
def test_when_nvml_lists_no_processes_that_shows_and_limits_still_hold(make_node):
    node = make_node()
    node.start_agent()
    wait_until("processes are listed", lambda: node.metric("gpu_processes_known") == 1, 20)
    for call in ("processes", "utilization"):
        node.machine.fail_nvml(0, call, pynvml.NVML_ERROR_NOT_SUPPORTED)
    wait_until("the gap shows", lambda: node.metric("gpu_processes_known") == 0, 20)
    program = node.tenant("--memory 1Gi --time-limit 0.3 --name blind", *WORKLOAD, "--kernel-us=5000")
    program.hear()
    assert_limits(node.measure(3, [[program.pid]]), [0.3])
    assert node.metric("container_memory_used_bytes", container="blind") == 300 * MIB


def test_a_kernel_that_runs_past_the_set_time_is_reported(make_node):
    node = make_node(longKernelSeconds=1)
    node.start_agent()
    program = puppet(node, "--memory 1Gi --name runaway")
    ask(program, "gpu.launch(60 * 10**9)")
    logged(node, "LongGPUKernel: container runaway has a kernel that has run for")
    assert node.metric("container_kernel_running_seconds", container="runaway") >= 1
    assert program.poll() is None


def test_refusals_are_counted_one_by_one_and_reported_once_with_no_scrape(make_node):
    node = make_node()
    node.start_agent()
    program = puppet(node, "--memory 1Gi --name greedy")
    assert ask(program, f"[gpu.allocate({GIB}) for _ in range(50)]") == [None] * 50
    logged(node, "GPUMemoryRefused: container greedy was refused 1Gi")
    ask(program, f"gpu.allocate({GIB})")
    assert node.metric("container_memory_refusals_total", container="greedy") == 51
    host = node.bare(*WORKLOAD, "--seconds=120")
    logged(node, f"process {host.pid} uses")  # so the agent has looked twice more
    assert node.log_path.read_text().count("GPUMemoryRefused") == 1


def test_a_whole_gpu_with_no_limit_is_not_intercepted_and_is_measured_through_nvml(make_node):
    node = make_node()
    node.start_agent()
    program = puppet(node, "--memory 15.75Gi --name whole")
    assert ask(program, "'libfairslice' in open('/proc/self/maps').read()") is False
    ask(program, "gpu.launch(60 * 10**9)")
    wait_until(
        "its time shows", lambda: node.metric("container_gpu_seconds_total", container="whole") > 1, 20
    )
    assert node.metric("container_memory_used_bytes", container="whole") == 300 * MIB
    assert node.metric("gpu_unenforced_processes") is None


def test_with_enforcement_off_nothing_is_intercepted(make_node):
    node = make_node(enforcement="off")
    node.start_agent()
    assert ask(puppet(node, "--memory 1Gi"), f"gpu.allocate({4 * GIB})")
