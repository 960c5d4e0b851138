"""The arbiter's rules, one at a time, with processes that say only what the test makes them say."""

import pytest

from fairslice.core.arbitration.protocol import Gate, KernelTotals, ProcessReport, Progress
from fairslice.core.arbitration.turns import ArbiterSettings, Turns
from fairslice.core.shares import Share
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import MS, SECOND


class Puppet:
    def __init__(self, stage, name):
        self.stage, self.name, self.order = stage, name, None

    concurrent = False

    def kernel_totals(self):
        return KernelTotals()

    def progress(self):
        """It claims to fill whatever time it is given."""
        return Progress(self.stage.now_ns)

    @property
    def gate(self):
        return self.order.gate if self.order else Gate.CLOSED

    def say(self, wants=False, busy=False, remaining_ns=0, serial=None, stuck=False):
        serial = (self.order.serial if self.order else 0) if serial is None else serial
        self.stage.turns.report(
            self.name, self, ProcessReport(serial, wants, busy, remaining_ns, stuck), self.stage.now_ns
        )
        self.stage.deliver()


class Stage:
    def __init__(self, **policy):
        self.turns, self.now_ns = Turns(ArbiterSettings(**policy)), SECOND

    def enter(self, name, share=0.5, gpus="0", **more):
        self.turns.set_share(name, frozenset(gpus), Share.of_time(share, **more), self.now_ns)
        self.turns.join(name, puppet := Puppet(self, name), self.now_ns)
        self.deliver()
        return puppet

    def pair(self, **second):
        first, other = self.enter("first"), self.enter("second", **second)
        first.say()
        return first, other

    def deliver(self):
        for puppet, order in self.turns.take_orders():
            puppet.order = order

    def wait(self, duration_ns):
        end_ns = self.now_ns + duration_ns
        while self.turns.wake_ns is not None and self.turns.wake_ns <= end_ns:
            self.now_ns = self.turns.wake_ns
            self.turns.tick(self.now_ns)
            self.deliver()
        self.now_ns = end_ns


def test_a_tenant_is_free_only_while_it_is_alone_and_has_no_limit():
    stage = Stage()
    first = stage.enter("first")
    assert first.gate is Gate.FREE
    assert stage.enter("elsewhere", gpus="1", limit=0.5).gate is Gate.CLOSED
    assert first.gate is Gate.FREE
    second = stage.enter("second")
    assert Gate.FREE not in (first.gate, second.gate)
    stage.turns.leave("second", second, stage.now_ns)
    stage.deliver()
    assert first.gate is Gate.FREE


def test_an_idle_gpu_needs_no_timer():
    stage = Stage()
    first, _ = stage.pair()
    first.say(wants=True)
    first.say()
    assert stage.turns.wake_ns is None


def test_idle_time_is_lent_at_once():
    first, second = Stage().pair()
    first.say(wants=True)
    second.say(wants=True)
    assert (first.gate, second.gate) == (Gate.TURN, Gate.CLOSED)
    first.say()
    assert second.gate is Gate.TURN


def test_the_next_turn_waits_for_the_drain_and_the_holder_pays_for_it():
    stage = Stage()
    first, second = stage.pair()
    first.say(wants=True)
    second.say(wants=True)
    stage.wait(11 * MS)
    first.say(busy=True, remaining_ns=40 * MS)
    stage.wait(40 * MS)
    assert first.gate is second.gate is Gate.CLOSED
    first.say(wants=True)
    assert second.gate is Gate.TURN
    holder, waiter = (stage.turns.take_usage(name, stage.now_ns) for name in ("first", "second"))
    assert (holder.gpu_ns, holder.wait_ns, waiter.gpu_ns, waiter.wait_ns) == (51 * MS, 0, 0, 51 * MS)
    assert (holder.hand_overs.counts.index(1), holder.hand_overs.sum_ns) == (6, 41 * MS - 1)


def test_an_overdue_drain_is_left_behind_and_the_time_is_split():
    stage = Stage()
    first, second = stage.pair()
    first.say(wants=True)
    second.say(wants=True)
    stage.wait(11 * MS)
    first.say(busy=True, remaining_ns=2 * MS)
    stage.wait(5 * MS + 1)
    assert second.gate is Gate.TURN
    stage.wait(20 * MS)
    assert stage.turns.take_usage("second", stage.now_ns).gpu_ns == 10 * MS


def test_the_peers_of_a_stuck_process_step_even_while_their_tenant_is_capped():
    stage = Stage()
    stuck, peer = stage.enter("job", share=0.01, limit=0.01), stage.enter("job", share=0.01, limit=0.01)
    stuck.say(wants=True)
    stage.wait(11 * MS)
    stuck.say(busy=True)
    stage.wait(20 * MS)
    peer.say(wants=True)
    assert peer.gate is Gate.CLOSED
    stuck.say(busy=True, stuck=True)
    assert peer.gate is Gate.STEP


def overdue_ranks():
    """Of a job whose turn has ended, one rank has drained and the other is busy past its estimate."""
    stage = Stage()
    ahead, behind = (stage.enter("job", share=0.1, gpus="01") for _ in range(2))
    rival = stage.enter("rival", gpus="01")
    for puppet in (ahead, behind, rival):
        puppet.say()
    for puppet in (ahead, behind, rival):
        puppet.say(wants=True)
    stage.wait(41 * MS)
    behind.say(wants=True)
    ahead.say(wants=True, busy=True, remaining_ns=MS)
    stage.wait(2 * MS)
    assert {ahead.gate, behind.gate, rival.gate} == {Gate.CLOSED}
    return stage, ahead, behind, rival


def test_a_rank_that_is_behind_steps_once_each_time_that_its_peer_says_it_still_waits():
    _, ahead, behind, rival = overdue_ranks()
    for _ in range(3):
        ahead.say(wants=True, busy=True)
        assert (ahead.gate, behind.gate) == (Gate.CLOSED, Gate.STEP)
        step = behind.order
        behind.say(wants=True)
        assert behind.order is step
    ahead.say(wants=True)
    assert (behind.order, rival.gate) == (step, Gate.TURN)


def test_no_rank_steps_for_a_peer_whose_report_was_only_late():
    _, ahead, behind, rival = overdue_ranks()
    ahead.say(wants=True)
    assert (ahead.gate, behind.gate, rival.gate) == (Gate.CLOSED, Gate.CLOSED, Gate.TURN)


def test_a_waiting_rank_steps_itself_when_no_peer_can():
    _, ahead, behind, _ = overdue_ranks()
    behind.say()
    ahead.say(wants=True, busy=True)
    assert (ahead.gate, behind.gate) == (Gate.STEP, Gate.CLOSED)


def test_a_waiting_rank_steps_itself_when_its_peers_steps_have_not_helped():
    stage, ahead, behind, _ = overdue_ranks()
    stage.wait(100 * MS)
    ahead.say(wants=True, busy=True)
    assert (ahead.gate, behind.gate) == (Gate.STEP, Gate.STEP)


def test_a_report_that_crossed_an_order_is_ignored():
    first, second = Stage().pair()
    stale = first.order.serial
    first.say(wants=True)
    second.say(wants=True)
    first.say(wants=True, serial=stale)
    assert second.gate is Gate.CLOSED


def test_a_stopped_holder_loses_its_turn_and_stops_paying():
    stage = Stage()
    first, second = stage.pair(share=0)
    first.say(wants=True)
    stage.wait(160 * MS)
    second.say(wants=True)
    assert (first.gate, second.gate) == (Gate.CLOSED, Gate.TURN)
    assert stage.turns.take_usage("first", stage.now_ns).gpu_ns == pytest.approx(150 * MS, abs=1)


def test_nobody_pays_for_the_time_that_the_arbiter_was_frozen():
    stage = Stage()
    first, _ = stage.pair()
    first.say(wants=True)
    assert stage.turns.take_usage("first", stage.now_ns + 60 * SECOND) == Usage()


def test_a_latency_sensitive_tenant_holds_a_permit_and_using_it_closes_the_other_gates():
    first, urgent = Stage().pair(latency_sensitive=True)
    first.say(wants=True)
    assert (first.gate, urgent.gate) == (Gate.TURN, Gate.PERMIT)
    urgent.say(busy=True)
    assert (first.gate, urgent.gate) == (Gate.CLOSED, Gate.TURN)


def test_with_enforcement_off_every_gate_stays_open():
    stage = Stage(enforce=False)
    assert stage.enter("first", limit=0.5).gate is stage.enter("second").gate is Gate.FREE


@pytest.mark.parametrize(("rate", "window_ns"), [(1, 2 * MS), (0.5, 8 * MS)], ids=["dense", "sparse"])
def test_a_thread_that_is_slow_to_wake_does_not_make_its_tenant_sparse(rate, window_ns):
    stage = Stage()
    first, second = stage.pair()
    woke_ns = stage.now_ns + 5 * MS
    first.progress = lambda: Progress(round(rate * max(0, stage.now_ns - woke_ns)))
    first.say(wants=True)
    for _ in range(20):
        stage.wait(MS)
        stage.turns.take_usage("first", stage.now_ns)
    second.say(wants=True)
    assert first.order.shared == (rate < 1)
    assert first.order.window_ns == window_ns
