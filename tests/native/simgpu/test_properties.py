"""What clients ask about a card and a kernel before they launch."""

import ctypes

from cuda.bindings import driver as cu

from fairslice.sim.machine import Machine
from tests.native.simgpu.children import in_child
from tests.native.simgpu.client import error, kernel, ok, open_context

Device, Function = cu.CUdevice_attribute, cu.CUfunction_attribute
KIB = 1024


@in_child
def test_a_card_is_found_by_each_form_of_its_bus_id_and_tells_its_capability(machine: Machine) -> None:
    ok(cu.cuInit(0))
    whole = ok(cu.cuDeviceGetPCIBusId(13, 1)).rstrip(b"\0 ")
    assert [int(ok(cu.cuDeviceGetByPCIBusId(form))) for form in (whole, whole[:-2], whole[5:])] == [1] * 3
    assert error(cu.cuDeviceGetByPCIBusId(b"0000:7f:00.0")) == "INVALID_DEVICE"
    assert error(cu.cuDeviceGetByPCIBusId(b"card")) == "INVALID_VALUE"

    major, minor = ctypes.c_int(-1), ctypes.c_int(-1)
    assert (
        ctypes.CDLL("libcuda.so.1").cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 1)
        == 0
    )
    assert (major.value, minor.value) == (9, 0)


@in_child
def test_occupancy_is_bounded_by_blocks_by_warps_and_by_shared_memory(machine: Machine) -> None:
    open_context()

    def blocks(threads: int, shared_bytes: int = 0) -> int:
        return ok(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(kernel(b"any"), threads, shared_bytes))

    def best(shared_bytes: int, limit: int) -> tuple[int, int]:
        return ok(cu.cuOccupancyMaxPotentialBlockSize(kernel(b"any"), 0, shared_bytes, limit))

    assert [blocks(32), blocks(129), blocks(1024), blocks(32, 30 * KIB), blocks(1025)] == [24, 9, 1, 3, 0]
    assert [best(0, 0), best(0, 300), best(60 * KIB, 0)] == [(200, 768), (600, 256), (100, 1024)]


@in_child
def test_a_function_may_ask_for_no_more_shared_memory_than_the_card_offers(machine: Machine) -> None:
    open_context()
    most = ok(cu.cuDeviceGetAttribute(Device.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 0))
    size = Function.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    settings = [(size, most), (size, most + 1), (Function.CU_FUNC_ATTRIBUTE_NUM_REGS, 1)]

    results = [error(cu.cuFuncSetAttribute(kernel(b"any"), *setting)) for setting in settings]

    assert results == ["SUCCESS", "INVALID_VALUE", "INVALID_VALUE"]
