"""The package as a user gets it: built with no system compiler, and run away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.in_full
def test_the_demo_runs_from_a_wheel_that_was_built_from_the_source_archive(tmp_path):
    bare = {"PATH": str(tmp_path), "HOME": os.environ["HOME"]}  # no program is within reach
    build = [sys.executable, "-m", "hatchling", "build", "--directory", str(tmp_path), "--target"]
    subprocess.run([*build, "sdist"], cwd=REPOSITORY, check=True, capture_output=True)
    subprocess.run(["tar", "xf", *tmp_path.glob("*.tar.gz")], cwd=tmp_path, check=True)
    (source,) = (path for path in tmp_path.glob("fairslice-*") if path.is_dir())
    assert not list(source.rglob("*.so"))
    subprocess.run([*build, "wheel"], cwd=source, env=bare, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(tmp_path / "site")

    demo = subprocess.run(
        [sys.executable, "-m", "fairslice", "demo", "-o", "json"],
        cwd=tmp_path,
        env=bare | {"PYTHONPATH": str(tmp_path / "site")},
        check=True,
        capture_output=True,
    )
    assert demo.stderr == b""
    report = json.loads(demo.stdout)
    assert report["gpu"] == "simulated"
    bare_driver, kept, lent, taken_back, refused = (
        {row["name"]: row["received"] / scene["busy"] for row in scene["rows"]} for scene in report["scenes"]
    )
    assert bare_driver["batch"] > 0.25
    for scene in (kept, taken_back, refused):
        assert [scene["batch"], scene["notebook"], scene["trainer"]] == pytest.approx(
            [1 / 7, 2 / 7, 4 / 7], abs=0.15
        )
    assert lent["trainer"] < 0.02
    (greedy,) = (row for row in report["scenes"][-1]["rows"] if row["name"] == "greedy")
    assert 0.95 < greedy["memory_bytes"] / greedy["quota_bytes"] <= 1
