"""Readings of one card for `fairslice doctor`. Nothing here changes the card."""

import ctypes
from pathlib import Path

import pynvml

from fairslice.core.errors import InputError
from fairslice.gpu import host_memory
from fairslice.gpu.nvml import GpuError, Nvml


class Survey:
    def __init__(self, library: Path | None, index: int) -> None:
        nvml = Nvml(library)
        if index >= nvml.count():
            raise InputError(f"there is no GPU {index}: this machine has {nvml.count()}, numbered from 0")
        try:
            self.card = nvml.adopt(index, nvml.uuid(index))
        except GpuError as error:
            raise InputError(f"GPU {index} cannot be shared, as {error}. Choose another") from None
        self.driver_version = nvml.driver_version
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(self.card.uuid)

    def free_bytes(self) -> int:
        if self.card.integrated:
            return host_memory.available_bytes() or 0
        return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).free)

    def processes(self) -> dict[int, int | None]:
        """The bytes that each compute process holds, where NVML tells, by the PID that it gives."""
        try:
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except pynvml.NVMLError:
            return {}
        return {process.pid: process.usedGpuMemory for process in listed}

    def offers_cgroup_limits(self, cgroup: Path) -> bool:
        if not hasattr(pynvml, "nvmlDeviceGetMemoryLimits_v1"):
            return False
        try:
            limits = pynvml.c_nvmlGetMemoryLimits_v1_t(ctypes.c_char_p(bytes(cgroup)))
            pynvml.nvmlDeviceGetMemoryLimits_v1(self._handle, limits)
        except pynvml.NVMLError as error:
            return bool(error.value == pynvml.NVML_ERROR_NOT_FOUND)  # offered, but none is set
        return True
