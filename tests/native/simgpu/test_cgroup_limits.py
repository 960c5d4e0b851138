"""The driver's own memory limits. They are kept in the simulated card: no real cgroup is made or changed."""

import os
from pathlib import Path

import pynvml as nvml
import pytest
from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Card, CgroupLimit, Machine
from hack.cluster.tools import cgroup2_root
from tests.native.simgpu.client import CONTEXT_BYTES, allocate, ok, open_context, tenants
from tests.native.simgpu.test_nvml import card, code

UNLIMITED = 2**64 - 1

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can set a cgroup's limits")


@pytest.fixture
def machine(tmp_path):
    return Machine.create(tmp_path / "machine", [Card(16 * GIB, cgroup_limits=True), Card(16 * GIB)])


def set_limits(folder, soft_bytes, hard_bytes, gpu=0):
    limits = nvml.c_nvmlSetMemoryLimits_v1_t(bytes(folder), soft_bytes, hard_bytes)
    return code(nvml.nvmlDeviceSetMemoryLimits_v1, card(gpu), limits)


def get_limits(folder, gpu=0):
    limits = nvml.c_nvmlGetMemoryLimits_v1_t(bytes(folder))
    error = code(nvml.nvmlDeviceGetMemoryLimits_v1, card(gpu), limits)
    return error or (limits.softLimit, limits.hardLimit, limits.currentUsed)


def set_limits_as_nobody(folder):
    card()
    if os.geteuid() == 0:
        os.seteuid(65534)
    return set_limits(folder, 0, GIB)


def memory_info():
    return ok(cu.cuMemGetInfo())


def test_a_card_has_no_limits_unless_it_was_given_them(start, tmp_path):
    child = start()
    assert child.call(set_limits, tmp_path, 0, GIB, 1) == nvml.NVML_ERROR_NOT_SUPPORTED
    assert child.call(get_limits, tmp_path, 1) == nvml.NVML_ERROR_NOT_SUPPORTED
    assert child.call(set_limits_as_nobody, Path("/")) == nvml.NVML_ERROR_NO_PERMISSION


@needs_root
def test_limits_are_checked_kept_and_cleared(machine, start, tmp_path):
    child = start()
    assert child.call(get_limits, tmp_path) == nvml.NVML_ERROR_NOT_FOUND
    assert child.call(set_limits, tmp_path / "absent", 0, GIB) == nvml.NVML_ERROR_OPERATING_SYSTEM
    assert child.call(set_limits, tmp_path, 2 * GIB, GIB) == nvml.NVML_ERROR_INVALID_ARGUMENT
    assert child.call(set_limits, tmp_path, 0, 17 * GIB) == nvml.NVML_ERROR_INVALID_ARGUMENT

    for hard_bytes in (GIB, 2 * GIB):
        assert child.call(set_limits, tmp_path, MIB, hard_bytes) == nvml.NVML_SUCCESS
        assert machine.cgroup_limits() == {tmp_path: CgroupLimit(MIB, hard_bytes)}
    child.call(open_context)
    assert child.call(allocate, 4 * GIB) == "SUCCESS"  # it is not in that cgroup
    assert child.call(get_limits, tmp_path) == (MIB, 2 * GIB, 0)

    assert child.call(set_limits, tmp_path, 0, UNLIMITED) == nvml.NVML_SUCCESS
    assert machine.cgroup_limits() == {}


@needs_root
@pytest.mark.skipif(not cgroup2_root(), reason="this machine has no cgroup v2 tree")
def test_the_hard_limit_holds_over_all_the_processes_of_a_cgroup(start):
    own = cgroup2_root() / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    first, second = tenants(start, 2)
    assert first.call(set_limits, own, 0, 2 * GIB) == nvml.NVML_SUCCESS
    assert [child.call(allocate, GIB) for child in (first, second)] == ["SUCCESS", "OUT_OF_MEMORY"]
    used_bytes = GIB + 2 * CONTEXT_BYTES
    assert second.call(memory_info) == (2 * GIB - used_bytes, 2 * GIB)
    assert second.call(get_limits, own) == (0, 2 * GIB, used_bytes)
    first.kill()
    assert second.call(allocate, GIB) == "SUCCESS"
