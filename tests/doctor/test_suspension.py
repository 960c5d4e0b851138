"""The doctor's checks that suspend a process, on a simulated machine that it takes for real."""

import json
import os
import subprocess

import pytest

from fairslice.core.tenants.edits import prepend_paths
from fairslice.core.units import GIB, MS
from fairslice.sim.machine import Card, Machine
from hack.harness.standalone import FAIRSLICE

pytestmark = pytest.mark.slow


@pytest.fixture
def machine(tmp_path):
    machine = Machine.create(tmp_path / "machine", [Card(16 * GIB)])
    machine.set_checkpoint_costs(latency_ns=MS, out_bytes_per_us=10**5, in_bytes_per_us=10**5, nvml_lag_ns=0)
    return machine


def examine(machine, *checks):
    command = [*FAIRSLICE, "doctor", "--gpu", "-o", "json", *(f"--only={each}" for each in checks)]
    environment = prepend_paths(os.environ, machine.environment())
    result = subprocess.run(command, cwd=machine.root.parent, env=environment, capture_output=True, text=True)
    return {finding["name"]: finding for finding in json.loads(result.stdout)["findings"]}


def test_a_driver_without_the_calls_is_skipped(machine):
    assert machine.unload_driver()
    machine.load_driver("560.35")
    assert [each["verdict"] for each in examine(machine, "suspend").values()] == ["skip"]


def test_a_tenant_sleeps_by_itself_and_as_a_borrower_and_wakes_whole(machine):
    found = examine(machine, "suspend")
    for name in "suspend/self", "suspend/wake":
        assert found[name]["verdict"] == "pass", found[name]["summary"]
    assert found["suspend/wake"]["figures"].keys() == {"a launch", "a copy"}


def test_bytes_that_come_back_changed_fail_both(machine):
    machine.fail_checkpoints(0, "restore", "corrupt")
    found = examine(machine, "suspend")
    assert [found[name]["verdict"] for name in ("suspend/self", "suspend/wake")] == ["fail"] * 2


def test_speed_the_room_of_a_wake_and_each_ending_are_tried(machine):
    found = examine(machine, "suspend-speed", "suspend-room", "suspend-endings")
    assert found["suspend/1x1Gi"]["figures"]["out_s"] > 0
    assert "too little free memory on the card" in found["suspend/1x64Gi"]["summary"]
    room = found["suspend/room"]
    assert room["figures"]["+0Mi"] == "woke" and "With -64Mi" in room["summary"]
    assert room["summary"].endswith("failed with CUDA error 304.")
    endings = [f"{how}/{state}" for how in ("exit", "fork", "kill") for state in ("woken", "asleep")]
    assert {found[name]["verdict"] for name in (*endings, "suspend/returned")} == {"pass"}
