"""What the agent makes of NVML's answers."""

import pynvml

from fairslice.core.devices.gpus import Sensors
from fairslice.gpu import readings
from tests.native.simgpu.children import in_child


def card():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def set_readings(simulated, **values):
    for name, value in values.items():
        simulated.set_reading(0, name, value)


@in_child
def test_sensors_are_in_base_units_and_unknown_if_absent_or_impossible(machine):
    set_readings(machine, busy_percent=40, memory_percent=10, milliwatts=250_500, celsius=88)
    machine.set_slowdown(
        0, pynvml.nvmlClocksEventReasonGpuIdle | pynvml.nvmlClocksEventReasonSwThermalSlowdown
    )
    assert readings.sensors(card()) == Sensors(0.4, 0.1, 250.5, 88, {"thermal"})

    set_readings(machine, busy_percent=250, memory_percent=101, milliwatts=2**32 - 1, celsius=65535)
    machine.fail_nvml(0, "nvmlDeviceGetCurrentClocks", pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert readings.sensors(card()) == Sensors()
