"""MPS: its daemon's commands, its limits, and kernels that run together. Timings are on a held clock."""

import ctypes
import os
import signal
import time

import pynvml as nvml
import pytest
from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from fairslice.sim.contention import Demand, speeds
from tests.native.simgpu.client import MS, US, allocate, error, kernel, ok, open_context, spin
from tests.native.simgpu.daemon import Control, daemon_on

pytestmark = pytest.mark.slow


@pytest.fixture
def control(machine):
    with daemon_on(machine, CUDA_VISIBLE_DEVICES=machine.uuids[0]) as control:
        yield control


@pytest.fixture
def client(start, control):
    def client(**environment):
        child = start(**control.environment, **environment)
        child.call(open_context)
        return child

    return client


def fetch(blocks, percent=0, duration_ns=1000 * MS, count=1, threads=1024):
    for _ in range(count):
        parameters = ((duration_ns, percent), (ctypes.c_uint64, ctypes.c_uint32))
        ok(cu.cuLaunchKernel(kernel(b"fetch"), blocks, 1, 1, threads, 1, 1, 0, 0, parameters, 0))


def describe():
    names = cu.CUdevice_attribute
    wanted = names.CU_DEVICE_ATTRIBUTE_MPS_ENABLED, names.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    return ok(cu.cuDeviceGetCount()), *(ok(cu.cuDeviceGetAttribute(name, 0)) for name in wanted)


def initialize():
    return error(cu.cuInit(0))


def work():
    return allocate(MIB), error(cu.cuCtxSynchronize())


def trap():
    ok(cu.cuLaunchKernel(kernel(b"trap"), 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))


def listed():
    nvml.nvmlInit()
    card = nvml.nvmlDeviceGetHandleByIndex(0)
    lists = nvml.nvmlDeviceGetComputeRunningProcesses, nvml.nvmlDeviceGetMPSComputeRunningProcesses
    return [[process.pid for process in each(card)] for each in lists]


def busy_ms(machine, children):
    snapshot = machine.snapshot()
    return [snapshot.process(child.pid).busy_ns / MS for child in children]


def eventually(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def test_the_model_gives_the_speeds_that_the_manual_states():
    assert speeds([Demand(100)] * 2) == pytest.approx([0.476] * 2, abs=1e-3)
    assert speeds([Demand(40)] * 2) == pytest.approx([0.962] * 2, abs=1e-3)
    assert speeds([Demand(40, 0.8)] * 2) == pytest.approx([0.601] * 2, abs=1e-3)
    assert speeds([Demand(100, ceiling=25)]) == [0.25]


def test_clients_run_together_at_the_models_speeds(machine, client):
    children = client(), client(), client(CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="30")
    machine.advance_clock()
    for mix in ([(20, 0), (30, 0), (10, 0)], [(100, 0), (60, 10), (100, 0)], [(30, 90), (30, 80), (20, 0)]):
        before = busy_ms(machine, children)
        for child, (blocks, percent) in zip(children, mix, strict=True):
            child.call(fetch, blocks, percent, MS, 200)
        machine.advance_clock(100 * MS)
        done = [after - was for after, was in zip(busy_ms(machine, children), before, strict=True)]
        demands = [Demand(n, b / 100, top) for (n, b), top in zip(mix, (100, 100, 30), strict=True)]
        assert done == pytest.approx([100 * speed for speed in speeds(demands)], rel=1e-3)
        machine.advance_clock(5000 * MS)


def test_small_blocks_share_a_multiprocessor_and_a_survivor_speeds_up(machine, client):
    wide, narrow = client(), client()
    machine.advance_clock()
    wide.call(fetch, 100)
    narrow.call(fetch, 600, 0, 10 * MS, 1, 256)  # six to a multiprocessor, so as wide; it takes 21 ms
    machine.advance_clock(30 * MS)
    assert busy_ms(machine, [wide, narrow]) == pytest.approx([19, 10], abs=1e-3)


def test_a_server_takes_one_turn_against_a_process_that_is_no_client(machine, start, client):
    children = client(), client(), start()
    children[2].call(open_context)
    machine.advance_clock()
    for child in children:
        child.call(spin, 1000 * MS)
    machine.advance_clock(20 * 2025 * US)
    assert busy_ms(machine, children) == pytest.approx([20, 20, 20], abs=0.1)
    assert children[2].call(describe) == (2, 0, 100)
    assert children[0].call(describe) == (1, 1, 100)


def test_the_environment_lowers_the_servers_limits_and_cannot_raise_them(control, client):
    assert control.ask("set_default_active_thread_percentage 50") == "50.0"
    control.ask("set_default_device_pinned_mem_limit 0 2G")
    greedy = client(CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="80", CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=8G")
    modest = client(CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="20", CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="1=1M,0=1024MB")
    assert [child.call(describe)[2] for child in (greedy, modest)] == [50, 20]
    for child, limit_bytes in ((greedy, 2 * GIB), (modest, GIB)):
        assert child.call(allocate, limit_bytes - 300 * MIB) == "SUCCESS"
        assert child.call(allocate, 2 * MIB) == "OUT_OF_MEMORY"

    control.ask(f"set_active_thread_percentage {control.ask('get_server_list')} 10")
    assert [child.call(describe)[2] for child in (greedy, client())] == [50, 10]


def test_a_memory_limit_that_names_a_uuid_is_ignored(machine, control, client):
    control.ask(f"set_default_device_pinned_mem_limit {machine.uuids[0]} 1G")
    child = client(CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=f"{machine.uuids[0]}=1G")
    assert child.call(allocate, 2 * GIB) == "SUCCESS"


def test_the_daemon_and_nvml_list_the_server_and_its_clients(machine, start, control, client, tmp_path):
    assert control.ask("get_server_list") == ""
    child = client()
    server = control.ask("get_server_list")
    assert control.ask(f"get_client_list {server}") == str(child.pid)
    assert start().call(listed) == [[int(server)], [child.pid]]
    assert control.ask("make_coffee") == "Invalid command"

    child.exit()
    control.ask("quit")
    assert control.run("get_server_list").returncode == 1
    assert Control(machine, tmp_path).run("get_server_list").returncode == 1
    assert machine.snapshot().used_bytes == 0


def test_one_clients_fault_ends_the_others_and_bars_newcomers_until_they_have_gone(start, control, client):
    culprit, bystander, newcomer = client(), client(), start(**control.environment)
    status = f"get_server_status {control.ask('get_server_list')}"
    culprit.call(trap)
    eventually(lambda: control.ask(status) == "FAULT")
    assert bystander.call(work) == ("LAUNCH_FAILED", "LAUNCH_FAILED")
    assert newcomer.call(initialize) == "MPS_SERVER_NOT_READY"

    culprit.exit()
    bystander.exit()
    eventually(lambda: control.ask(status) == "ACTIVE")
    assert client().call(work) == ("SUCCESS", "SUCCESS")


def test_clients_end_with_their_server(control, client):
    child = client()
    os.kill(int(control.ask("get_server_list")), signal.SIGKILL)
    eventually(lambda: child.call(work)[1] == "MPS_RPC_FAILURE")
    assert client().call(work) == ("SUCCESS", "SUCCESS")
