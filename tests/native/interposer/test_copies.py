"""The quota and the gate hold through every copy of the driver's libraries, however it was loaded."""

import ctypes
import os
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest

from fairslice.core.units import GIB, MIB
from hack.bench.quota import close, copy_library, enter, fill, probe
from tests.native.interposer.rig import QUOTA_BYTES, ROOM_BYTES
from tests.native.simgpu.client import CONTEXT_BYTES, MS

MAX_COPIES = 8
NOT_PERMITTED = 800
NVML = "libnvidia-ml.so.1"
NEW_NAMESPACE = -1


@pytest.fixture
def copies(host, tmp_path):
    def copies(count, *names):
        return [str(copy_library(host.machine, tmp_path / str(each), *names)) for each in range(count)]

    return copies


def is_loaded(path):
    return str(path) in Path("/proc/self/maps").read_text()


def held_bytes(machine, gpu=0):
    return sum(each.memory_bytes for each in machine.snapshot(gpu).processes if each.pid == os.getpid())


def probe_then_fill(machine, probed, used):
    for path in probed:
        probe(path)
        assert not is_loaded(path)
    return fill(enter(ctypes.CDLL(used))), held_bytes(machine)


def test_a_copy_that_was_probed_is_unloaded_and_the_next_is_held_to_the_quota(tenant, copies):
    first, second = copies(2)
    for used in (second, first, "libcuda.so.1"):
        assert tenant.run(probe_then_fill, [first], used) == (ROOM_BYTES, QUOTA_BYTES)


def test_any_number_of_copies_may_be_probed_one_after_another(tenant, copies):
    *probed, used = copies(2 * MAX_COPIES)
    assert tenant.run(probe_then_fill, probed, used) == (ROOM_BYTES, QUOTA_BYTES)


@pytest.mark.parametrize("soname", [b"libcuda.so.1", b"libmine.so.1"])
def test_a_copy_under_another_name_is_held_to_the_quota(tenant, copies, soname):
    (path,) = map(Path, copies(1, "libcuda.so.1", "bundled.so"))
    path.write_bytes(path.read_bytes().replace(b"libcuda.so.1\0", soname + b"\0"))
    assert tenant.run(probe_then_fill, [], str(path)) == (ROOM_BYTES, QUOTA_BYTES)


def take(driver, size_bytes):
    pointer = c_uint64()
    assert driver.cuMemAlloc_v2(byref(pointer), c_size_t(size_bytes)) == 0
    return pointer


def use_two_at_once(machine, paths):
    first, second = (enter(ctypes.CDLL(path)) for path in paths)
    blocks = take(first, GIB), take(second, 4 * MIB)  # the copies may well give the same address
    assert fill(first) + fill(second) == ROOM_BYTES - CONTEXT_BYTES - GIB - 4 * MIB
    assert second.cuMemFree_v2(blocks[1]) == 0
    assert fill(first) == 4 * MIB
    assert second.cuDevicePrimaryCtxRelease_v2(0) == 0
    assert fill(first) == CONTEXT_BYTES
    assert held_bytes(machine) == QUOTA_BYTES


def test_two_copies_at_once_share_one_quota_and_each_frees_only_its_own(tenant, copies):
    tenant.run(use_two_at_once, copies(2))


def look_up_through_each(machine, paths):
    drivers, allocators = [enter(ctypes.CDLL(path)) for path in paths], [c_void_p() for _ in paths]
    for driver, function in zip(drivers, allocators, strict=True):
        assert driver.cuGetProcAddress_v2(b"cuMemAlloc", byref(function), 13000, c_uint64(0), None) == 0
    signature, pointer = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_size_t), c_uint64()
    for driver, function in zip(drivers, allocators, strict=True):
        assert signature(function.value)(byref(pointer), QUOTA_BYTES) != 0
        assert signature(function.value)(byref(pointer), GIB) == 0
        assert driver.cuMemFree_v2(pointer) == 0


def test_each_copy_s_own_look_up_function_gives_hooks_that_lead_back_to_it(tenant, copies):
    tenant.run(look_up_through_each, copies(2))


def probe_with_other_cards_in_sight(machine, path):
    probe(path)
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    driver = ctypes.CDLL(path)
    return driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(byref(c_void_p()), 0)


def test_what_a_device_number_meant_to_one_copy_is_not_believed_of_the_next(tenant, copies):
    assert tenant.run(probe_with_other_cards_in_sight, *copies(1)) == (0, NOT_PERMITTED)


def close_with_a_context(machine, path):
    close(enter(ctypes.CDLL(path)))
    return is_loaded(path)


def test_a_copy_that_has_made_a_context_stays_loaded(tenant, copies):
    assert tenant.run(close_with_a_context, *copies(1))


def open_all(machine, paths):
    drivers = [ctypes.CDLL(path) for path in paths]
    return [(each.cuInit(0), each.cuDeviceTotalMem_v2(byref(c_size_t()), 0)) for each in drivers]


def test_a_copy_beyond_the_limit_is_refused(tenant, copies):
    assert tenant.run(open_all, copies(MAX_COPIES + 1)) == [(0, 0)] * MAX_COPIES + [(NOT_PERMITTED,) * 2]


def open_apart(path):
    dlmopen = ctypes.CDLL(None).dlmopen
    dlmopen.restype = c_void_p
    return ctypes.CDLL(path, handle=dlmopen(ctypes.c_long(NEW_NAMESPACE), path.encode(), os.RTLD_NOW))


def fill_in_a_namespace(machine, path):
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    return fill(enter(open_apart(path)))


def test_a_copy_in_a_namespace_of_its_own_is_held_to_the_quota(tenant, copies):
    assert tenant.run(fill_in_a_namespace, *copies(1)) == ROOM_BYTES


def test_a_copy_that_passes_its_calls_on_to_another_is_charged_once(tenant, copies, build):
    (inner,) = copies(1, "libcuda.so.1", "inner.so")
    outer = build("forwarder", "-shared", "-Wl,-soname,libcuda.so.1", f'-DINNER="{inner}"')
    assert tenant.run(probe_then_fill, [], outer) == (ROOM_BYTES, QUOTA_BYTES)


def busy_part(machine, probed, paths):
    """Of the time that 200 ms of kernels take through the last copy, with the others open beside it."""
    probe(probed)
    driver = [enter(ctypes.CDLL(path)) for path in paths][-1]
    module, spin, duration_ns = c_void_p(), c_void_p(), c_uint64(MS)
    assert driver.cuModuleLoadData(byref(module), b"any") == 0
    assert driver.cuModuleGetFunction(byref(spin), module, b"spin") == 0
    values, began_s = (c_void_p * 1)(ctypes.addressof(duration_ns)), time.monotonic()
    for _ in range(200):
        assert driver.cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, None, values, None) == 0
    assert driver.cuCtxSynchronize() == 0
    return 0.2 / (time.monotonic() - began_s)


def test_launches_through_a_second_copy_keep_to_the_time_limit(admit, copies):
    first, second = copies(2)
    assert admit("--memory 2Gi --gpu 0 --time-limit 0.2").run(busy_part, first, [second]) < 0.3


def total_by_nvml(nvml):
    card, memory = c_void_p(), (c_uint64 * 3)()
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(card)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo(card, memory) == 0
    return memory[0]


def totals_by_each(machine, paths):
    first = ctypes.CDLL(paths[0])
    totals = [total_by_nvml(first)]
    assert first.nvmlShutdown() == 0
    close(first)
    assert not is_loaded(paths[0])
    return totals + [total_by_nvml(nvml) for nvml in [ctypes.CDLL(path) for path in (NVML, *paths)]]


def test_every_copy_of_nvml_shows_the_quota(tenant, copies):
    assert tenant.run(totals_by_each, copies(2, NVML, "monitor.so")) == [QUOTA_BYTES] * 4
