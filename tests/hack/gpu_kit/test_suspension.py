"""The steps that suspend a process, which the kit skips on the simulated GPU, over calls that pretend."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from fairslice.core.units import MIB
from fairslice.doctor.report import Finding, Verdict
from hack.gpu_kit import worker
from hack.gpu_kit.checks.suspension import MARGINS_BYTES
from tests.manual import CHECKOUT

pytestmark = pytest.mark.slow

RunStep = Callable[..., dict[str, Finding]]


@pytest.fixture
def run_step(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> RunStep:
    """In a child process, since a process can load only one simulated machine's NVML."""

    def run(name: str, pretending: bool = True) -> dict[str, Finding]:
        folders = [CHECKOUT, *([Path(__file__).with_name("pretender")] if pretending else [])]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
        settings = {"index": 0, "simulated": True, "measurement_s": 0.1, "may_hang": True}
        order = json.dumps([name, str(tmp_path), time.monotonic() + 120, settings])
        subprocess.run([sys.executable, "-m", worker.__name__, order], check=True)
        lines = (tmp_path / worker.RESULTS).read_text().splitlines()
        return {fields["name"]: Finding(**fields) for fields in map(json.loads, lines)}

    return run


def test_a_driver_without_the_calls_is_skipped(run_step: RunStep) -> None:
    (finding,) = run_step("suspend", pretending=False).values()
    assert finding.verdict == Verdict.SKIP


def test_a_suspension_that_frees_nothing_fails(run_step: RunStep) -> None:
    found = run_step("suspend")
    assert found["suspend/self"].verdict == Verdict.FAIL
    assert found["suspend/self"].figures["freed_bytes"] == 0
    assert "process" in found["suspend/host-memory"].figures["asleep"]


def test_sizes_that_fit_are_timed_and_the_rest_are_skipped(run_step: RunStep) -> None:
    found = run_step("suspend-speed")
    assert found["suspend/1x1Gi"].figures["pause_s"] > 0
    assert "too little free memory on the card" in found["suspend/1x64Gi"].summary


def test_a_wake_is_tried_with_less_and_less_room(run_step: RunStep) -> None:
    figures = run_step("suspend-room")["suspend/room"].figures
    assert [margin for margin, outcome in figures.items() if outcome == "woke"] == [
        f"{margin // MIB:+}Mi" for margin in MARGINS_BYTES
    ]


def test_each_ending_is_tried_asleep_and_after_a_wake(run_step: RunStep) -> None:
    verdicts = {name: finding.verdict for name, finding in run_step("suspend-endings").items()}
    endings = [f"{how}/{state}" for how in ("exit", "fork", "kill") for state in ("woken", "asleep")]
    assert verdicts == dict.fromkeys([*endings, "suspend/returned"], Verdict.PASS)
