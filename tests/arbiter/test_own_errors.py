"""An error in the arbiter's own code, while it serves one connection, ends only that connection."""

from contextlib import closing

import pytest

from hack.harness.rogue import WANTS, greet, report
from tests.arbiter.rig import Rig
from tests.arbiter.test_misbehaviour import is_hung_up
from tests.pythons import at_start

BREAK = """
from fairslice.core.arbitration.turns import Turns
sound = Turns.{step}
def broken(self, name, *arguments):
    if name == "unlucky":
        raise AttributeError("a bug")
    sound(self, name, *arguments)
Turns.{step} = broken
"""


@pytest.mark.parametrize("step", ["join", "report"])
def test_the_connection_is_dropped_and_counted_and_the_log_has_the_cause_once(tmp_path, step):
    with closing(Rig(tmp_path, **at_start(tmp_path, BREAK.format(step=step)))) as rig:
        rig.admit("unlucky")
        neighbour = rig.busy(rig.admit("neighbour"))
        rig.see_advance(neighbour)
        files = rig.open_files()
        for _ in range(3):
            with greet(rig.dial("unlucky")) as sock:
                if step == "report":
                    sock.send(report(WANTS))
                assert is_hung_up(sock)

        assert rig.arbiter.poll() is None
        assert (rig.usage("unlucky").dropped_connections, rig.usage("neighbour").dropped_connections) == (
            3,
            0,
        )
        assert rig.open_files() <= files
        assert rig.log_path.read_text().count("AttributeError: a bug") == 1
        rig.see_advance(neighbour)
