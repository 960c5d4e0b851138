"""The interposer under gcc's sanitizers, taking turns from the real arbiter beside a busy neighbour."""

import json

import pytest

from hack.harness.standalone import WORKLOAD
from tests.native.tools import compile_program, sanitized_command, with_interposer

SEED, SECONDS = "1", "4"


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_many_threads_and_processes_do_nothing_that_a_sanitizer_reports(
    node, sanitized, sanitizers, tmp_path, capfd
):
    library, cc = sanitized(sanitizers)
    stress = compile_program(cc, "stress", tmp_path, library, node.machine.library_dir / "libcuda.so.1")
    neighbour = node.tenant("--memory 1Gi --time-share 0.1 --gpu 0", *WORKLOAD, "--kernel-us=500")
    neighbour.hear()

    command = with_interposer(library, *sanitized_command(library, stress, SEED, SECONDS))
    tenant = node.tenant("--memory 3Gi --time-share 0.5 --gpu 0 --name stress", *command)
    output, _ = tenant.communicate()
    reports = capfd.readouterr().err
    assert tenant.returncode == 0 and not reports, reports
    done = json.loads(output)
    assert 0 < done["refusals"] < done["steps"]
    assert neighbour.poll() is None
