"""The kit, built and then run as a user runs it, on the simulated GPU."""

import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Any

import pytest

import hatch_build
from fairslice.core.units import GIB
from fairslice.doctor.gpu.memory import WAYS
from fairslice.doctor.report import SIMULATED_WARNING
from fairslice.sim.machine import Card, Machine
from hack.gpu_kit.steps import STEPS
from tests.hack.gpu_kit.stranger import Stranger

pytestmark = [pytest.mark.slow, pytest.mark.in_full]

# The simulated card's own clock gives these. The rest are the host's time, which a loaded machine stretches.
ON_THE_CARD = (
    *("MULTIPROCESSORS", "CHANNELS", "QUEUE_DEPTH", "INTERFERENCE", "SHORTEST_KERNEL_NS", "KERNEL_THREAD_NS"),
    *("COPY_LATENCY_NS", "BUS_BYTES_PER_NS", "CARD_BYTES_PER_NS", "context_bytes", "reserved_bytes"),
)


def findings(result: subprocess.CompletedProcess[str]) -> dict[str, Any]:
    assert result.stdout, result.stderr
    return {finding["name"]: finding for finding in json.loads(result.stdout)["findings"]}


def test_the_archive_is_under_40_mb_and_has_wheels_for_another_python_than_the_builders(
    archive: Path,
) -> None:
    with tarfile.open(archive) as opened:
        names = opened.getnames()
    assert archive.stat().st_size < 40_000_000
    assert any(re.search(r"python3\.12/grpcio-.*-cp312-", name) for name in names)


@pytest.mark.timeout(500)
def test_every_step_runs_with_no_network_and_no_root_or_says_that_it_needs_a_card(stranger: Stranger) -> None:
    result = stranger.run("--simulate --may-hang --seconds 0.5 -o json")

    found, report = findings(result), json.loads(result.stdout)
    assert report["simulated"] and report["finished"]
    assert result.returncode == any(each["verdict"] == "fail" for each in found.values())
    assert found["machine"]["figures"]["uid"] != 0
    assert list(report["step_seconds"]) == [name for name, step in STEPS.items() if not step.needs_card]
    for name in STEPS.keys() - report["step_seconds"].keys():
        assert found[name]["verdict"] == "skip" and "It needs a card" in found[name]["summary"]
    # A verdict on speed needs a quiet machine, and comes with figures. A crash or a time-out has none.
    assert [each for each in found.values() if each["verdict"] == "fail" and not each["figures"]] == []
    assert "arbiter" not in found

    for name in ("lookups", "quota", "hooks/driver", *(f"quota/{way}" for way in WAYS)):
        assert found[name]["verdict"] == "pass", found[name]
    for program in ("launches", "side-stream", "autotuner", "warm-up"):
        assert all(found[f"{program}/{place}"]["figures"]["speed"] > 0 for place in ("alone", "neighbour"))
    assert found["spin-trainers/shares"]["figures"]["ratio"] > 1.5  # due 3; with no arbiter it is 1
    assert found["spin-trainers/server"]["figures"]["trainers_busy"]["requests"] > 0
    assert found["spin-pairs/long+decoder"]["figures"]["bill"] == pytest.approx(
        1, abs=0.3
    )  # unbilled, it is 0
    assert "holds up cuEventQuery" in found["lock/cuMemFree"]["summary"]

    header = (hatch_build.SOURCES / "simgpu/constants.h").read_text()
    for name in set(re.findall(r"^(?:#define|   ) ([A-Z_]+) ", header, re.M)) - {"US", "MS", "SECOND"}:
        assert name in found and found[name]["figures"], f"hack/gpu_kit does not measure {name}"
        assert found[name]["summary"].startswith("The simulated GPU gives")
    for name in ON_THE_CARD:  # the furthest is CARD_BYTES_PER_NS, 1.5% low for the latency of each copy
        figures = found[name]["figures"]
        assert figures["measured"] == pytest.approx(figures["constant"], rel=0.05), name

    written = stranger.report.read_text()
    assert SIMULATED_WARNING in written.split("##")[0] and result.stderr.startswith(SIMULATED_WARNING)
    assert all(f"## {name}: {each['verdict']}" in written for name, each in found.items())
    assert not stranger.leftovers()


def test_a_step_that_overruns_is_stopped_with_its_stacks_kept_and_the_next_runs(stranger: Stranger) -> None:
    result = stranger.run(
        "--simulate --only autotuner --only hooks-driver --seconds 5 --step-seconds 12 -o json"
    )

    found = findings(result)
    assert result.returncode == 1
    assert found["autotuner"]["summary"] == "It was stopped after 12 s."
    assert found["autotuner/bare"]["figures"]["units_per_s"] > 0
    assert found["hooks/driver"]["verdict"] == "pass"
    assert re.search(r'## Log of autotuner: probe-.*pace\.py", line', stranger.report.read_text(), re.S)
    assert not stranger.leftovers()


def test_a_result_is_on_the_disk_before_the_run_ends_and_a_signal_leaves_nothing_running(
    stranger: Stranger,
) -> None:
    with stranger.start("--simulate --only launches --seconds 3") as process:
        assert process.stdout
        try:
            assert any("launches/bare" in line for line in process.stdout)
            written = stranger.report.read_text()
        finally:
            process.terminate()
        process.communicate()

    assert "## launches/bare: note" in written and "did not finish" in written
    assert process.returncode == 1 and "did not finish" in stranger.report.read_text()
    assert not stranger.leftovers()


def test_a_simulated_driver_is_never_reported_as_a_card(stranger: Stranger) -> None:
    machine = Machine.create(stranger.home / "machine", [Card(16 * GIB)])
    # Copies, since the links lead into a checkout that this user may not be able to read.
    for link in [each for each in machine.root.rglob("*") if each.is_symlink() and each.is_file()]:
        target = link.resolve()
        link.unlink()
        shutil.copy(target, link)
    subprocess.run(["chmod", "-R", "a+rwX", machine.root], check=True)
    stranger.environment |= machine.environment()

    result = stranger.run("--only quota-driver")

    assert result.returncode == 2 and "driver is the simulated one" in result.stderr
    assert "quota" not in stranger.report.read_text()


def test_a_python_that_the_kit_was_not_made_for_is_told_the_cure(stranger: Stranger) -> None:
    for folder in stranger.home.glob("fairslice-gpu-kit/wheels/*-python*"):
        folder.rename(f"{folder}0")

    result = stranger.run("--simulate")

    assert result.returncode == 2 and "make gpu-kit ARGS=--python=" in result.stderr
