"""NVML through the unmodified pynvml, with the quirks of real drivers."""

import ctypes
import os
import threading
import time

import pynvml as nvml

from fairslice.core.devices.gpus import Sensors
from fairslice.core.units import GIB, MIB
from fairslice.gpu import readings
from fairslice.sim.machine import Card, Machine
from tests.native.simgpu.children import in_child
from tests.native.simgpu.client import CONTEXT_BYTES, MS, allocate, open_context, spin

PERIOD_NS = 200 * MS


def card(index=0):
    nvml.nvmlInit()
    return nvml.nvmlDeviceGetHandleByIndex(index)


def code(function, *arguments):
    try:
        function(*arguments)
    except nvml.NVMLError as error:
        return error.value
    return nvml.NVML_SUCCESS


@in_child
def test_the_inventory_describes_each_card(machine):
    assert code(nvml.nvmlDeviceGetCount) == nvml.NVML_ERROR_UNINITIALIZED
    larger = card(1)
    assert nvml.nvmlDeviceGetCount() == 2
    assert nvml.nvmlDeviceGetUUID(larger) == machine.uuids[1]
    assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByUUID(machine.uuids[1])) == 1
    assert (nvml.nvmlDeviceGetName(larger), nvml.nvmlDeviceGetMinorNumber(larger)) == ("Larger", 5)
    assert nvml.nvmlDeviceGetPciInfo(larger).busId == "00000000:11:00.0"
    assert nvml.nvmlSystemGetDriverVersion() == "620.00"
    assert nvml.nvmlSystemGetCudaDriverVersion_v2() >= 13000
    assert code(nvml.nvmlDeviceGetMigMode, larger) == nvml.NVML_ERROR_NOT_SUPPORTED
    assert code(nvml.nvmlDeviceGetHandleByIndex, 2) == nvml.NVML_ERROR_INVALID_ARGUMENT


@in_child
def test_memory_is_reported_by_process_and_only_the_first_version_counts_the_reserve_as_used(machine):
    open_context()
    allocate(GIB)
    held_bytes = GIB + CONTEXT_BYTES
    first, second = (
        nvml.nvmlDeviceGetMemoryInfo(card()),
        nvml.nvmlDeviceGetMemoryInfo(card(), nvml.nvmlMemory_v2),
    )
    assert (first.total, first.used) == (16 * GIB, held_bytes + 256 * MIB)
    assert (second.reserved, second.used, second.free) == (256 * MIB, held_bytes, first.free)

    (process,) = nvml.nvmlDeviceGetComputeRunningProcesses(card())
    assert (process.pid, process.usedGpuMemory) == (os.getpid(), held_bytes)
    assert nvml.nvmlDeviceGetGraphicsRunningProcesses(card()) == []
    assert nvml.nvmlDeviceGetComputeRunningProcesses(card(1)) == []


@in_child
def test_utilization_is_that_of_the_last_whole_period_and_a_sample_is_given_once(machine):
    open_context()
    machine.advance_clock()
    machine.advance_clock(-machine.snapshot().now_ns % PERIOD_NS)
    idle_celsius = nvml.nvmlDeviceGetTemperature(card(), nvml.NVML_TEMPERATURE_GPU)
    spin(60 * MS)
    machine.advance_clock(PERIOD_NS - 1)
    assert nvml.nvmlDeviceGetUtilizationRates(card()).gpu == 0
    assert code(nvml.nvmlDeviceGetProcessUtilization, card(), 0) == nvml.NVML_ERROR_NOT_FOUND

    machine.advance_clock(1)
    assert nvml.nvmlDeviceGetUtilizationRates(card()).gpu == 30
    assert nvml.nvmlDeviceGetTemperature(card(), nvml.NVML_TEMPERATURE_GPU) > idle_celsius
    assert nvml.nvmlDeviceGetPowerUsage(card()) > nvml.nvmlDeviceGetPowerUsage(card(1))
    (sample,) = nvml.nvmlDeviceGetProcessUtilization(card(), 0)
    assert (sample.pid, sample.smUtil) == (os.getpid(), 30)
    assert abs(sample.timeStamp / 1e6 - time.time()) < 60
    assert code(nvml.nvmlDeviceGetProcessUtilization, card(), sample.timeStamp) == nvml.NVML_ERROR_NOT_FOUND

    count = ctypes.c_uint()
    probe = nvml.nvmlLib.nvmlDeviceGetProcessUtilization(card(), None, ctypes.byref(count), ctypes.c_uint64())
    assert (probe, count.value) == (nvml.NVML_ERROR_INSUFFICIENT_SIZE, 100)

    machine.advance_clock(PERIOD_NS)
    assert nvml.nvmlDeviceGetUtilizationRates(card()).gpu == 0


@in_child
def test_xids_arrive_in_order_and_only_after_a_sound_registration(machine):
    watched, unwatched = card(1), card(0)
    events, xid = nvml.nvmlEventSetCreate(), nvml.nvmlEventTypeXidCriticalError
    machine.raise_xid(1, 13)
    nvml.nvmlDeviceRegisterEvents(watched, xid, events)
    mixed = xid | nvml.nvmlEventTypePowerSourceChange
    assert code(nvml.nvmlDeviceRegisterEvents, unwatched, mixed, events) == nvml.NVML_ERROR_NOT_SUPPORTED
    for gpu, number in (0, 48), (1, 31), (1, 79):
        machine.raise_xid(gpu, number)

    first, second = nvml.nvmlEventSetWait_v2(events, 1000), nvml.nvmlEventSetWait_v2(events, 1000)
    assert (first.eventType, first.eventData, second.eventData) == (xid, 31, 79)
    assert nvml.nvmlDeviceGetUUID(first.device) == machine.uuids[1]
    assert code(nvml.nvmlEventSetWait_v2, events, 1) == nvml.NVML_ERROR_TIMEOUT
    threading.Timer(0.05, machine.raise_xid, (1, 43)).start()
    assert nvml.nvmlEventSetWait_v2(events, 3_600_000).eventData == 43  # it is woken


@in_child
def test_a_fault_touches_only_its_card_and_call_until_it_is_cleared(machine):
    first, second = card(0), card(1)
    machine.fail_nvml(0, "handle", nvml.NVML_ERROR_NO_PERMISSION)
    machine.fail_nvml(1, "nvmlDeviceGetMemoryInfo", nvml.NVML_ERROR_NOT_SUPPORTED)
    assert [code(card, index) for index in (0, 1)] == [nvml.NVML_ERROR_NO_PERMISSION, 0]
    assert code(nvml.nvmlDeviceGetMemoryInfo, first) == 0
    assert code(nvml.nvmlDeviceGetMemoryInfo, second, nvml.nvmlMemory_v2) == nvml.NVML_ERROR_NOT_SUPPORTED
    machine.fail_nvml(0, "handle", 0)
    assert code(card, 0) == 0

    machine.set_lost(1, True)
    assert [code(nvml.nvmlDeviceGetName, each) for each in (first, second)] == [
        0,
        nvml.NVML_ERROR_GPU_IS_LOST,
    ]
    machine.set_lost(1, False)
    machine.set_nvml_delay(0.05)
    began_s = time.monotonic()
    assert code(nvml.nvmlDeviceGetName, second) == 0
    assert time.monotonic() - began_s >= 0.05


def mig_mode_and_utilization():
    return nvml.nvmlDeviceGetMigMode(card()), code(nvml.nvmlDeviceGetUtilizationRates, card())


def test_a_card_in_mig_mode_has_no_utilization(tmp_path, start):
    child = start(on=Machine.create(tmp_path / "mig", [Card(GIB, mig=True)]))
    assert child.call(mig_mode_and_utilization) == ([1, 1], nvml.NVML_ERROR_NOT_SUPPORTED)


def marks():
    (action,) = nvml.nvmlDeviceGetFieldValues(card(), [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    errors = nvml.nvmlDeviceGetTotalEccErrors(
        card(), nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    )
    return action.value.uiVal, errors, nvml.nvmlDeviceGetRemappedRows(card())[3]


@in_child
def test_hardware_xids_mark_the_card_until_it_is_repaired(machine):
    machine.raise_xid(0, 31)
    assert marks() == (nvml.NVML_GPU_RECOVERY_ACTION_NONE, 0, 0)
    machine.raise_xid(0, 48)
    machine.raise_xid(0, 64)
    assert marks() == (nvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET, 1, 1)
    machine.repair(0)
    assert marks() == (nvml.NVML_GPU_RECOVERY_ACTION_NONE, 0, 0)


@in_child
def test_the_driver_unloads_only_when_nobody_has_it_open(machine):
    nvml.nvmlInit()
    assert not machine.unload_driver()
    nvml.nvmlShutdown()
    assert machine.unload_driver()
    assert code(nvml.nvmlInit) == nvml.NVML_ERROR_DRIVER_NOT_LOADED
    machine.load_driver("625.10")
    nvml.nvmlInit()
    assert nvml.nvmlSystemGetDriverVersion() == "625.10"
    nvml.nvmlShutdown()
    open_context()
    assert not machine.unload_driver()


def set_readings(simulated, **values):
    for name, value in values.items():
        simulated.set_reading(0, name, value)


@in_child
def test_the_agents_sensors_are_in_base_units_and_unknown_if_absent_or_impossible(machine):
    set_readings(machine, busy_percent=40, memory_percent=10, milliwatts=250_500, celsius=88)
    machine.set_slowdown(0, nvml.nvmlClocksEventReasonGpuIdle | nvml.nvmlClocksEventReasonSwThermalSlowdown)
    assert readings.sensors(card()) == Sensors(0.4, 0.1, 250.5, 88, {"thermal"})

    set_readings(machine, busy_percent=250, memory_percent=101, milliwatts=2**32 - 1, celsius=65535)
    machine.fail_nvml(0, "nvmlDeviceGetCurrentClocks", nvml.NVML_ERROR_NOT_SUPPORTED)
    assert readings.sensors(card()) == Sensors()
