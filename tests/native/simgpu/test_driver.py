"""How programs find the driver, its functions and its cards."""

import ctypes
import os
import re
import uuid
from importlib.metadata import distribution

import pynvml as nvml
from cuda.bindings import driver as cu

from tests.native.simgpu.children import in_child
from tests.native.simgpu.client import error, in_thread, ok, open_context

LEGACY, PER_THREAD = 1, 2
NOT_FOUND, VERSION_TOO_LOW = 1, 2


def look_up(name, version, flags=0):
    """The result, the pointer and the status."""
    pointer, status = ctypes.c_void_p(1), ctypes.c_int(-1)
    result = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2(
        name.encode(), ctypes.byref(pointer), version, ctypes.c_uint64(flags), ctypes.byref(status)
    )
    return result, pointer.value, status.value


def exported(symbol):
    function = getattr(ctypes.CDLL("libcuda.so.1"), symbol, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def abi_versions():
    """For each function in NVIDIA's typedefs, the CUDA version of each of its ABIs, oldest first."""
    header = next(f for f in distribution("nvidia-cuda-runtime").files if f.name == "cudaTypedefs.h")
    versions = {}
    for name, version in re.findall(r"\*PFN_(cu[A-Za-z0-9]+)_v(\d+)\)", header.read_text()):
        versions.setdefault(name, set()).add(int(version))
    return {name: sorted(each) for name, each in versions.items()}


@in_child
def test_every_version_of_a_known_name_resolves_to_the_export_of_that_abi_or_its_twin(machine):
    found = []
    for name, versions in abi_versions().items():
        for index, version in enumerate(versions):
            symbol = f"{name}_v{index + 1}" if index else name
            # This also fails if a newer ABI is missing, so that an older one would be given in its place.
            assert look_up(name, version)[1] == look_up(name, version, LEGACY)[1] == exported(symbol)
            if twin := exported(f"{symbol}_ptsz") or exported(f"{symbol}_ptds"):
                assert look_up(name, max(version, 7000), PER_THREAD)[1] == twin
            else:
                assert look_up(name, version, PER_THREAD)[1] == exported(symbol)
            found += filter(None, [exported(symbol), twin])
    assert len(set(found)) == len(found) > 200


@in_child
def test_a_failed_look_up_says_why(machine):
    assert look_up("", 12000) == look_up("cuMemAlloc_v2", 12000) == (0, None, NOT_FOUND)
    assert look_up("cuMemAllocAsync", 11010) == (0, None, VERSION_TOO_LOW)
    assert look_up("cuInit", ok(cu.cuDriverGetVersion()) + 10)[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE
    first_form = ctypes.CDLL("libcuda.so.1").cuGetProcAddress
    result = first_form(b"cuNothing", ctypes.byref(ctypes.c_void_p()), 11030, ctypes.c_uint64())
    assert ok(cu.cuGetErrorName(cu.CUresult(result))) == b"CUDA_ERROR_NOT_FOUND"


def cards_in_view():
    """As CUDA sees them, then as NVML does."""
    nvml.nvmlInit()
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    by_nvml = [nvml.nvmlDeviceGetUUID(handle) for handle in handles]
    if (result := error(cu.cuInit(0))) != "SUCCESS":
        return result, by_nvml
    devices = range(ok(cu.cuDeviceGetCount()))
    return [f"GPU-{uuid.UUID(bytes=ok(cu.cuDeviceGetUuid(device)).bytes)}" for device in devices], by_nvml


def test_cuda_visible_devices_chooses_and_reorders_for_cuda_but_not_for_nvml(machine, start):
    first, second = machine.uuids
    cases = {"1,0": [second, first], second[:12]: [second], "0,7,1": [first], "": "NO_DEVICE"}
    children = {setting: start(CUDA_VISIBLE_DEVICES=setting) for setting in cases}
    for setting, expected in cases.items():
        assert children[setting].call(cards_in_view) == (expected, machine.uuids)


def test_a_card_without_its_device_file_is_out_of_sight(machine, start):
    (machine.root / "dev/nvidia0").unlink()
    assert start().call(cards_in_view) == (machine.uuids[1:], machine.uuids[1:])


@in_child
def test_a_file_that_is_no_ledger_means_no_driver(machine):
    os.truncate(machine.root / "dev/nvidiactl", 4096)
    assert error(cu.cuInit(0)) == "NO_DEVICE"
    assert ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == nvml.NVML_ERROR_DRIVER_NOT_LOADED


@in_child
def test_each_thread_has_its_own_stack_of_contexts(machine):
    assert error(cu.cuCtxGetCurrent()) == "NOT_INITIALIZED"
    open_context(0)
    upper = ok(cu.cuCtxCreate(None, 0, 1))
    assert int(in_thread(lambda: ok(cu.cuCtxPopCurrent()))) == int(upper)
    assert int(ok(cu.cuCtxGetDevice())) == 1

    in_thread(lambda: ok(cu.cuCtxDestroy(upper)))
    assert error(cu.cuCtxGetDevice()) == "CONTEXT_IS_DESTROYED"
    ok(cu.cuCtxPopCurrent())
    assert int(ok(cu.cuCtxGetDevice())) == 0
