"""Kernels that wait for their peers. The machine's clock is held, so every figure is exact."""

import pytest

from tests.native.simgpu.client import (
    MS,
    US,
    elapsed_us,
    meet,
    open_context,
    record,
    spin,
    synchronize,
    tenants,
)

events = []


def mark():
    events.append(record())


def time_between_marks_us():
    return elapsed_us(*events)


def meet_many_times(count):
    for meeting_id in range(count):
        meet(20 * US, meeting_id)
    synchronize()


@pytest.fixture
def ranks(machine, start):
    """A child on each card."""
    machine.advance_clock()
    children = [start(), start()]
    for device, child in enumerate(children):
        child.call(open_context, device)
    return children


def test_a_kernel_holds_its_queue_until_its_peer_on_another_card_is_launched(machine, ranks):
    first, second = ranks
    first.call(mark)
    first.call(spin, MS)
    first.call(meet, 3 * MS, 7)
    first.call(spin, MS)
    first.call(mark)
    machine.advance_clock(10 * MS)
    second.call(meet, 3 * MS, 7)
    machine.advance_clock(50 * MS)

    waiter, latecomer = machine.snapshot(0).process(first.pid), machine.snapshot(1).process(second.pid)
    assert (waiter.busy_ns, waiter.stalled_ns, waiter.kernels_done) == (5 * MS, 9 * MS, 3)
    assert (latecomer.busy_ns, latecomer.stalled_ns) == (3 * MS, 0)
    assert first.call(time_between_marks_us) == 14_000


def test_a_waiting_kernel_burns_the_slices_that_a_neighbour_could_use(machine, start):
    machine.advance_clock()
    waiter, neighbour = tenants(start, 2)
    waiter.call(meet, MS, 1)
    neighbour.call(spin, 1000 * MS)
    machine.advance_clock(10 * 2 * 2025 * US - 25 * US)

    card = machine.snapshot()
    assert (
        card.process(waiter.pid).stalled_ns == card.process(neighbour.pid).busy_ns == card.busy_ns == 20 * MS
    )


def test_only_the_full_number_of_parties_with_one_id_ends_the_wait(machine, ranks):
    ranks[0].call(meet, MS, 1, 3)
    ranks[1].call(meet, MS, 1, 3)
    ranks[1].call(meet, MS, 2, 3)
    machine.advance_clock(10 * MS)
    assert machine.snapshot(0).busy_ns == machine.snapshot(1).busy_ns == 0


def test_a_dead_party_has_not_come(machine, ranks):
    ranks[0].call(meet, MS, 1)
    ranks[0].kill()
    ranks[1].call(meet, MS, 1)
    machine.advance_clock(10 * MS)
    assert machine.snapshot(1).busy_ns == 0


def test_ranks_that_race_through_more_meetings_than_a_queue_holds_miss_none(machine, ranks):
    machine.release_clock()
    for rank in ranks:
        rank.send(meet_many_times, 3000)
    for gpu, rank in enumerate(ranks):
        rank.receive()
        assert machine.snapshot(gpu).busy_ns == 3000 * 20 * US
