"""Monitoring programs, unmodified, see a tenant's quota as the card's size and only its use on it."""

import json
import re
import shlex
import sys

import pytest

from fairslice.core.units import GIB, MIB
from hack.harness.standalone import WORKLOAD

PYNVML = """
import json, pynvml
pynvml.nvmlInit()
cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in (0, 1)]
versions = (None, pynvml.nvmlMemory_v2)
sizes = [pynvml.nvmlDeviceGetMemoryInfo(card, version) for card in cards for version in versions]
print(json.dumps([[size.total, size.used, size.free] for size in sizes]))
"""


@pytest.fixture
def monitor(node, capfd):
    """Runs Python in a tenant of 4 GiB that holds 1 GiB in another process, beside a neighbour with 8 GiB."""
    node.bare(*WORKLOAD, "--hold-mib=8192", "--kernel-us=1000").hear()

    def run(*arguments):
        holder = shlex.join([*WORKLOAD, "--hold-mib=1024", "--kernel-us=1000"])
        # The holder's first line says that it is ready.
        script = f'read -r _ < <(exec {holder}); "$@"; status=$?; kill $!; exit $status'
        tenant = node.tenant("--memory 4Gi --gpu 0", "bash", "-c", script, "-", sys.executable, *arguments)
        output, _ = tenant.communicate()
        assert tenant.returncode == 0, output
        assert "Traceback" not in capfd.readouterr().err
        return output

    return run


def test_pynvml_sees_the_quota_in_both_versions_and_other_cards_as_they_are(monitor):
    first, second, *others = json.loads(monitor("-c", PYNVML))
    for total_bytes, used_bytes, free_bytes in (first, second):
        assert total_bytes == used_bytes + free_bytes == 4 * GIB
        assert GIB < used_bytes < 2 * GIB
    assert [total_bytes for total_bytes, _, _ in others] == [24 * GIB, 24 * GIB]


def test_gpustat_sees_the_quota(monitor):
    card = json.loads(monitor("-m", "gpustat", "--json"))["gpus"][0]
    assert card["memory.total"] * MIB == 4 * GIB
    assert GIB < card["memory.used"] * MIB < 2 * GIB


def test_nvitop_sees_the_quota(monitor):
    screen = monitor("-m", "nvitop", "--once", "--ascii", "--only", "0")
    used_mib, total_mib = map(int, re.search(r"(\d+)MiB / (\d+)MiB", screen).groups())
    assert total_mib * MIB == 4 * GIB
    assert GIB < used_mib * MIB < 2 * GIB
