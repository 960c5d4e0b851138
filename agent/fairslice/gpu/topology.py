"""NVLink, PCIe and NUMA, as NVML tells them. What it will not say counts as no link."""

import contextlib
import ctypes
import uuid
from collections.abc import Mapping
from typing import Any

import pynvml

from fairslice.core.devices.links import Links, groups_of

_NUMA_WORDS = 16


def links_of(handles: Mapping[int, Any]) -> dict[int, Links]:
    """Both are by index."""

    def have_nvlink(first: int, second: int) -> bool:
        with contextlib.suppress(pynvml.NVMLError):
            status = pynvml.nvmlDeviceGetP2PStatus(
                handles[first], handles[second], pynvml.NVML_P2P_CAPS_INDEX_NVLINK
            )
            return bool(status == pynvml.NVML_P2P_STATUS_OK)
        return False

    def share_a_switch(first: int, second: int) -> bool:
        with contextlib.suppress(pynvml.NVMLError):
            level = pynvml.nvmlDeviceGetTopologyCommonAncestor(handles[first], handles[second])
            return bool(level <= pynvml.NVML_TOPOLOGY_MULTIPLE)
        return False

    nvlink, pcie = groups_of(handles, have_nvlink), groups_of(handles, share_a_switch)
    return {
        index: Links(
            nvlink_group=nvlink.get(index),
            pcie_group=pcie.get(index),
            numa_node=_numa_node(handle),
            nvlink_domain=_domain(handle),
        )
        for index, handle in handles.items()
    }


def _numa_node(handle: Any) -> int | None:
    """Of the host's memory that is nearest. Where several are, the first is the processors'."""
    with contextlib.suppress(pynvml.NVMLError):
        words = pynvml.nvmlDeviceGetMemoryAffinity(handle, _NUMA_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE)
        if mask := int.from_bytes(bytes(words), "little"):
            return (mask & -mask).bit_length() - 1
    return None


def _domain(handle: Any) -> str | None:
    """A cluster UUID of zeros means switches that join one machine's GPUs alone."""
    fabric = pynvml.c_nvmlGpuFabricInfo_v2_t()
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(fabric))
        if (
            fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
            and not fabric.status
            and any(fabric.clusterUuid)
        ):
            return f"{uuid.UUID(bytes=bytes(fabric.clusterUuid))}.{fabric.cliqueId}"
    return None
