"""`fairslice doctor`, run as a user runs it, on the simulated GPU."""

import json
import os
import subprocess

import pytest

from fairslice.core.tenants.edits import prepend_paths
from fairslice.core.units import GIB
from fairslice.doctor.gpu.memory import TAKEN_BYTES, WAYS
from fairslice.sim.machine import Card, Machine
from hack.harness.standalone import FAIRSLICE
from tests.pythons import at_start
from tests.splits import assert_limits, assert_split

pytestmark = pytest.mark.slow


@pytest.fixture
def doctor(tmp_path):
    """Runs it in an empty folder. Given a machine, it is not told that the GPU is simulated."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def run(flags, machine=None):
        environment = prepend_paths(os.environ, machine.environment() if machine else {})
        environment["TMPDIR"] = str(scratch)
        command = [*FAIRSLICE, "doctor", *flags.split()]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert not list(scratch.iterdir())
        return result

    return run


def findings(result):
    return {finding["name"]: finding for finding in json.loads(result.stdout)["findings"]}


@pytest.mark.alone
def test_every_check_runs_on_the_simulated_gpu_and_the_report_says_that_it_is_simulated(doctor, tmp_path):
    result = doctor("--gpu --simulate --seconds 2 -o json")
    report, found = json.loads(result.stdout), findings(result)
    verdicts = {name: finding["verdict"] for name, finding in found.items()}
    assert report["simulated"] and report["finished"]
    assert result.returncode == 0, [each["summary"] for each in found.values() if each["verdict"] == "fail"]

    assert {verdicts[name] for name in ("lookups", "memory", "quota", "capture", "pids")} == {"pass"}
    assert all(found["memory"]["figures"][way]["held_bytes"] >= TAKEN_BYTES for way in WAYS)
    assert verdicts["pytorch"] == "skip" and "simulated" in found["pytorch"]["summary"]

    assert {verdicts[name] for name in ("shares", "time-limit", "sole-speed")} == {"pass"}
    assert found["hand-over"]["figures"]["visits_per_s"] > 0
    density = found["density"]["figures"]
    assert density["kernels of 200 us"]["sampled"] < density["kernels of 1000 us"]["sampled"]
    shares = found["shares"]["figures"]
    assert_split([shares[f"share {share}"]["received"] for share in (0.1, 0.2, 0.4)], [1, 2, 4])
    assert_limits([found["time-limit"]["figures"]["busy"]], [0.3])
    print(found["sole-speed"]["summary"])
    assert 0.8 < found["sole-speed"]["figures"]["speed"] < 1.1  # measured: 1.00
    assert found["call-cost"]["figures"]["a launch"]["bare_ns"] > 0

    written = (tmp_path / "fairslice-doctor.md").read_text()
    assert "THE GPU IS SIMULATED" in written.split("##")[0]
    assert all(f"## {name}: {verdict}" in written for name, verdict in verdicts.items())


def test_it_examines_the_chosen_card_of_the_installed_driver_and_sets_nothing_on_it(doctor, tmp_path):
    cards = [Card(16 * GIB), Card(8 * GIB, name="Second", cgroup_limits=True)]
    machine = Machine.create(tmp_path / "machine", cards)
    result = doctor("--gpu --index 1 --only processes --only lookups --report out.md", machine)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("Second, driver 620.00")
    assert "On Second: 2 passed, 0 failed" in result.stdout
    assert "The driver offers memory limits" in (tmp_path / "out.md").read_text()
    assert not machine.snapshot(0).processes
    assert machine.snapshot(1).used_bytes == 0 and not machine.cgroup_limits(1)


def test_a_check_that_cannot_finish_fails_and_the_rest_go_on(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # only --index chooses
    machine = Machine.create(tmp_path / "machine", [Card(16 * GIB)])
    machine.fail_allocations(0, 1)
    result = doctor("--gpu --only memory --only capture -o json", machine)
    found = findings(result)
    assert (result.returncode, found["memory"]["verdict"], found["capture"]["verdict"]) == (1, "fail", "pass")
    assert "cuMemAlloc_v2 failed with CUDA error 2" in found["memory"]["summary"]


BREAK_ARBITER = """
import sys
if "fairslice.arbiter" in sys.orig_argv:
    from fairslice.arbiter.session import TenantSession
    TenantSession.{} = lambda *_: 1 / 0
"""


@pytest.mark.parametrize(("method", "told"), [("serve", "The arbiter died"), ("_greet", "logged an error")])
def test_an_arbiter_that_dies_or_errs_is_a_failure_that_shows_its_log(
    doctor, tmp_path, monkeypatch, method, told
):
    monkeypatch.setenv("PYTHONPATH", at_start(tmp_path, BREAK_ARBITER.format(method))["PYTHONPATH"])
    result = doctor("--gpu --simulate --only overhead --seconds 0.2")
    assert result.returncode == 1
    for text in (result.stdout, (tmp_path / "fairslice-doctor.md").read_text()):
        assert told in text
        assert "Traceback" in text and "ZeroDivisionError: division by zero" in text


def test_processes_that_nvml_does_not_list_are_a_failure(doctor, tmp_path):
    machine = Machine.create(tmp_path / "machine", [Card(16 * GIB)])
    machine.fail_nvml(0, "processes", 3)
    assert findings(doctor("--gpu --only processes -o json", machine))["pids"]["verdict"] == "fail"


def test_pytorch_is_skipped_with_the_reason_where_it_has_no_cuda(doctor, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("__version__ = '2.9+cpu'\nclass version: cuda = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    machine = Machine.create(tmp_path / "machine", [Card(16 * GIB)])
    finding = findings(doctor("--gpu --only pytorch -o json", machine))["pytorch"]
    assert (finding["verdict"], finding["summary"]) == ("skip", "PyTorch 2.9+cpu is built without CUDA.")


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--simulate", "add --gpu"),
        ("--gpu --node a", "leave it out"),
        ("--gpu --index 2", "this machine has 2"),
        ("--gpu --index 1", "choose another with --index"),
        ("--gpu --report absent/report.md", "change --report"),
    ],
)
def test_a_mistake_names_its_cure(doctor, tmp_path, flags, cure):
    result = doctor(flags, Machine.create(tmp_path / "machine", [Card(16 * GIB), Card(2 * GIB)]))
    assert result.returncode == 2
    assert cure in result.stderr
