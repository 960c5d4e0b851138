"""The invariants of loans, in virtual time. The model itself checks at every step that the allowances and the
memory fit the GPU, that one tenant wakes at a time, that only debtors are recalled, and that no turn is cut
short but for a guarantee."""

import random
import statistics
from dataclasses import replace

import pytest

from fairslice.core.elastic.members import LoanSettings
from fairslice.core.elastic.processes import MemoryState, Obstacle
from fairslice.core.units import GIB, SLICE_BYTES
from tests.core.elastic.model import DEFAULTS, STEP_S, Model

FULL = 16 * GIB - SLICE_BYTES // 2


def borrower(model, **fields):
    return model.admit(4 * GIB, 16 * GIB, **{"target_bytes": FULL} | fields)


def asleep(processes):
    return [each.state == MemoryState.SUSPENDED for each in processes]


@pytest.mark.parametrize("seed", range(10))
def test_guarantees_are_met_in_time_whatever_borrowers_do_and_every_call_is_served_in_the_end(seed):
    chance = random.Random(seed)
    model, owed_s = Model(seed=seed, lag=chance.choice([0, 0.3, 0.6])), {}
    model.gpu = model.gpu._replace(withheld_bytes=chance.choice([0, 10 * GIB]))
    for _ in range(250):
        free = (
            model.gpu.usable_bytes - sum(p.member.guarantee_bytes for p in model.processes)
        ) // SLICE_BYTES
        process, action = chance.choice(model.processes or [None]), chance.random()
        if (action < 0.15 or not process) and free:
            size_bytes = chance.randint(1, min(free, 60)) * SLICE_BYTES
            limit_bytes = min(size_bytes * chance.choice([0, 2, 4]), 24 * GIB)
            model.admit(
                size_bytes,
                limit_bytes,
                str(chance.randrange(3)),
                block_bytes=chance.choice([GIB // 3, 8 * GIB]),
            )
        elif action < 0.2:
            model.processes.remove(process)
        elif action < 0.23:
            model.restart_agent()
        elif action < 0.7:
            most_bytes = max(process.member.guarantee_bytes, process.member.ceiling_bytes)
            process.target_bytes = chance.choice([most_bytes, chance.randrange(most_bytes)])
        else:
            process.is_busy = not process.is_busy
        model.run(rest_s := chance.choice([STEP_S, 1, 5]))
        owed_s = {p: owed_s.get(p, -rest_s) + rest_s for p in model.processes if p.member.is_owed}
        assert max(owed_s.values(), default=0) < DEFAULTS.recall_s
    assert model.recalls and not any(each.kind == "stuck" for each in model.notices)

    for each in model.processes:
        each.is_busy = False
    model.run(200)
    for each in (each for each in model.processes if each.calls):
        others = [
            p.member
            for p in model.processes
            if p is not each and p.member.is_awake and not p.member.loan_bytes
        ]
        assert each.member.need_bytes + SLICE_BYTES > model.gpu.usable_bytes - sum(
            m.guarantee_bytes for m in others
        )


@pytest.mark.slow
def test_twelve_notebooks_wake_quickly_as_the_idle_are_suspended_early():
    model, chance = Model(), random.Random(1)
    notebooks = [borrower(model, target_bytes=0) for _ in range(12)]
    for _ in range(2400):
        for each in (each for each in notebooks if not each.waited_s and not each.wanted_bytes):
            if chance.random() < (1 / 30 if each.is_busy else 1 / 270):
                each.is_busy, each.target_bytes = not each.is_busy, FULL
        model.run(1)
    waits_s = [wait_s for each in notebooks for wait_s in each.waits_s]
    assert [each.used_bytes for each in notebooks] == [FULL] * 12
    assert len(waits_s) > 25 and statistics.median(waits_s) <= 4


@pytest.mark.slow
def test_six_that_never_rest_take_equal_turns_and_leave_nine_tenths_of_the_time_for_work():
    model = Model()
    borrowers = [borrower(model, is_busy=True) for _ in range(6)]
    model.run(3000)
    parts = [each.resident_s / 3000 for each in borrowers]
    assert sum(parts) / 4 >= 0.9
    assert max(parts) - min(parts) < 0.1


def test_the_longest_idle_goes_first_and_then_one_of_the_pool_that_borrows_most_for_its_weight():
    model = Model(settings=LoanSettings(1000, 30))
    idle, *busy = [
        borrower(model, pool=pool, weight=weight, is_busy=True)
        for pool, weight in [("a", 9), ("a", 9), ("b", 1), ("c", 2)]
    ]
    model.run(10)
    idle.is_busy = False
    model.run(5)
    for expected in (idle, busy[1], busy[2]):
        model.admit(16 * GIB)
        model.run(10)
        assert model.recalls[-1] is expected
    assert len(model.recalls) == 3


def test_a_loan_that_is_not_in_use_is_cut_and_nobody_sleeps():
    model = Model()
    borrowers = [borrower(model, is_busy=True) for _ in range(4)]
    model.run(10)
    borrowers[0].target_bytes = 5 * GIB
    owner = model.admit(24 * GIB)
    model.run(4)
    assert (owner.member.is_owed, model.recalls) == (False, [])


def test_a_cut_is_not_lent_on_before_it_is_confirmed():
    model = Model()
    borrowers = [borrower(model, is_busy=True) for _ in range(4)]
    model.run(10)
    borrowers[0].target_bytes = GIB
    model.run(STEP_S)
    borrowers[0].is_stopped = True
    model.run(DEFAULTS.recall_s)
    assert (borrowers[0].member.allowance.size_bytes, borrowers[0].member.allowance.held_bytes) == (
        4 * GIB,
        16 * GIB,
    )


@pytest.mark.parametrize("fault", ["is_stopped", "refuses"])
def test_others_are_recalled_in_time_in_place_of_one_that_is_stuck(fault):
    model = Model()
    stuck, *others = [borrower(model, is_busy=bool(number)) for number in range(4)]
    model.run(10)
    setattr(stuck, fault, True)
    owner = model.admit(24 * GIB)
    model.run(DEFAULTS.recall_s - 5)
    assert (owner.member.is_owed, sum(asleep(others))) == (False, 1)
    assert (stuck.member.allowance.is_stuck, stuck.member.allowance.held_bytes) == (True, 16 * GIB)


def test_one_that_was_stuck_is_tried_again_when_nobody_else_will_do():
    model = Model(20 * GIB)
    stuck = borrower(model)
    model.run(10)
    stuck.is_stopped, owner = True, model.admit(16 * GIB)
    model.run(20)
    stuck.is_stopped = False
    assert owner.member.allowance.size_bytes == 4 * GIB
    model.run(3 * DEFAULTS.recall_s)
    assert not owner.member.is_owed and not stuck.member.allowance.is_stuck


@pytest.mark.parametrize(
    "obstacle", [each for each in Obstacle if each not in (Obstacle.NONE, Obstacle.HOST_MEMORY)]
)
def test_what_cannot_sleep_gets_no_loan(obstacle):
    model = Model()
    process = borrower(model, obstacle=obstacle)
    model.run(10)
    assert process.used_bytes == 4 * GIB


@pytest.mark.parametrize(
    ("change", "most_gib", "kind"),
    [
        ({"host_room_bytes": 0}, 4, "no-host-memory"),
        ({"withheld_bytes": 70 * GIB}, 9, "no-room"),
        ({"lends": False}, 4, None),
    ],
)
def test_no_loan_is_made_without_room_for_it_and_for_its_copy(change, most_gib, kind):
    model = Model()
    model.gpu = model.gpu._replace(**change)
    process = borrower(model)
    model.run(10)
    assert (process.used_bytes, {each.kind for each in model.notices}) == (most_gib * GIB, {kind} - {None})


def test_a_sleeper_that_has_no_room_sleeps_on_and_holds_up_nobody():
    model = Model(24 * GIB)
    large, small = borrower(model, is_busy=True), model.admit(GIB, 4 * GIB)
    model.run(10)
    owner = model.admit(16 * GIB)
    model.run(10)
    small.target_bytes = 4 * GIB
    model.run(10)
    assert (asleep([large]), small.used_bytes) == ([True], 4 * GIB)
    model.processes.remove(owner)
    model.run(5)
    assert large.state == MemoryState.AWAKE


def test_a_sleeper_whose_allocation_can_never_fit_is_refused_it_so_that_it_can_wake():
    model = Model(24 * GIB)
    sleeper = borrower(model, target_bytes=9 * GIB, block_bytes=9 * GIB)
    model.run(10)
    large = model.admit(16 * GIB)
    model.run(10)
    model.processes.remove(large)
    model.admit(12 * GIB)
    sleeper.target_bytes = sleeper.wanted_bytes = 15 * GIB
    model.run(STEP_S)
    assert model.notices[-1][1:] == ("no-room", 12 * GIB - SLICE_BYTES)


def test_an_unused_loan_whose_holder_never_confirms_is_found_to_be_stuck():
    model = Model(20 * GIB)
    silent = borrower(model)
    model.run(10)
    silent.is_stopped, silent.used_bytes, silent.heard = True, GIB, replace(silent.heard, size_bytes=0)
    model.admit(16 * GIB)
    model.run(DEFAULTS.recall_s)
    assert [each.kind for each in model.notices] == ["stuck"]
