"""The interposer never calls the driver with a lock of its own held, since the driver may block in any call.

The other tests' programs run again here, over a driver that notes each call and whether a lock was held.
"""

import re
from pathlib import Path

import pytest
from cuda.bindings import driver as cu

from hack.bench.quota import copy_library
from tests.native.interposer import test_contexts, test_graphs, test_pools, test_quota, test_virtual
from tests.native.interposer.allocators import ALLOCATORS
from tests.native.interposer.hook_table import HOOKS, SOURCE
from tests.native.interposer.launchers import Launchers
from tests.native.interposer.rig import Tenant
from tests.native.simgpu.client import ok, open_context, synchronize

pytestmark = pytest.mark.slow

LAUNCHES = [hook.symbol for hook in HOOKS if re.match("cu(Launch|GraphLaunch|Memset|Memcpy)", hook.symbol)]
MODULES = test_contexts, test_graphs, test_pools, test_quota, test_virtual
BODIES = [test.body for module in MODULES for test in vars(module).values() if hasattr(test, "body")]


@pytest.fixture(scope="module")
def checker(host, build, tmp_path_factory):
    """The libraries to preload after the interposer."""
    inner = copy_library(host.machine, tmp_path_factory.mktemp("inner"), name="libreal.so.1")
    inner.write_bytes(inner.read_bytes().replace(b"libcuda.so.1\0", b"libreal.so.1\0"))
    linking = "-Wl,-soname,libcuda.so.1", "-Wl,--no-as-needed", str(inner)
    return ":".join([build("lock_checker", "-shared", f"-I{SOURCE.parent}", *linking), str(inner)])


@pytest.fixture
def checked(host, checker, tmp_path):
    """Makes a tenant over the checking driver, and gives it with the driver's log."""
    log, tenants = tmp_path / "log", []
    log.touch()

    def checked(flags):
        tenants.append(tenant := Tenant(host, flags))
        preload = f"{tenant.environment['LD_PRELOAD']}:{checker}"
        tenant.first = tenant.process(LD_PRELOAD=preload, LOCK_LOG=str(log))
        return tenant, log

    yield checked
    for tenant in tenants:
        tenant.end()


def calls(log: Path, state):
    return {call for call, noted in map(str.split, log.read_text().splitlines()) if noted == state}


def without_abi(symbol):
    return symbol.partition("_")[0]


def test_no_memory_call_reaches_the_driver_with_a_lock_held(checked):
    tenant, log = checked("--memory 2Gi --gpu 0")
    for mode in "01":
        for body in BODIES:
            tenant.run(body, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=mode)
    for allocator in ALLOCATORS:
        tenant.run(test_quota.overrun_and_retry, allocator)
    assert calls(log, "seen") == {"mutex"}
    assert calls(log, "locked") == set()
    reached = {without_abi(symbol) for symbol in calls(log, "unlocked")}
    assert {without_abi(hook.symbol) for hook in HOOKS if hook.symbol not in LAUNCHES} - reached == set()


def launch_in_every_way(machine):
    open_context()
    launchers = Launchers()
    for symbol in LAUNCHES * 2:
        launchers.launch(symbol)
    synchronize()
    launchers.launch("cuLaunchKernel")
    ok(cu.cuDevicePrimaryCtxReset(0))


@pytest.mark.parametrize("setting", ["alone", "limited", "beside another"])
def test_no_launch_reaches_the_driver_with_a_lock_held(checked, admit, setting):
    if setting == "beside another":
        admit("--memory 1Gi --gpu 0").first.call(open_context)
    tenant, log = checked("--memory 4Gi --gpu 0" + " --time-limit 0.5" * (setting == "limited"))
    tenant.run(launch_in_every_way)
    assert calls(log, "seen") == {"mutex"}
    assert calls(log, "locked") == set()
    assert calls(log, "unlocked") >= set(LAUNCHES)
