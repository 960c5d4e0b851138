"""One process against its quota."""

import os
import signal
import subprocess

import pynvml
import pytest
from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from tests.native.interposer.allocators import ALLOCATORS, create_physical
from tests.native.interposer.rig import (
    QUOTA_BYTES,
    ROOM_BYTES,
    accounted_mib,
    charged_bytes,
    held_bytes,
    in_tenant,
    peak_bytes,
)
from tests.native.simgpu.client import CONTEXT_BYTES, allocate, error, ok, open_context

# A graph that would fit alone is uploaded before it is found not to fit beside another's allocations.
GRAPH_ALLOCATORS = ("graph-node", "captured")


def fill(device=0):
    """Takes all that it can, and returns how much that is."""
    open_context(device)
    taken_bytes = 0
    for block_bytes in (256 * MIB, 2 * MIB):
        while allocate(block_bytes) == "SUCCESS":
            taken_bytes += block_bytes
    return taken_bytes


@pytest.mark.parametrize("gpu", [0, 1])
def test_a_greedy_tenant_stops_at_its_quota_and_its_neighbour_gets_all_of_its_own(host, admit, gpu):
    for quota_gib in (2, 6):
        process = admit(f"--memory {quota_gib}Gi --gpu {gpu}").first
        process.call(fill)
        assert host.machine.snapshot(gpu).process(process.pid).memory_bytes == quota_gib * GIB


@pytest.mark.slow
def test_every_quota_can_be_filled_on_a_fully_booked_card(make_node, admit):
    node = make_node(Card(16 * GIB, reserved_bytes=450 * MIB))
    node.start_agent()
    quotas_mib = [8192, 7680]
    processes = [admit(f"--memory {quota_mib}Mi", on=node).first for quota_mib in quotas_mib]
    assert subprocess.run(node.run_command("--memory 256Mi", "true"), capture_output=True).returncode == 2
    assert [(process.call(fill) + CONTEXT_BYTES) / MIB for process in processes] == quotas_mib


def fill_each_device(machine):
    ok(cu.cuInit(0))
    for device in range(ok(cu.cuDeviceGetCount())):
        fill(device)
    cards = [machine.snapshot(gpu).processes for gpu in (0, 1)]
    return [sum(each.memory_bytes for each in card if each.pid == os.getpid()) / GIB for card in cards]


def test_quotas_follow_the_physical_card_however_it_is_selected(host, admit):
    tenant, (first, second) = admit("--memory 2Gi --gpu 0"), host.machine.uuids
    limits = tenant.folder / "limits"
    limits.write_text(limits.read_text().replace("end\n", f"gpu {second} {3 * GIB}\nend\n"))
    selections = {"1": [0, 3], "1,0": [2, 3], "0,1": [2, 3], second: [0, 3], f"{second},{first}": [2, 3]}
    for selection, expected_gib in selections.items():
        assert tenant.run(fill_each_device, CUDA_VISIBLE_DEVICES=selection) == expected_gib


def overrun_and_retry(machine, allocator):
    open_context()
    take = ALLOCATORS[allocator]
    verdict, free = take(GIB)
    assert verdict == "SUCCESS"
    assert take(GIB)[0] == "OUT_OF_MEMORY"
    assert accounted_mib(machine) == 1024
    free()
    verdict, _ = take(GIB)
    assert verdict == "SUCCESS", (verdict, charged_bytes(), held_bytes(machine))
    asked_bytes = CONTEXT_BYTES + 2 * GIB
    assert peak_bytes(machine) <= (asked_bytes if allocator in GRAPH_ALLOCATORS else QUOTA_BYTES)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_each_allocator_is_refused_with_the_standard_error_and_succeeds_after_a_free(tenant, allocator):
    tenant.run(overrun_and_retry, allocator)


def overshoot_beside(machine, allocator, kept_bytes):
    open_context()
    assert ALLOCATORS[allocator](kept_bytes)[0] == "SUCCESS"
    for size_bytes in range(QUOTA_BYTES + GIB, ROOM_BYTES - kept_bytes, -32 * MIB):
        assert ALLOCATORS[allocator](size_bytes)[0] == "OUT_OF_MEMORY"
        assert accounted_mib(machine) * MIB == kept_bytes
    return peak_bytes(machine) - QUOTA_BYTES


@pytest.mark.parametrize("kept_mib", [32, 512])
@pytest.mark.parametrize("allocator", GRAPH_ALLOCATORS)
def test_a_refused_graph_overshoots_by_at_most_what_other_graphs_keep_and_only_within_the_call(
    tenant, allocator, kept_mib
):
    assert tenant.run(overshoot_beside, allocator, kept_mib * MIB) <= kept_mib * MIB


def test_each_refusal_is_counted_once(host, admit):
    tenant = admit("--memory 2Gi --gpu 0 --name refused")
    for allocator in ALLOCATORS:
        tenant.run(overrun_and_retry, allocator)

    def refusals():
        return host.metric("container_memory_refusals_total", container="refused") or 0

    wait_until("the refusals are counted", lambda: refusals() >= len(ALLOCATORS))
    assert refusals() == len(ALLOCATORS)


def fail_in_the_driver(machine, allocator):
    open_context()
    machine.fail_allocations(0, 1)
    assert ALLOCATORS[allocator](GIB)[0] == "OUT_OF_MEMORY"
    assert charged_bytes() == CONTEXT_BYTES


@pytest.mark.parametrize("allocator", [name for name in ALLOCATORS if name not in GRAPH_ALLOCATORS])
def test_an_allocation_that_the_driver_fails_costs_nothing(tenant, allocator):
    tenant.run(fail_in_the_driver, allocator)


@in_tenant
def test_a_size_that_would_wrap_around_is_refused(machine):
    open_context()
    for size_bytes in (2**64 - 1, 2**64 - 2 * MIB, 2**63):
        assert allocate(size_bytes) == "OUT_OF_MEMORY"
        assert error(cu.cuMemAllocAsync(size_bytes, 0)) == "OUT_OF_MEMORY"
    assert error(cu.cuMemAllocPitch(2**32, 2**32, 4)) == "OUT_OF_MEMORY"
    assert accounted_mib(machine) == 0


def views():
    """Total, free and used bytes, as each query tells them. cuMemGetInfo leaves out a context."""
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    memories = [pynvml.nvmlDeviceGetMemoryInfo(card, version) for version in (None, pynvml.nvmlMemory_v2)]
    free_bytes, total_bytes = ok(cu.cuMemGetInfo())
    return {
        (total_bytes + CONTEXT_BYTES, free_bytes, ok(cu.cuDeviceTotalMem(0)) - free_bytes),
        *((memory.total, memory.free, memory.used + getattr(memory, "reserved", 0)) for memory in memories),
    }


def test_every_size_query_shows_the_quota_whatever_a_neighbour_does(admit):
    process, neighbour = admit("--memory 4Gi --gpu 0").first, admit("--memory 8Gi --gpu 0").first
    process.call(open_context)
    alone = {(4 * GIB, 4 * GIB - CONTEXT_BYTES, CONTEXT_BYTES)}
    assert process.call(views) == alone
    neighbour.call(fill)
    assert process.call(views) == alone

    assert process.call(allocate, 3686 * MIB) == "SUCCESS"
    neighbour.kill()
    assert process.call(views) == {(4 * GIB, 110 * MIB, 4 * GIB - 110 * MIB)}


def start_as_a_server(machine):
    """As vLLM does, it asks that 90% of the total be free and takes that. Then it takes what is left."""
    open_context()
    free_bytes, total_bytes = ok(cu.cuMemGetInfo())
    assert free_bytes >= 0.9 * total_bytes
    assert allocate(int(0.9 * total_bytes)) == "SUCCESS"
    left_bytes, same_total_bytes = ok(cu.cuMemGetInfo())
    assert same_total_bytes == total_bytes
    assert allocate(left_bytes + 2 * MIB) == "OUT_OF_MEMORY"
    assert allocate(left_bytes) == "SUCCESS"
    return held_bytes(machine)


@pytest.mark.parametrize("quota_mib", [512, 2048, 8192])
def test_a_server_that_wants_nine_tenths_of_the_total_starts_and_keeps_to_any_quota(admit, quota_mib):
    assert admit(f"--memory {quota_mib}Mi --gpu 0").run(start_as_a_server) == quota_mib * MIB


def sizes_by_nvml_alone(machine):
    pynvml.nvmlInit()
    return [pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(gpu)).total for gpu in (0, 1)]


def test_a_monitor_with_no_cuda_sees_the_quota_and_other_cards_as_they_are(tenant):
    assert tenant.run(sizes_by_nvml_alone) == [QUOTA_BYTES, 24 * GIB]


def try_every_way_in(machine):
    ok(cu.cuInit(0))
    replies = [cu.cuDevicePrimaryCtxRetain(0), cu.cuCtxCreate(None, 0, 0), create_physical(2 * MIB)]
    return {error(reply) for reply in replies}, ok(cu.cuDeviceTotalMem(0))


def test_a_card_that_the_tenant_was_not_given_is_refused(tenant):
    assert tenant.run(try_every_way_in, CUDA_VISIBLE_DEVICES="1") == ({"NOT_PERMITTED"}, 0)


@pytest.mark.slow
def test_a_missing_or_damaged_limits_file_refuses_the_gpu(make_node, admit):
    node = make_node()
    node.start_agent()
    tenant = admit("--memory 2Gi", on=node)
    node.stop_agent()  # it would repair the file
    limits = tenant.folder / "limits"
    whole = limits.read_text()
    damaged = [whole[:length] for length in range(0, len(whole), 9)]
    damaged += [whole.replace(str(QUOTA_BYTES), quota) for quota in ("", "lots", "-1")]
    damaged += [whole.replace("limits 1", "limits 99"), whole.replace("GPU-", "GPU-0"), "\0" * len(whole)]
    for text in damaged:
        limits.write_text(text)
        assert tenant.run(try_every_way_in) == ({"NOT_PERMITTED"}, 0), text
    limits.unlink()
    assert tenant.run(try_every_way_in) == ({"NOT_PERMITTED"}, 0)


def fill_afresh(machine):
    return fill()


@pytest.mark.slow
def test_quotas_hold_with_the_agent_frozen_and_with_it_gone(make_node, admit):
    node = make_node()
    node.start_agent()
    tenant = admit("--memory 2Gi", on=node)
    daemons = node.agent.pid, node.arbiter_pid()
    try:
        for pid in daemons:
            os.kill(pid, signal.SIGSTOP)
        assert tenant.run(fill_afresh) == ROOM_BYTES
    finally:
        for pid in daemons:
            os.kill(pid, signal.SIGCONT)
    node.stop_agent()
    tenant.process().call(open_context)
    assert tenant.run(fill_afresh) == ROOM_BYTES - CONTEXT_BYTES
