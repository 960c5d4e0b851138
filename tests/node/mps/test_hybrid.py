"""The hybrid, with the real agent, daemon, arbiter and interposer. The model tests its figures."""

import tempfile
from pathlib import Path

import pytest

from fairslice.core.units import GIB
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.standalone import WORKLOAD, Node

pytestmark = pytest.mark.slow


def test_narrow_tenants_run_side_by_side_and_wide_ones_by_their_shares():
    with tempfile.TemporaryDirectory() as folder, Node(Path(folder), [Card(16 * GIB)], hybrid=[0]) as node:
        node.start_agent()

        def speeds_of(*flags):
            node.end_programs()
            programs = [
                node.tenant(f"--memory 1Gi --time-share {share}", *WORKLOAD, "--kernel-us=5000", *flags)
                for share in (0.8, 0.2)
            ]
            pids = [[program.hear()["pid"]] for program in programs]
            return lambda: node.measure(0.5, pids)

        def in_turns(speeds):
            return speeds[0] > 2.5 * speeds[1] > 0 and sum(speeds) <= 1.01

        narrow = speeds_of("--multiprocessors=30")
        wait_until("each does more than a split would allow", lambda: min(narrow()) > 0.6, 30)
        hungry = speeds_of("--multiprocessors=30", "--bandwidth-percent=100")
        wait_until("measured slowdown parts them", lambda: in_turns(hungry()), 30)
        wide = speeds_of("--multiprocessors=100")
        wait_until("they take turns", lambda: in_turns(wide()), 30)
