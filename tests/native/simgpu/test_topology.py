"""Where NVML says that the cards sit, and NVML's names without a version."""

import ctypes
import os
import struct

import pynvml as nvml

from fairslice.sim.machine import Machine, parse_cards
from tests.native.simgpu.children import Child, in_child
from tests.native.simgpu.client import CONTEXT_BYTES, open_context

UNTOUCHED = b"\xee"


@in_child
def test_the_cards_share_a_host_bridge_and_a_numa_node_and_have_no_nvlink(machine: Machine) -> None:
    nvml.nvmlInit()
    first, second = map(nvml.nvmlDeviceGetHandleByIndex, range(2))

    def nearest(level: int) -> list[str]:
        return list(map(nvml.nvmlDeviceGetUUID, nvml.nvmlDeviceGetTopologyNearestGpus(first, level)))

    assert nvml.nvmlDeviceGetTopologyCommonAncestor(first, second) == nvml.NVML_TOPOLOGY_HOSTBRIDGE
    assert [nearest(nvml.NVML_TOPOLOGY_MULTIPLE), nearest(nvml.NVML_TOPOLOGY_HOSTBRIDGE)] == [
        [],
        machine.uuids[1:],
    ]
    assert list(map(nvml.nvmlDeviceGetUUID, nvml.nvmlSystemGetTopologyGpuSet(0))) == machine.uuids
    assert [nvml.nvmlDeviceOnSameBoard(first, other) for other in (first, second)] == [True, False]
    links = (nvml.NVML_P2P_CAPS_INDEX_WRITE, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
    statuses = [nvml.nvmlDeviceGetP2PStatus(first, second, link) for link in links]
    assert statuses == [nvml.NVML_P2P_STATUS_OK, nvml.NVML_P2P_STATUS_NOT_SUPPORTED]
    assert list(nvml.nvmlDeviceGetMemoryAffinity(second, 2, nvml.NVML_AFFINITY_SCOPE_NODE)) == [1, 0]
    processors = sum(word.bit_count() for word in nvml.nvmlDeviceGetCpuAffinity(second, 64))
    assert processors == os.sysconf("SC_NPROCESSORS_CONF")


@in_child
def test_the_names_without_a_version_fill_only_the_first_versions_of_their_structs(machine: Machine) -> None:
    open_context(1)
    library = ctypes.CDLL("libnvidia-ml.so.1")
    count, card, same_card = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_void_p()
    assert library.nvmlInit() == library.nvmlDeviceGetCount(ctypes.byref(count)) == 0
    assert library.nvmlDeviceGetHandleByIndex(count.value - 1, ctypes.byref(card)) == 0

    pci = ctypes.create_string_buffer(UNTOUCHED * 68, 68)
    assert library.nvmlDeviceGetPciInfo(card, pci) == 0
    assert pci.raw[36:] == UNTOUCHED * 32
    assert library.nvmlDeviceGetHandleByPciBusId(pci.value, ctypes.byref(same_card)) == 0
    assert same_card.value == card.value

    processes, count = ctypes.create_string_buffer(UNTOUCHED * 32, 32), ctypes.c_uint(0)
    list_processes = library.nvmlDeviceGetComputeRunningProcesses
    assert list_processes(card, ctypes.byref(count), None) == nvml.NVML_ERROR_INSUFFICIENT_SIZE
    assert (list_processes(card, ctypes.byref(count), processes), count.value) == (0, 1)
    assert struct.unpack("IQ16s", processes.raw) == (os.getpid(), CONTEXT_BYTES, UNTOUCHED * 16)


def test_a_pairs_links_end_at_each_other_and_a_switchs_at_a_switch(tmp_path) -> None:
    child = Child(Machine.create(tmp_path / "linked", parse_cards("2x16Gi/2,2x16Gi/switch")))
    try:
        child.call(follow_links)
    finally:
        child.kill()


def follow_links() -> None:
    nvml.nvmlInit()
    cards = list(map(nvml.nvmlDeviceGetHandleByIndex, range(4)))
    assert (
        nvml.nvmlDeviceGetNvLinkRemotePciInfo(cards[0], 0).busId == nvml.nvmlDeviceGetPciInfo(cards[1]).busId
    )
    assert all(nvml.nvmlDeviceGetNvLinkState(card, 0) for card in cards)
    kinds = [nvml.nvmlDeviceGetNvLinkRemoteDeviceType(card, 0) for card in cards[1:3]]
    assert kinds == [nvml.NVML_NVLINK_DEVICE_TYPE_GPU, nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH]
    statuses = [
        nvml.nvmlDeviceGetP2PStatus(cards[2], each, nvml.NVML_P2P_CAPS_INDEX_NVLINK) for each in cards[1::2]
    ]
    assert statuses == [nvml.NVML_P2P_STATUS_NOT_SUPPORTED, nvml.NVML_P2P_STATUS_OK]
