"""MIG instances, through NVML and CUDA."""

import pynvml as nvml
import pytest
from cuda.bindings import driver as cu

from fairslice.core.errors import InputError
from fairslice.core.units import GIB
from fairslice.sim.machine import Machine, parse_cards
from tests.native.simgpu.client import MS, allocate, ok, open_context
from tests.native.simgpu.test_mps import fetch


@pytest.fixture
def machine(tmp_path):
    return Machine.create(tmp_path / "machine", parse_cards("16Gi,40Gi:3g.20Gi+1g.5Gi"))


def instances():
    nvml.nvmlInit()
    card, found = nvml.nvmlDeviceGetHandleByIndex(1), []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
        except nvml.NVMLError_NotFound:
            continue
        sizes = (
            nvml.nvmlDeviceGetMemoryInfo(handle).total,
            nvml.nvmlDeviceGetAttributes(handle).multiprocessorCount,
        )
        found.append((nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), *sizes))
    return nvml.nvmlDeviceGetCount(), found


def devices():
    ok(cu.cuInit(0))
    return [ok(cu.cuDeviceTotalMem(ordinal)) for ordinal in range(ok(cu.cuDeviceGetCount()))]


def xid_of(root, gpu):
    nvml.nvmlInit()
    events = nvml.nvmlEventSetCreate()
    nvml.nvmlDeviceRegisterEvents(
        nvml.nvmlDeviceGetHandleByIndex(1), nvml.nvmlEventTypeXidCriticalError, events
    )
    Machine(root).raise_xid(gpu, 94)
    event = nvml.nvmlEventSetWait_v2(events, 10_000)
    return event.eventData, event.gpuInstanceId


def test_nvml_lists_instances_under_their_card(machine, start):
    assert start().call(instances) == (
        2,
        [
            (machine.uuids[2], "Simulated GPU MIG 3g.20gb", 20 * GIB, 42),
            (machine.uuids[3], "Simulated GPU MIG 1g.5gb", 5 * GIB, 14),
        ],
    )


def test_a_process_gets_one_instance_of_those_whose_access_files_it_has(machine, start):
    assert start().call(devices) == [20 * GIB]
    (machine.root / "dev/nvidia-caps/nvidia-cap147").unlink()
    assert start().call(devices) == [5 * GIB]


def test_instances_have_their_own_memory_and_time_at_the_speed_of_their_size(machine, start):
    large, small = (start(CUDA_VISIBLE_DEVICES=uuid) for uuid in machine.uuids[2:])
    for child in (large, small):
        child.call(open_context)
    machine.advance_clock()
    assert [child.call(allocate, 6 * GIB) for child in (large, small)] == ["SUCCESS", "OUT_OF_MEMORY"]
    for child in (large, small):
        child.call(fetch, 42, 0, MS, 100)
    machine.advance_clock(30 * MS)
    assert [machine.snapshot(gpu).processes[0].kernels_done for gpu in (2, 3)] == [30, 10]


def test_an_xid_comes_from_the_card_and_names_the_instance(machine, start):
    child = start()
    assert [child.call(xid_of, machine.root, gpu) for gpu in (3, 1)] == [(94, 2), (94, 0xFFFFFFFF)]


@pytest.mark.parametrize(
    "text", ["40Gi:4g.1Gi+4g.1Gi", "40Gi:1g.41Gi", "40Gi:8g.1Gi", "40Gi:", "40Gi:1g.5Gi+"]
)
def test_an_impossible_layout_is_refused(text):
    with pytest.raises(InputError):
        parse_cards(text)
