"""How `make test` runs the tests: `python -m tests.lanes [pytest's arguments]`.

First several processes run side by side, and each takes a lane when it comes free. Then the tests marked
`alone`, which judge real time, run one after another with the machine to themselves.
"""

import subprocess
import sys
from collections.abc import Sequence

import pytest

CONTROL_PLANE = "control-plane"
STAGES = {
    "lanes": ("--numprocesses=3", "--dist=loadgroup", "--no-loadscope-reorder"),
    "alone": ("--numprocesses=0",),
}


def lane(item):
    """Tests that share a costly fixture stay together. A cluster lasts from one file to the next."""
    if "cluster" in item.fixturenames:
        return item.path.stem
    return (
        CONTROL_PLANE
        if item.get_closest_marker("cluster")
        else item.nodeid.partition("::")[0].rpartition("/")[0]
    )


def stage(item: pytest.Item) -> str:
    return "alone" if item.get_closest_marker("alone") else "lanes"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stage", choices=list(STAGES), help="run only the tests of this stage")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("--stage"):
        config.hook.pytest_deselected(items=[item for item in items if stage(item) != wanted])
        items[:] = [item for item in items if stage(item) == wanted]
    if not hasattr(config, "workerinput"):
        # A cluster runs until the last test of its package, and would take CPU time from those in between.
        items.sort(key=lambda item: "cluster" in item.fixturenames)
        return
    for item in items:
        item.add_marker(pytest.mark.xdist_group(lane(item)))
    long = {CONTROL_PLANE, *(lane(item) for item in items if item.get_closest_marker("timeout"))}
    # Clusters come last, as their images may still be building. A long lane must not be left to the end.
    items.sort(key=lambda item: ("cluster" in item.fixturenames, lane(item) not in long))


def main(arguments: Sequence[str]) -> int:
    """A failure in one stage does not hide the next. A stage may be empty, but not all of them."""
    statuses = []
    for name, flags in STAGES.items():
        command = [sys.executable, "-m", "pytest", "-p", "tests.lanes", f"--stage={name}"]
        # A number of processes among the arguments applies to the lanes only.
        command += [*flags, *arguments] if name == "lanes" else [*arguments, *flags]
        status = subprocess.call(command)
        if status not in (
            pytest.ExitCode.OK,
            pytest.ExitCode.TESTS_FAILED,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        ):
            return status
        statuses.append(status)
    ran = [status for status in statuses if status != pytest.ExitCode.NO_TESTS_COLLECTED]
    return max(ran, default=int(pytest.ExitCode.NO_TESTS_COLLECTED))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
