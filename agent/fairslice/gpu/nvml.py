"""NVML, as the agent needs it. Any call here may hang: keep them off the event loop."""

import contextlib
import ctypes
import logging
import time
from pathlib import Path
from typing import Any

import pynvml

from fairslice.core.cards import Card
from fairslice.core.errors import InputError
from fairslice.core.units import SLICE_BYTES, format_bytes

log = logging.getLogger(__name__)


class CardError(Exception):
    """A card cannot be used. The message says why."""


class Nvml:
    def __init__(self, library: Path | None) -> None:
        try:
            if library:
                # pynvml asks for the library by name, and is given the copy that is already loaded.
                ctypes.CDLL(str(library))
            pynvml.nvmlInit()
            self.driver_version = str(pynvml.nvmlSystemGetDriverVersion())
        except (OSError, pynvml.NVMLError) as error:
            raise InputError(
                f"no NVIDIA driver: NVML did not start ({error}). Install the driver and let this process "
                "see it, or try a simulated GPU with --simulate 1x16Gi"
            ) from None
        self._handles: dict[str, Any] = {}
        self._events: Any = None

    def count(self) -> int:
        try:
            return int(pynvml.nvmlDeviceGetCount())
        except pynvml.NVMLError as error:
            log.warning("NVML cannot count the GPUs: %s", error)
            return 0

    def uuid(self, index: int) -> str:
        try:
            return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            raise CardError(f"NVML cannot open it: {error}") from None

    def adopt(self, index: int, uuid: str) -> Card:
        """Describes a card, and begins to listen for its Xids."""
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            if _is_partitioned(handle):
                raise CardError("MIG is on, and MIG instances are not shared")
            minor, model = pynvml.nvmlDeviceGetMinorNumber(handle), pynvml.nvmlDeviceGetName(handle)
        except pynvml.NVMLError as error:
            raise CardError(f"NVML cannot describe it: {error}") from None
        usable_bytes, used_bytes = _memory(handle)
        if usable_bytes < SLICE_BYTES:
            raise CardError(f"its {format_bytes(usable_bytes)} of memory is less than one slice")
        self._handles[uuid] = handle
        try:
            self._events = self._events or pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
        except pynvml.NVMLError as error:
            log.warning("GPU %d cannot report Xids, so only its loss will be noticed: %s", index, error)
        return Card(uuid, index, minor, model, usable_bytes, used_bytes=used_bytes)

    def sample(self, uuid: str) -> tuple[int, float]:
        """Bytes in use, and the part of the recent past in which a kernel ran."""
        handle = self._handles[uuid]
        _, used_bytes = _memory(handle)
        try:
            return used_bytes, min(1.0, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        except pynvml.NVMLError:
            return used_bytes, 0.0

    def processes(self, uuid: str) -> dict[int, int] | None:
        """Bytes by PID, or None if NVML will not say."""
        handle = self._handles[uuid]
        try:
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except pynvml.NVMLError:
            return None
        with contextlib.suppress(pynvml.NVMLError):
            listed += pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory or 0 for process in listed}

    def limit_cgroup(self, uuid: str, folder: Path, limit_bytes: int) -> None:
        # A soft limit would be a reservation, which outlives the cgroup unless it is cleared in time.
        limits = pynvml.c_nvmlSetMemoryLimits_v1_t(bytes(folder), 0, limit_bytes)
        try:
            pynvml.nvmlDeviceSetMemoryLimits_v1(self._handles[uuid], limits)
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
            pass  # a driver before 615
        except pynvml.NVMLError as error:
            log.warning("the driver refused a memory limit for %s: %s", folder, error)

    def wait_for_xid(self, timeout_s: float) -> tuple[str, int] | None:
        deadline_s = time.monotonic() + timeout_s
        try:
            if self._events:
                event = pynvml.nvmlEventSetWait_v2(self._events, int(timeout_s * 1000))
                # By address: a card that has just fallen off the bus will not tell its UUID.
                for uuid, handle in self._handles.items():
                    if _address(handle) == _address(event.device):
                        return uuid, int(event.eventData)
        except pynvml.NVMLError:
            pass  # a time-out, which may come early, or a lost card, which `sample` reports
        time.sleep(max(0.0, deadline_s - time.monotonic()))
        return None


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _is_partitioned(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return False


def _memory(handle: Any) -> tuple[int, int]:
    """Usable bytes and used bytes, both without the driver's reserve."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError_FunctionNotFound:
        raise CardError("the driver does not tell how much memory it keeps: use 510 or later") from None
    except pynvml.NVMLError as error:
        raise CardError(f"NVML cannot read its memory: {error}") from None
    usable_bytes = max(0, memory.total - memory.reserved)
    # Not `used`: NVIDIA's header says both that it does and that it does not include the reserve.
    return usable_bytes, max(0, usable_bytes - memory.free)
