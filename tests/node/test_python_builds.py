"""fairslice on a Python that was built against old headers, as conda's are."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import fairslice
from hack.cluster.waiting import wait_until
from hack.harness.standalone import WORKLOAD
from tests.pythons import OPTIONAL_NAMES, WITHOUT_OPTIONAL_NAMES, at_start

MEMORY_FILE = """
import fcntl, os
from fairslice.service import linux
fd = linux.memfd_create("key")
os.write(fd, b"secret")
print(open(f"/proc/self/fd/{fd}").read(), os.get_inheritable(fd), fcntl.fcntl(fd, linux.F_GET_SEALS))
"""


def test_the_source_uses_no_name_that_some_builds_lack():
    uses = "|".join(
        rf"\b{module}\.({names})\b|^from {module} import .*\b({names})\b"
        for module, names in OPTIONAL_NAMES.items()
    )
    found = [
        f"{path.name}: {match[0]}"
        for path in Path(fairslice.__file__).parent.rglob("*.py")
        for match in re.finditer(uses, path.read_text(), re.MULTILINE)
    ]
    assert not found, "take these from fairslice.service.linux"


def test_a_file_in_memory_can_be_made_without_pythons_help():
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_OPTIONAL_NAMES + MEMORY_FILE], text=True)
    assert said.split() == ["secret", "False", "1"]


@pytest.mark.slow
def test_tenants_take_turns_on_such_a_python(make_node, tmp_path):
    node, variables = make_node(), at_start(tmp_path, WITHOUT_OPTIONAL_NAMES)
    node.agent_environment |= variables
    node.start_agent()
    arbiter_pid = node.arbiter_pid()
    for name in ("one", "other"):
        node.tenant(f"--memory 1Gi --name {name}", *WORKLOAD, "--kernel-us=1000", **variables).hear()

    wait_until(
        "one waits for its turn", lambda: node.metric("container_wait_seconds_total", container="one"), 20
    )
    assert node.arbiter_pid() == arbiter_pid
    assert "Traceback" not in node.log_path.read_text()
