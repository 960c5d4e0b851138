"""The state folder, as later agents and running containers find it."""

import shutil
import subprocess
from pathlib import Path

import pytest

import fairslice
from fairslice.core.units import GIB
from hack.harness.standalone import FAIRSLICE, WORKLOAD


def test_a_library_that_was_cut_short_on_disk_is_mended_before_anyone_is_admitted(make_node):
    node = make_node()
    node.start_agent()
    (library,) = (node.state_dir / "lib").iterdir()
    library.write_bytes(library.read_bytes()[:1000])
    assert node.tenant("--memory 1Gi", *WORKLOAD, "--fill-mib=64").hear()["total_bytes"] == GIB


def test_a_state_folder_too_deep_for_a_socket_address_works(make_node):
    node = make_node()
    node.state_dir = node.state_dir.joinpath(*["far-down-the-tree"] * 8)
    node.start_agent()
    program = node.tenant("--memory 1Gi --name deep", *WORKLOAD, "--fill-mib=64", "--seconds=60")
    assert program.hear()["total_bytes"] == GIB
    assert node.metric("container_memory_refusals_total", container="deep") == 1


@pytest.mark.slow
def test_an_agent_whose_own_library_is_damaged_offers_nothing(tmp_path):
    shutil.copytree(Path(fairslice.__file__).parent, tmp_path / "fairslice")
    library = tmp_path / "fairslice/_native/libfairslice.so"
    library.write_bytes(library.read_bytes()[:5000])
    command = [*FAIRSLICE, "agent", "--standalone", "--simulate=1x16Gi", f"--state-dir={tmp_path / 'state'}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "the interposer does not load" in done.stderr) == (2, True)
