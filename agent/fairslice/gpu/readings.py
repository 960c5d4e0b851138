"""What NVML tells of a card from moment to moment. Whatever it will not say, or cannot be so, is None."""

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml

from fairslice.core.devices.gpus import Sensors, Slowdown
from fairslice.core.devices.health import Examination

_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_GPU_NOT_FOUND)

_SLOWDOWNS: dict[Slowdown, int] = {
    "power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power_brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "hardware": pynvml.nvmlClocksEventReasonHwSlowdown,
}
_REBOOTS = (pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT, pynvml.NVML_GPU_RECOVERY_ACTION_SYSTEM_REBOOT)
_MOST_CELSIUS, _MOST_MILLIWATTS = 200, 10_000_000


def sensors(handle: Any) -> Sensors:
    rates = _ask(handle, pynvml.nvmlDeviceGetUtilizationRates)
    milliwatts = _ask(handle, pynvml.nvmlDeviceGetPowerUsage)
    # Each of these pairs has the newer call first.
    celsius = _ask(handle, _temperature, _older_temperature)
    reasons = _ask(
        handle,
        pynvml.nvmlDeviceGetCurrentClocksEventReasons,
        pynvml.nvmlDeviceGetCurrentClocksThrottleReasons,
    )
    return Sensors(
        rates.gpu / 100 if rates and rates.gpu <= 100 else None,
        rates.memory / 100 if rates and rates.memory <= 100 else None,
        milliwatts / 1000 if milliwatts is not None and milliwatts <= _MOST_MILLIWATTS else None,
        celsius if celsius is not None and abs(celsius) <= _MOST_CELSIUS else None,
        None if reasons is None else frozenset(name for name, mask in _SLOWDOWNS.items() if reasons & mask),
    )


def processes(handle: Any) -> dict[int, int] | None:
    """Bytes by PID."""
    listed = _ask(handle, pynvml.nvmlDeviceGetComputeRunningProcesses)
    if listed is None:
        return None
    listed += _ask(handle, pynvml.nvmlDeviceGetGraphicsRunningProcesses) or []
    listed += _ask(handle, pynvml.nvmlDeviceGetMPSComputeRunningProcesses) or []
    return {process.pid: process.usedGpuMemory or 0 for process in listed}


def examine_error(error: pynvml.NVMLError) -> Examination:
    """Most errors say nothing of the hardware."""
    return (
        Examination(f"it does not answer: {error}") if error.value in _LOST else Examination(complete=False)
    )


def examine(handle: Any) -> Examination:
    """These marks last until a reset, so they also show a fault whose Xid came while nobody listened."""
    answers, complete = [], True
    for question in (_uncorrected_errors, _remapping_failed, _recovery_action):
        try:
            answers.append(question(handle))
        except pynvml.NVMLError as error:
            if error.value in _LOST:
                return examine_error(error)
            answers.append(None)
            complete &= error.value in _ABSENT
    errors, remapping_failed, action = answers
    if remapping_failed:
        return Examination("it could not retire a bad row of memory")
    if errors:
        return Examination(f"it has had uncorrectable memory errors ({errors})")
    if action:
        return Examination(f"the driver asks for a {'reboot' if action in _REBOOTS else 'reset'}")
    return Examination(complete=complete, vouches=action is not None)


def _ask(handle: Any, *calls: Callable[[Any], Any]) -> Any:
    for call in calls:
        with contextlib.suppress(pynvml.NVMLError):
            return call(handle)
    return None


def _temperature(handle: Any) -> Any:
    return pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU)


def _older_temperature(handle: Any) -> Any:
    return pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)


def _uncorrected_errors(handle: Any) -> Any:
    kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, pynvml.NVML_VOLATILE_ECC)


def _remapping_failed(handle: Any) -> Any:
    return pynvml.nvmlDeviceGetRemappedRows(handle)[3]


def _recovery_action(handle: Any) -> Any:
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    # A driver that is older than the field may refuse it in any way.
    return field.value.uiVal if field.nvmlReturn == pynvml.NVML_SUCCESS else None
