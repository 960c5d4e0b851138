"""NVML, as the agent needs it. Any call here may hang: the agent makes them in a process of their own."""

import contextlib
import ctypes
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from fairslice.core.devices.gpus import INTEGRATED_FRACTION, Gpu, Instance, Sensors
from fairslice.core.devices.health import Examination
from fairslice.core.devices.links import Links
from fairslice.core.units import SLICE_BYTES, format_bytes
from fairslice.gpu import host_memory, mig, readings, topology
from fairslice.gpu.driver_files import DriverError, DriverMismatchError

log = logging.getLogger(__name__)


class GpuError(Exception):
    """A card cannot be used. The message says why."""

    def __init__(self, message: str, error: pynvml.NVMLError | None = None) -> None:
        super().__init__(f"{message}: {error}" if error else message)
        self.examination = readings.examine_error(error) if error else None


class Nvml:
    def __init__(self, library: Path | None, integrated_fraction: float = INTEGRATED_FRACTION) -> None:
        try:
            if library:
                # pynvml asks for the library by name, and is given the copy that is already loaded.
                ctypes.CDLL(str(library))
            pynvml.nvmlInit()
            self.driver_version = str(pynvml.nvmlSystemGetDriverVersion())
            self._count = int(pynvml.nvmlDeviceGetCount())
        except (OSError, pynvml.NVMLError) as error:
            mismatched = isinstance(error, pynvml.NVMLError_LibRmVersionMismatch)
            raise (DriverMismatchError if mismatched else DriverError)(
                f"no NVIDIA driver: NVML did not start ({error}). Install the driver and let this process "
                "see it, or try a simulated GPU with --simulate 1x16Gi"
            ) from None
        self._handles: dict[str, Any] = {}  # of whole cards
        self._instances: dict[str, tuple[Any, Instance]] = {}
        self._events: Any = None
        self._integrated_fraction = integrated_fraction
        self._integrated_count = 1  # of the GPUs that divide the host's memory

    def count(self) -> int:
        """The last that NVML has told."""
        with contextlib.suppress(pynvml.NVMLError):
            self._count = int(pynvml.nvmlDeviceGetCount())
        return self._count

    def uuid(self, index: int) -> str:
        try:
            return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            raise GpuError("NVML cannot open it", error) from None

    def model(self, uuid: str) -> str | None:
        with contextlib.suppress(pynvml.NVMLError):
            return str(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByUUID(uuid)))
        return None

    def adopt(self, index: int, uuid: str) -> Gpu:
        """Describes a card, and begins to listen for its Xids."""
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            if mig.is_partitioned(handle):
                raise GpuError("MIG is on: set `mig: true` to share its instances")
            minor, model = pynvml.nvmlDeviceGetMinorNumber(handle), pynvml.nvmlDeviceGetName(handle)
        except pynvml.NVMLError as error:
            raise GpuError("NVML cannot describe it", error) from None
        if _is_integrated(handle):
            card = Gpu(uuid, index, minor, model, self._part_of_host_bytes(), integrated=True)
        else:
            usable_bytes, used_bytes = _memory(handle)
            card = Gpu(uuid, index, minor, model, usable_bytes, used_bytes=used_bytes)
            card = replace(card, numa_node=_numa_node(handle))
        if card.usable_bytes < SLICE_BYTES:
            raise GpuError(f"its {format_bytes(card.usable_bytes)} of memory is less than one slice")
        self._listen(index, uuid, handle)
        return card

    def _part_of_host_bytes(self) -> int:
        if (total_bytes := host_memory.total_bytes()) is None:
            raise GpuError("it has no memory of its own, and the host's cannot be read from /proc/meminfo")
        count = 0
        for index in range(self.count()):
            with contextlib.suppress(pynvml.NVMLError):
                count += _is_integrated(pynvml.nvmlDeviceGetHandleByIndex(index))
        self._integrated_count = max(count, 1)
        return int(total_bytes * self._integrated_fraction) // self._integrated_count

    def adopt_instances(self, index: int, uuid: str) -> list[Gpu] | None:
        """The same for the MIG instances that a card has now. None if MIG is off."""
        cards, instances = [], {}
        try:
            parent = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            if not mig.is_partitioned(parent):
                return None
            minor = pynvml.nvmlDeviceGetMinorNumber(parent)
            for handle, instance in mig.instances(parent, uuid):
                own, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
                cards.append(Gpu(own, index, minor, model, _memory(handle)[0], instance=instance))
                instances[own] = handle, instance
        except pynvml.NVMLError as error:
            raise GpuError("NVML cannot describe its MIG instances", error) from None
        others = {own: each for own, each in self._instances.items() if each[1].parent != uuid}
        self._instances = others | instances
        if uuid not in self._handles:
            self._listen(index, uuid, parent)
        return cards

    def _listen(self, index: int, uuid: str, handle: Any) -> None:
        self._handles[uuid] = handle
        try:
            self._events = self._events or pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
        except pynvml.NVMLError as error:
            log.warning(
                "GPU %d cannot report Xids, so only its lasting faults will be noticed: %s", index, error
            )

    def links(self, cards: Iterable[Gpu]) -> dict[int, Links]:
        """By index, of those that are whole."""
        return topology.links_of(
            {card.index: self._handles[card.uuid] for card in cards if not card.instance}
        )

    def sample(self, card: Gpu, xids: Mapping[int, int]) -> Gpu:
        handle = self._instances[card.uuid][0] if card.instance else self._handles[card.uuid]
        try:
            _, used_bytes = _memory(handle)
        except GpuError:
            used_bytes = None
        sensors, processes = readings.sensors(self._handles[card.whole_uuid]), readings.processes(handle)
        if card.instance:  # the other readings are sums over the whole card
            sensors = Sensors(temperature_celsius=sensors.temperature_celsius, slowdowns=sensors.slowdowns)
        if card.integrated and processes is not None:
            used_bytes = sum(processes.values())
        card = replace(card, used_bytes=used_bytes, sensors=sensors, processes=processes, xids=xids)
        return card.less_host(self._taken_by_host_bytes(card))

    def _taken_by_host_bytes(self, card: Gpu) -> int:
        if card.numa_node is not None:
            return host_memory.held_on_node_bytes(card.numa_node) or 0
        if card.integrated and (available_bytes := host_memory.available_bytes()) is not None:
            return card.usable_bytes - (card.used_bytes or 0) - available_bytes // self._integrated_count
        return 0

    def is_at_rest(self, sampled: Gpu) -> bool:
        """Whether it was idle when it was sampled and still is, with the same memory in use."""
        if sampled.xids or sampled.sensors.busy_ratio != 0 or sampled.processes is None:
            return False
        handle = self._handles[sampled.uuid]
        with contextlib.suppress(GpuError, pynvml.NVMLError):
            return (
                _memory(handle)[1] == sampled.used_bytes
                and not pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            )
        return False

    def examine(self, uuid: str) -> Examination:
        """Of a whole card. What needs a reset concerns each of its MIG instances."""
        return readings.examine(self._handles[uuid])

    def limit_cgroup(self, uuid: str, folder: Path, limit_bytes: int) -> None:
        if uuid not in self._handles:
            return
        # A soft limit would be a reservation, which outlives the cgroup unless it is cleared in time.
        limits = pynvml.c_nvmlSetMemoryLimits_v1_t(bytes(folder), 0, limit_bytes)
        try:
            pynvml.nvmlDeviceSetMemoryLimits_v1(self._handles[uuid], limits)
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
            pass  # a driver before 615
        except pynvml.NVMLError as error:
            log.warning("the driver refused a memory limit for %s: %s", folder, error)

    def gather_xids(self, duration_s: float) -> dict[str, Counter[int]]:
        """By GPU, how often each Xid comes in this time."""
        xids: dict[str, Counter[int]] = defaultdict(Counter)
        deadline_s = time.monotonic() + duration_s
        while self._events and (left_ms := int((deadline_s - time.monotonic()) * 1000)) > 0:
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, left_ms)
            except pynvml.NVMLError:
                break  # a time-out, which may come early, or a lost card, which an examination finds
            # By address: a card that has just fallen off the bus will not tell its UUID.
            for uuid, handle in self._handles.items():
                if _address(handle) == _address(event.device):
                    for struck in self._struck(uuid, event.gpuInstanceId):
                        xids[struck][int(event.eventData)] += 1
        time.sleep(max(0.0, deadline_s - time.monotonic()))
        return xids

    def _struck(self, uuid: str, gpu_instance: int) -> list[str]:
        """An Xid that names no instance of ours is taken for the whole card's."""
        ids = {own: each.gpu_instance for own, (_, each) in self._instances.items() if each.parent == uuid}
        return [own for own in ids if ids[own] == gpu_instance] or list(ids) or [uuid]


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _is_integrated(handle: Any) -> bool:
    """NVML's header gives this answer to a GPU that has no memory of its own, such as GB10."""
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError as error:
        return isinstance(error, pynvml.NVMLError_NotSupported)
    return False


def _numa_node(handle: Any) -> int | None:
    """Only a GPU whose memory is itself a NUMA node has one, as GH200 and GB200 have by default."""
    with contextlib.suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetNumaNodeId(handle))
    return None


def _memory(handle: Any) -> tuple[int, int]:
    """Usable bytes and used bytes, both without the driver's reserve."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError_FunctionNotFound:
        raise GpuError("the driver does not tell how much memory it keeps: use 510 or later") from None
    except pynvml.NVMLError as error:
        raise GpuError("NVML cannot read its memory", error) from None
    usable_bytes = max(0, memory.total - memory.reserved)
    # Not `used`: NVIDIA's header says both that it does and that it does not include the reserve.
    return usable_bytes, max(0, usable_bytes - memory.free)
