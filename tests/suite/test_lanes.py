import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SUITE = """
import os, pytest

def note(name):
    with open("ran", "a") as ran:
        print(name, "PYTEST_XDIST_WORKER" in os.environ, file=ran)

@pytest.mark.alone
def test_timed():
    note("timed")
    assert os.environ["FAILING"] != "timed"

def test_plain():
    note("plain")
    assert os.environ["FAILING"] != "plain"
"""
BOTH = ["plain True", "timed False"]


@pytest.mark.parametrize(
    ("failing", "chosen", "status", "ran"),
    [
        ("plain", "test", 1, BOTH),
        ("timed", "test", 1, BOTH),
        ("", "timed", 0, ["timed False"]),
        ("", "absent", 5, []),
    ],
)
def test_marked_tests_run_last_and_alone_and_either_stage_can_fail_the_run(
    tmp_path, pytestconfig, failing, chosen, status, ran
):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = alone\n")
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "ran").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PYTHONPATH": str(pytestconfig.rootpath), "FAILING": failing}
    command = [sys.executable, "-m", "tests.lanes", "--numprocesses=1", "-k", chosen]

    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert (result.returncode, (tmp_path / "ran").read_text().splitlines()) == (status, ran), result.stdout
