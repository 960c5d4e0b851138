"""What the driver says about an address, and how another card or another process reaches it."""

import ctypes
from collections.abc import Callable

from cuda.bindings import driver as cu

from fairslice.core.units import MIB
from fairslice.sim.machine import Machine
from tests.native.simgpu.children import Child, in_child
from tests.native.simgpu.client import CONTEXT_BYTES, error, ok, open_context

LAZY_PEER_ACCESS = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS


def ask(name: str, address: int) -> tuple[cu.CUresult, object]:
    return cu.cuPointerGetAttribute(getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"), address)


def attributes(address: int, *names: str) -> list[int]:
    return [int(ok(ask(name, address))) for name in names]


@in_child
def test_an_address_tells_its_allocation_its_card_and_its_kind(machine: Machine) -> None:
    open_context(1)
    context = int(ok(cu.cuCtxGetCurrent()))
    plain, host = int(ok(cu.cuMemAlloc(3 * MIB))), int(ok(cu.cuMemAllocHost(MIB)))
    managed = int(ok(cu.cuMemAllocManaged(MIB, cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)))

    assert attributes(plain + 5, "RANGE_START_ADDR", "RANGE_SIZE", "CONTEXT") == [plain, 3 * MIB, context]
    kind = ("MEMORY_TYPE", "DEVICE_ORDINAL", "IS_MANAGED", "IS_LEGACY_CUDA_IPC_CAPABLE")
    assert [attributes(each, *kind) for each in (plain, host, managed)] == [
        [2, 1, 0, 1],
        [1, 1, 0, 0],
        [2, 1, 1, 0],
    ]
    assert attributes(host + 5, "HOST_POINTER", "DEVICE_POINTER") == [host + 5] * 2
    assert error(ask("HOST_POINTER", plain)) == "INVALID_VALUE"

    first_id = attributes(plain, "BUFFER_ID")
    ok(cu.cuMemFree(plain))
    assert error(ask("MEMORY_TYPE", plain)) == "INVALID_VALUE"
    assert int(ok(cu.cuMemAlloc(3 * MIB))) == plain
    assert attributes(plain, "BUFFER_ID") != first_id


@in_child
def test_peer_access_goes_one_way_and_ends_with_either_context(machine: Machine) -> None:
    ok(cu.cuInit(0))
    far = ok(cu.cuCtxCreate(None, 0, 1))
    far_memory = int(ok(cu.cuMemAlloc(MIB)))
    sibling, near = ok(cu.cuCtxCreate(None, 0, 0)), ok(cu.cuCtxCreate(None, 0, 0))
    near_memory = int(ok(cu.cuMemAlloc(MIB)))
    assert [ok(cu.cuDeviceCanAccessPeer(0, peer)) for peer in (0, 1)] == [0, 1]
    assert error(ask("DEVICE_POINTER", far_memory)) == "INVALID_VALUE"

    assert [error(cu.cuCtxEnablePeerAccess(peer, 0)) for peer in (near, sibling, far, far)] == [
        "INVALID_CONTEXT",
        "PEER_ACCESS_UNSUPPORTED",
        "SUCCESS",
        "PEER_ACCESS_ALREADY_ENABLED",
    ]
    assert attributes(far_memory, "DEVICE_POINTER") == [far_memory]
    assert [error(cu.cuCtxDisablePeerAccess(far)) for _ in range(2)] == ["SUCCESS", "PEER_ACCESS_NOT_ENABLED"]

    ok(cu.cuCtxEnablePeerAccess(far, 0))
    ok(cu.cuCtxSetCurrent(far))
    assert error(ask("DEVICE_POINTER", near_memory)) == "INVALID_VALUE"

    open_context(0)
    primary = ok(cu.cuCtxGetCurrent())
    ok(cu.cuCtxEnablePeerAccess(far, 0))
    ok(cu.cuCtxSetCurrent(far))
    ok(cu.cuCtxEnablePeerAccess(primary, 0))
    ok(cu.cuDevicePrimaryCtxReset(0))
    ok(cu.cuDevicePrimaryCtxRetain(0))
    assert error(cu.cuCtxDisablePeerAccess(primary)) == "PEER_ACCESS_NOT_ENABLED"
    ok(cu.cuCtxSetCurrent(primary))
    assert error(cu.cuCtxDisablePeerAccess(far)) == "PEER_ACCESS_NOT_ENABLED"


def export(size_bytes: int) -> bytes:
    open_context()
    handle = ok(cu.cuIpcGetMemHandle(ok(cu.cuMemAlloc(size_bytes))))
    return ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)


def try_open(exported: bytes, device: int = 0) -> tuple[str, int]:
    open_context(device)
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, len(exported))
    reply = cu.cuIpcOpenMemHandle(handle, LAZY_PEER_ACCESS)
    return error(reply), int(reply[1] or 0)


def use_and_close(address: int, size_bytes: int) -> list[str]:
    return [
        error(cu.cuMemsetD8(address, 0, size_bytes)),
        error(cu.cuMemsetD8(address, 0, size_bytes + 1)),
        error(cu.cuMemFree(address)),
        error(cu.cuIpcCloseMemHandle(address)),
    ]


def test_memory_opened_by_another_process_stays_on_its_creators_account(
    machine: Machine, start: Callable[..., Child]
) -> None:
    creator, importer = start(), start()
    handle = creator.call(export, 64 * MIB)

    result, address = importer.call(try_open, handle)

    assert result == "SUCCESS"
    assert importer.call(try_open, handle) == (result, address)
    held = [machine.snapshot().process(each.pid).memory_bytes - CONTEXT_BYTES for each in (creator, importer)]
    assert held == [64 * MIB, 0]
    for _ in range(2):
        assert importer.call(use_and_close, address, 64 * MIB) == [
            "SUCCESS",
            "INVALID_VALUE",
            "INVALID_VALUE",
            "SUCCESS",
        ]
    assert set(importer.call(use_and_close, address, 64 * MIB)) == {"INVALID_VALUE"}


def test_a_handle_opens_only_in_another_process_that_sees_its_card(start: Callable[..., Child]) -> None:
    creator, on_a_peer, elsewhere = start(), start(), start(CUDA_VISIBLE_DEVICES="1")
    handle = creator.call(export, MIB)

    assert creator.call(try_open, handle)[0] == "INVALID_CONTEXT"
    assert elsewhere.call(try_open, handle)[0] == "INVALID_VALUE"
    assert on_a_peer.call(try_open, bytes(len(handle)))[0] == "INVALID_HANDLE"
    result, address = on_a_peer.call(try_open, handle, 1)
    assert (result, on_a_peer.call(attributes, address, "DEVICE_ORDINAL")) == ("SUCCESS", [0])
