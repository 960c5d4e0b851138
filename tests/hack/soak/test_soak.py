"""A short soak, and proof that its checks can fail."""

import os
import shutil
import socket
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import fairslice
import hatch_build
from hack.soak import leaks
from hack.soak.faults import FAULTS
from hack.soak.faults.restarts import agent_killed
from hack.soak.promises import BrokenPromiseError
from hack.soak.run import Soak, schedule
from hack.soak.world import World

PACKAGE = Path(fairslice.__file__).parent
SEED = 1


def soak(package, faults, api="device-plugin"):
    # pytest's own folders are too deep for the kubelet's sockets.
    with tempfile.TemporaryDirectory() as folder, World(Path(folder), package, SEED, api) as world:
        try:
            return Soak(world, 120, print).run(schedule(SEED, lambda count: count / faults))
        finally:
            print(world.log_path.read_text()[-5000:])


def sabotage(path, sound, broken):
    assert sound in path.read_text()
    path.write_text(path.read_text().replace(sound, broken))


def test_a_thousand_faults_are_of_every_kind_with_a_hundred_kills_and_are_fixed_by_the_seed():
    first, again, other = (list(schedule(seed, lambda count: count / 1000)) for seed in (1, 1, 2))
    assert first == again != other
    counts = Counter(first)
    assert (counts.total(), counts[agent_killed], counts.keys()) == (1000, 100, set(FAULTS))
    assert not any(fault.restarts for fault in first[750:])


def test_a_file_a_socket_and_a_connection_that_are_left_open_are_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        before = Counter(leaks.held_by(os.getpid()))
        with (
            (tmp_path / "forgotten").open("w"),
            socket.create_server(str(tmp_path / "a.sock"), family=socket.AF_UNIX),
            socket.create_connection(server.getsockname()),
        ):
            leaked = Counter(leaks.held_by(os.getpid())) - before
    assert leaked == Counter([str(tmp_path / "forgotten"), "socket a.sock", "outgoing TCP connection"])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("api", ["device-plugin", pytest.param("dra", marks=pytest.mark.in_full)])
def test_every_promise_holds_through_a_short_soak(api):
    assert soak(PACKAGE, 30, api).kills == 3


@pytest.mark.slow
@pytest.mark.in_full
def test_with_the_quota_check_switched_off_the_soak_fails(tmp_path, monkeypatch):
    package = shutil.copytree(PACKAGE, tmp_path / "fairslice")
    sources = shutil.copytree(hatch_build.SOURCES / "interposer", tmp_path / "interposer")
    sabotage(
        sources / "process/ledger.c", "add_sat(ledger_used_bytes(gpu), bytes) > quota_bytes", "!quota_bytes"
    )
    monkeypatch.setattr(hatch_build, "SOURCES", tmp_path)
    hatch_build.build_interposer(folder=package / "_native")
    with pytest.raises(BrokenPromiseError, match="over its quota"):
        soak(package, faults=4)


@pytest.mark.slow
def test_with_the_arbiter_switched_off_the_soak_fails(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "fairslice")
    sabotage(package / "core/arbitration/turns.py", "not self._policy.enforce", "True")
    with pytest.raises(BrokenPromiseError, match="a pod with a limit of"):
        soak(package, faults=4)
