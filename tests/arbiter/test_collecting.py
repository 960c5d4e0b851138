"""The agent's collections of usage hold up no turn."""

from contextlib import closing

from tests.arbiter.rig import Rig
from tests.pythons import at_start

SLOW = """
import time
from fairslice.arbiter.session import TenantSession
quick = TenantSession.take_usage
def slow(self, now_ns):
    time.sleep(0.02)
    return quick(self, now_ns)
TenantSession.take_usage = slow
"""


def test_turns_go_on_during_a_long_collection(tmp_path):
    """Each did about 250 kernels. If the turn cannot pass, one does none."""
    with closing(Rig(tmp_path, **at_start(tmp_path, SLOW))) as rig:
        for place in range(25):
            rig.admit(f"idle{place}", 0)
        programs = [rig.busy(rig.admit(name)) for name in ("first", "second")]
        for program in programs:
            rig.see_advance(program)
        before = [rig.kernels_done(program) for program in programs]
        rig.ask("usage")
        done = [rig.kernels_done(program) - count for program, count in zip(programs, before, strict=True)]
        assert min(done) > 40, done
