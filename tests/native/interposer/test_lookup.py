"""However a program finds the driver it gets the hooks, and a program that never looks gets nothing."""

import ctypes
import subprocess

import pytest

from fairslice.core.units import MIB
from fairslice.sim.machine.ledger import LIBRARIES
from tests.native.interposer.rig import ROOM_BYTES

ROUTES = ["link", "dlsym", "dlsym-default", "dlsym-next", "cuGetProcAddress", "cuGetProcAddress_v2"]


def output(command, environment):
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True, timeout=60)


@pytest.fixture
def filler(build):
    return build("filler", str(LIBRARIES / "libcuda.so.1"))


@pytest.mark.parametrize("route", ROUTES)
def test_the_quota_holds_by_every_route_to_the_driver(tenant, filler, route):
    assert int(output([filler, route], tenant.environment).stdout) * MIB == ROOM_BYTES


def test_without_the_interposer_the_same_program_fills_the_card(host, filler):
    assert int(output([filler, "link"], host.machine.environment()).stdout) > 15_000


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("order", ["{ours}:{other}", "{other}:{ours}"], ids=["ours-first", "ours-second"])
def test_the_quota_holds_beside_another_interposer(tenant, build, filler, order, route):
    preload = order.format(ours=tenant.environment["LD_PRELOAD"], other=build("profiler", "-shared"))
    assert (
        int(output([filler, route], tenant.environment | {"LD_PRELOAD": preload}).stdout) * MIB == ROOM_BYTES
    )


def test_a_program_that_never_uses_cuda_sees_no_change(tenant, build):
    with_it = output([build("bystander")], tenant.environment)
    without = output([build("bystander")], tenant.environment | {"LD_PRELOAD": ""})
    assert (with_it.stdout, with_it.stderr) == (without.stdout, "")


class SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def look_up_all(requests):
    """For each request: the result, the status, the symbol that was given, and whether it is a hook."""
    driver, answers = ctypes.CDLL("libcuda.so.1"), []
    for name, version, flags in requests:
        function, status, info = ctypes.c_void_p(), ctypes.c_int(-1), SymbolInfo()
        result = driver.cuGetProcAddress_v2(
            name.encode(), ctypes.byref(function), version, ctypes.c_uint64(flags), ctypes.byref(status)
        )
        ctypes.CDLL(None).dladdr(function, ctypes.byref(info))
        answers.append((result, status.value, info.name, b"libfairslice" in (info.path or b"")))
    return answers


def test_a_look_up_gives_the_abi_that_the_driver_would_for_every_version_and_flag(admit):
    hooked = [
        "cuCtxCreate",
        "cuCtxDestroy",
        "cuDevicePrimaryCtxRelease",
        "cuGetProcAddress",
        "cuLaunchKernel",
    ]
    hooked += ["cuLaunchKernelEx", "cuMemAlloc", "cuMemAllocAsync", "cuGraphLaunch", "cuInit"]
    names = [*hooked, "cuCtxSynchronize", "cuNoSuchThing", "cuMemAlloc_v2", ""]
    versions = [2000, 3020, 7000, 11000, 11030, 11080, 12000, 12050, 13000, 13050, 99000]
    requests = [(name, version, flags) for name in names for version in versions for flags in (0, 1, 2)]
    tenant = admit("--memory 1Gi")

    bare = tenant.process(LD_PRELOAD="").call(look_up_all, requests)
    expected = [
        (result, status, symbol, name in hooked and symbol is not None)
        for (name, _, _), (result, status, symbol, _) in zip(requests, bare, strict=True)
    ]
    assert tenant.first.call(look_up_all, requests) == expected
